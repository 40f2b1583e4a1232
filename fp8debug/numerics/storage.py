"""One stored copy of a quantized array, and the way into and out of it.

Every leaf keeps the array's leading axes wherever no block crosses them, so `vmap` and `scan` can
slice a stack of quantized matrices, and can stack the results of `quantize`.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from fp8debug.numerics import hadamard, rounding, shards
from fp8debug.numerics.grids import ScaledCodes
from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import Method, Scheme
from fp8debug.numerics.view import View
from pallas_kernels import formats, operations
from pallas_kernels.compat import usual_promotion
from pallas_kernels.dispatch import Implementation
from pallas_kernels.operations import Encoded
from pallas_kernels.scaling import Supplied
from pallas_kernels.tile import ELEMENT, Stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Copy:
    encoded: Encoded
    delayed_scale: jax.Array | None
    method: Method = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    rank: int = dataclasses.field(metadata={"static": True})  # of the array that was quantized
    least_rank: int = dataclasses.field(metadata={"static": True})  # that slicing may leave
    block_zero_points: jax.Array | None = None  # laid out as the block scales are

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.encoded.words.shape[:-1], *[self.columns][: self.rank])

    @property
    def mapped_axes(self) -> tuple[int, ...]:
        """The leading axes that `vmap` or `scan` added since the array was quantized."""
        return self.shape[: max(len(self.shape) - self.rank, 0)]

    @property
    def _stack(self) -> tuple[int, ...]:
        """The leading axes along which the copy is so many separate matrices."""
        _, scales, tensor_scale = self.encoded
        if tensor_scale is not None:
            return tensor_scale.shape
        assert scales is not None
        return scales.shape[: -2 if self.rank > 1 else -1]

    @property
    def _is_packed(self) -> bool:
        return self.method.kernel is not None and self.method.kernel.codes_per_word > 1

    @property
    def codes(self) -> jax.Array:
        """Unpacked. Those of a kernel are bits, in unsigned integers."""
        words = self.encoded.words
        if self._is_packed:
            shifts = jnp.broadcast_to(4 * jnp.arange(8, dtype=jnp.uint32), (*words.shape, 8))
            nibbles = ((words[..., None] >> shifts) & 15).astype(jnp.uint8)
            words = nibbles.reshape(*words.shape[:-1], 8 * words.shape[-1])[..., : self.columns]
        return words.reshape(self.shape)

    @property
    def code_dtype(self) -> np.dtype:
        kernel = self.method.kernel
        return np.dtype(kernel.format.dtype if kernel else self.encoded.words.dtype)

    @property
    def data(self) -> Array:
        if (kernel := self.method.kernel) and kernel.format.info.bits == 6:
            return np.asarray(self.codes).view(self.code_dtype)
        codes = self.codes.astype(jnp.uint4) if self._is_packed else self.codes
        return lax.bitcast_convert_type(codes, self.code_dtype) if kernel else codes

    @property
    def tensor_scale(self) -> jax.Array | None:
        return self.shared(self.encoded.tensor_scale)

    def shared(self, value: jax.Array | None) -> jax.Array | None:
        """A scale of the whole tensor, which is stored once for each matrix of the stack."""
        if value is None or not value.size:
            return None if value is None else jnp.ones((), jnp.float32)
        return value.reshape(*self.mapped_axes, -1)[..., 0]

    @property
    def scale_inv(self) -> jax.Array:
        scales, whole = self.encoded.block_scales, self.tensor_scale
        whole = None if whole is None else whole[..., None, None]
        if scales is None:
            assert whole is not None
            return whole
        scales, kernel = _as_matrices(scales, self.mapped_axes), self.method.kernel
        return kernel.scaling.inverse(formats.decode, scales, whole) if kernel else scales

    @property
    def zero_point(self) -> jax.Array | None:
        points = self.block_zero_points
        return None if points is None else _as_matrices(points, self.mapped_axes)

    @functools.partial(jax.jit, static_argnums=(1, 2))
    @usual_promotion()
    def decode(self, dtype: np.dtype, impl: Implementation) -> jax.Array:
        if len(self.shape) < self.least_rank:
            raise ValueError(
                "This QuantizedArray was sliced along an axis that its blocks cross. Quantize each "
                "slice on its own, as with jax.vmap(fd.quantize), or dequantize it first."
            )
        if 0 in self.shape:
            return jnp.zeros(self.shape, dtype)
        words, scales, tensor_scale = self.encoded
        flat = lambda x: x.reshape(math.prod(self._stack), -1, x.shape[-1])
        words, scales, points = jax.tree.map(flat, (words, scales, self.block_zero_points))
        if self.method.kernel:
            restored = self._by_kernel(Encoded(words, scales, tensor_scale), dtype, impl)
        else:
            restored = rounding.from_codes(ScaledCodes(words, scales, points), self.method)
        return restored.astype(dtype).reshape(self.shape)

    def _by_kernel(self, flat: Encoded, dtype: np.dtype, impl: Implementation) -> jax.Array:
        method, basis = self.method, hadamard.basis(self.method, dtype)
        written = dtype if dtype in rounding.INPUT_DTYPES and not method.rotated else jnp.float32

        def run(words: jax.Array, scales: jax.Array | None, whole: jax.Array | None) -> jax.Array:
            encoded, shape = (
                Encoded(words, scales, whole),
                (len(words), words.shape[1], self.columns),
            )
            return operations.dequantize(encoded, method.oriented, shape, written, impl, basis)

        words, scales, whole = flat
        if whole is None or whole.size == 1:
            return run(words, scales, None if whole is None else whole.reshape(()))
        words, scales = jax.tree.map(lambda x: x[:, None], (words, scales))
        return jax.vmap(run)(words, scales, whole.ravel())

    @jax.jit
    def transposed(self) -> "Copy":
        """The copy of a matrix, turned. Only its codes and scales move."""
        if self.rank != 2:
            raise ValueError(
                "This array was stacked or sliced after quantizing. Use .dequantize().T."
            )
        parts = self.codes, self.encoded.block_scales, self.block_zero_points
        codes, scales, points = jax.tree.map(jnp.transpose, parts)
        if self._is_packed:
            padded = jnp.pad(codes, ((0, 0), (0, -codes.shape[1] % 8))).astype(jnp.uint32)
            nibbles = padded.reshape(len(padded), padded.shape[1] // 8, 8)
            codes = (nibbles << 4 * jnp.arange(8, dtype=jnp.uint32)[None, None]).sum(2, jnp.uint32)
        encoded = Encoded(codes, scales, self.encoded.tensor_scale)
        return Copy(encoded, self.delayed_scale, self.method.T, self.shape[0], 2, 2, points)


def _as_matrices(x: jax.Array, leading: tuple[int, ...]) -> jax.Array:
    return x.reshape(*leading, math.prod(x.shape[len(leading) : -1]), x.shape[-1])


@functools.partial(jax.jit, static_argnames=("methods", "impl"))
@usual_promotion()
def encode(
    x: jax.Array,
    scale: ArrayLike | None,
    key: jax.Array | None,
    methods: tuple[Method | None, ...],
    impl: Implementation,
) -> list[Copy | None]:
    """A copy for each method that is not None. Copies of the same values share one pass."""
    matrix = View.of(x.ndim).matrices(shards.replicated(lax.stop_gradient(x)))
    settings = rounding.settings(scale, None if key is None else rounding.seed_of(key))
    wanted, copies = [method for method in methods if method], {}
    for method in (method for method in wanted if not method.kernel):
        data, scale_inv, points = rounding.to_codes(matrix, method)
        copies[method] = _shaped(Encoded(data, scale_inv, None), points, method, x.shape, scale)
    for rotated in dict.fromkeys(method.rotated for method in wanted if method.kernel):
        group = [method for method in wanted if method.rotated == rotated]
        hadamard.check_groups(group[0], matrix.shape)
        basis = hadamard.basis(group[0])
        used = {m: dataclasses.replace(m.oriented, stochastic=key is not None) for m in group}
        given = rounding.given(Stack(matrix), used.values(), settings, (), impl, basis)
        results = operations.quantize(matrix, list(given), list(given.values()), impl, basis)
        for method, quantizer in used.items():
            encoded = results[list(given).index(quantizer)]
            copies[method] = _shaped(encoded, None, method, x.shape, scale)
    return [method and copies[method] for method in methods]


def _shaped(
    encoded: Encoded,
    zero_points: jax.Array | None,
    method: Method,
    shape: tuple[int, ...],
    scale: ArrayLike | None,
) -> Copy:
    """From arrays that are `[1, rows, columns]`."""
    words, scales, tensor_scale = encoded
    stack, least_rank = (), len(shape)
    if not isinstance(method.quantizer, Scheme):  # which does not state its blocks
        height = math.lcm((method.block or ELEMENT)[0], hadamard.GROUP if method.rotated else 1)
        stack = shape[:-2] if len(shape) > 2 and shape[-2] % height == 0 else ()
        by_row = height == 1 and tensor_scale is None
        least_rank = min(1 if by_row else len(shape) - len(stack), len(shape))

    def of_blocks(x: jax.Array) -> jax.Array:
        rows = [x.shape[1] // max(math.prod(stack), 1)] if len(shape) > 1 else []
        return x.reshape(*stack, *rows, x.shape[2])

    of_tensor = lambda value: jnp.full(stack, jnp.reshape(value, ()), jnp.float32)
    is_delayed = method.kernel is not None and isinstance(method.kernel.scaling, Supplied)
    scales, zero_points = jax.tree.map(of_blocks, (scales, zero_points))
    tensor_scale = None if tensor_scale is None else of_tensor(tensor_scale)
    delayed = of_tensor(scale) if is_delayed and scale is not None else None
    encoded = Encoded(words.reshape(*shape[:-1], words.shape[2]), scales, tensor_scale)
    return Copy(encoded, delayed, method, (1, *shape)[-1], len(shape), least_rank, zero_points)
