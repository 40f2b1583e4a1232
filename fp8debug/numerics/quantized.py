"""`QuantizedArray`: codes and scales that present themselves as the array they approximate."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from fp8debug.messages import typed
from fp8debug.numerics import arguments, storage
from fp8debug.numerics.host_copy import HostCopy
from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import AnyRecipe, Method
from fp8debug.numerics.storage import Copy
from pallas_kernels.dispatch import Implementation

_STATIC = {"static": True}


def _forward(op: Callable[..., Any], reflected: bool = False) -> Callable[..., jax.Array]:
    def method(*operands: object) -> jax.Array:
        plain = [x.dequantize() if isinstance(x, QuantizedArray) else x for x in operands]
        return op(*plain[:: -1 if reflected else 1])

    return method


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """Made by `fd.quantize`. A pytree that `jnp` functions and Flax layers take as an array.

    Arithmetic dequantizes, and returns a plain array. `lax` functions need `jnp.asarray(q)`.
    One that a dump or a hook on the host gives holds NumPy arrays, and returns them.
    `vmap` and `scan` can stack it, and slice its leading axes if no block crosses them.
    `flax.serialization` does not know the type: save its leaves, or use pickle.

    Attributes:
        recipe: The recipe or `Scheme` that it was quantized with. From a file, it is text.
        dtype: The dtype of the array that it stands for. That of the codes is `data.dtype`.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> q = fd.quantize(jnp.full((2, 32), 3.0), "mxfp8")
        >>> q.nbytes, (q @ jnp.ones(32)).tolist()
        (66, [96.0, 96.0])
    """

    _rowwise: Copy | HostCopy | None
    _columnwise: Copy | HostCopy | None
    recipe: AnyRecipe | str = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    _implementation: Implementation = dataclasses.field(default="auto", metadata=_STATIC)

    @property
    def _copy(self) -> Copy | HostCopy:
        copy = self._rowwise or self._columnwise
        assert copy is not None
        return copy

    @property
    def orientation(self) -> str:
        """Which copies are stored: "rowwise", "columnwise" or "both". Values are the first's."""
        return "columnwise" if not self._rowwise else "both" if self._columnwise else "rowwise"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values that it stands for."""
        return self._copy.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of those values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """What the codes and scales of all copies take."""
        is_on_host = isinstance(self._copy, HostCopy)  # which may hold the values too
        stored = (self.data, self.scale_inv, self.zero_point) if is_on_host else self
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(stored))

    @property
    def data(self) -> Array:
        """The codes, unpacked, in the narrow dtype. XLA has no FP6, so those are a NumPy array."""
        return self._copy.data

    @property
    def scale_inv(self) -> Array:
        """One float32 for each block of the `[rows, columns]` view."""
        return self._copy.scale_inv

    @property
    def zero_point(self) -> Array | None:
        """Under an asymmetric recipe, the code that stands for zero in each block."""
        return self._copy.zero_point

    @property
    def tensor_scale(self) -> Array | None:
        """The float32 scale of the whole tensor, if there is one. `scale_inv` includes it."""
        return self._copy.tensor_scale

    def dequantize(self, dtype: DTypeLike | None = None) -> Array:
        """The values that the codes and scales stand for.

        Args:
            dtype: That of the result. By default, that of the array that was quantized.

        Returns:
            A plain array of this shape. A rotated copy is rotated back.
        """
        dtype = jnp.dtype(self.dtype if dtype is None else dtype)
        return self._copy.decode(dtype, self._implementation)

    @property
    def T(self) -> Any:
        """The transpose, never quantized again. Above two dimensions it is a plain array."""
        if self.ndim != 2 or isinstance(self._copy, HostCopy):
            return self if self.ndim < 2 else self.dequantize().T
        turn = lambda copy: copy and copy.transposed()
        rowwise, columnwise = turn(self._columnwise), turn(self._rowwise)
        return dataclasses.replace(self, _rowwise=rowwise, _columnwise=columnwise)

    def update(
        self, x: "TensorLike", scale: ArrayLike | None = None, key: jax.Array | None = None
    ) -> "QuantizedArray":
        """Quantizes new values as this array's were.

        Args:
            x: The new values.
            scale: The multiplier under delayed scaling. By default, the last one.
            key: A PRNG key, which makes rounding stochastic.

        Returns:
            A new `QuantizedArray` with this recipe and orientation.
        """
        x = arguments.tensor(x)
        first, copies = self._copy, (self._rowwise, self._columnwise)
        if isinstance(first, HostCopy):
            raise ValueError("A copy on the host cannot quantize. Use fd.quantize.")
        methods = [copy.method if isinstance(copy, Copy) else None for copy in copies]
        if scale is None:
            scale = first.shared(first.delayed_scale)
        again = lambda x, scale, key: quantized(
            x, self.recipe, methods, scale, key, self._implementation
        )
        if mapped := first.mapped_axes:  # Each member of a stack has its own scales.
            scale = None if scale is None else jnp.broadcast_to(scale, mapped)
            key = None if key is None else jax.random.split(key, mapped)
        return functools.reduce(lambda f, _: jax.vmap(f), mapped, again)(x, scale, key)

    def astype(self, dtype: DTypeLike) -> Array:
        """Is `dequantize`, for code that expects an array.

        Args:
            dtype: That of the result.

        Returns:
            The values that the codes and scales stand for.
        """
        return self.dequantize(dtype)

    def copy(self) -> "QuantizedArray":
        """Copies the array.

        Returns:
            The same codes and scales, in buffers of their own.
        """
        return jax.tree.map(lambda leaf: leaf.copy(), self)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.dequantize())

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dequantize(), dtype, copy=copy or None)

    def __getattr__(self, name: str) -> Any:
        if name in _ARRAY_METHODS:
            return getattr(self.dequantize(), name)
        raise AttributeError(f"QuantizedArray has no {name!r}. Call .dequantize() for an array.")

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __iter__(self) -> Iterator[Array]:
        return iter(self.dequantize())

    def __repr__(self) -> str:
        # The leaves may be no arrays, as in a tree of shardings.
        if not any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(self)):
            return f"QuantizedArray({self.recipe!r}, {self.orientation})"
        described = f"{typed(self.dtype, self.shape)}, {self.recipe!r}, {self.orientation}"
        return f"QuantizedArray({described}, {self.nbytes:,} bytes)"

    __array_priority__ = 100  # so that NumPy's operators defer, as they do to a jax.Array
    __hash__ = None  # pyright: ignore[reportAssignmentType]
    __getitem__, __bool__ = _forward(operator.getitem), _forward(bool)
    __float__, __abs__ = _forward(float), _forward(abs)
    __neg__, __pos__ = _forward(operator.neg), _forward(operator.pos)
    __add__, __radd__ = _forward(operator.add), _forward(operator.add, True)
    __sub__, __rsub__ = _forward(operator.sub), _forward(operator.sub, True)
    __mul__, __rmul__ = _forward(operator.mul), _forward(operator.mul, True)
    __pow__, __rpow__ = _forward(operator.pow), _forward(operator.pow, True)
    __mod__, __rmod__ = _forward(operator.mod), _forward(operator.mod, True)
    __matmul__, __rmatmul__ = _forward(operator.matmul), _forward(operator.matmul, True)
    __truediv__, __rtruediv__ = _forward(operator.truediv), _forward(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _forward(operator.floordiv), _forward(operator.floordiv, True)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __eq__, __ne__ = _forward(operator.eq), _forward(operator.ne)  # pyright: ignore


TensorLike = ArrayLike | QuantizedArray | Sequence[object]
_ARRAY_METHODS = {
    *("reshape", "transpose", "swapaxes", "squeeze", "ravel", "flatten", "take", "mT", "at"),
    *("sum", "mean", "std", "var", "min", "max", "argmin", "argmax", "dot", "item", "tolist"),
}


def quantized(
    x: jax.Array,
    recipe: AnyRecipe | str,
    methods: Sequence[Method | None],
    scale: ArrayLike | None,
    key: jax.Array | None,
    impl: Implementation,
) -> QuantizedArray:
    """`methods` are those of the rowwise and the columnwise copy, or None for one not wanted."""
    rowwise, columnwise = storage.encode(x, scale, key, tuple(methods), impl)
    return QuantizedArray(rowwise, columnwise, recipe, x.dtype, impl)


def on_host(
    copy: HostCopy, recipe: AnyRecipe | str, orientation: str = "rowwise"
) -> QuantizedArray:
    """An array that is read with no JAX computation."""
    copies = (None, copy) if orientation == "columnwise" else (copy, None)
    dtype = np.dtype(np.float32) if copy.values is None else copy.values.dtype
    return QuantizedArray(*copies, recipe, dtype)


def for_host(q: QuantizedArray) -> QuantizedArray:
    """With all that a callback may ask of it computed beforehand, on the device."""
    copy = q._copy
    assert isinstance(copy, Copy)
    parts = copy.codes, q.scale_inv, q.zero_point, q.tensor_scale, q.dequantize()
    return on_host(HostCopy(*parts, code_dtype=copy.code_dtype), q.recipe, q.orientation)
