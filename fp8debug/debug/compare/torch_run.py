"""Runs a PyTorch program in float64 onto a tape. Nothing else imports PyTorch.

The program sees its own dtypes. Each float storage that it writes has a float64 shadow, on which
every operation runs a second time. Integers and booleans, and so all choices, come from there.
PyTorch has no public way to see its operations, so this file uses its private modules.
"""

import dataclasses
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
import torch
from torch._C._autograd import _get_sequence_nr
from torch._decomp import get_decompositions
from torch._ops import OperatorBase, OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8debug.debug.compare import limits
from fp8debug.debug.compare.constants import Constants, StoredArray, step_of
from fp8debug.debug.compare.outputs import error_between, named_arrays
from fp8debug.debug.compare.tape import Maker, Tape, Value

# They are taken apart, so that a fault inside one has a value to show it.
_FUSED = """native_layer_norm _fused_rms_norm native_group_norm _softmax _safe_softmax _log_softmax
    gelu silu addmm baddbmm"""
_LIKE_JAX = {
    "dot_general": "mm bmm mv dot convolution _grouped_mm _scaled_mm",
    "reshape": "view _unsafe_view t permute unsqueeze expand alias detach clone contiguous copy",
    "convert_element_type": "_to_copy lift_fresh",
    "slice": "select split_with_sizes unbind narrow as_strided",
    "gather": "embedding index index_select",
    "concatenate": "cat repeat flip roll constant_pad_nd",
    "select_n": "where masked_fill tril triu",
    "logistic": "sigmoid",
    "integer_pow": "pow",
    "sub": "rsub",
    "div": "reciprocal",
    "max": "relu maximum clamp_min",
    "reduce_sum": "sum mean var var_mean",
    "reduce_max": "amax max",
    "top_k": "topk",
    "iota": "arange",
}
_PRIMITIVES = {name: like for like, names in _LIKE_JAX.items() for name in names.split()}
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


@dataclasses.dataclass
class TorchProgram:
    fn: Callable[[], object]

    def run(self, constants: Constants, tape: Tape) -> list[np.ndarray]:
        mode = _Shadowing(constants, tape)
        # Each of these makes a whole layer one operation: an encoder's, or an LSTM.
        is_fast, is_fused = (
            torch.backends.mha.get_fastpath_enabled(),
            torch._C._get_mkldnn_enabled(),
        )
        torch.backends.mha.set_fastpath_enabled(False)
        torch._C._set_mkldnn_enabled(False)
        try:
            with (
                torch.nn.modules.module.register_module_forward_pre_hook(mode.learn_names),
                sdpa_kernel(SDPBackend.MATH),
                mode,
                _Staying(mode),
            ):
                result = self.fn()
        finally:
            torch.backends.mha.set_fastpath_enabled(is_fast)
            torch._C._set_mkldnn_enabled(is_fused)
        outputs = named_arrays(result).values()
        is_tensor = torch.is_tensor
        found = [
            mode.value_of(x) if is_tensor(x) else mode.items.get(np.asarray(x).tobytes())
            for x in outputs
        ]
        tape.ends = [x if isinstance(x, Value) else None for x in found]
        if not any(value.operands and not value.is_stored for value in tape.values):
            raise ValueError(
                "No PyTorch operation computes the results, so nothing can be compared."
            )
        return [np.array(numbers(mode.wide(x)) if is_tensor(x) else x) for x in outputs]


def numbers(tensor: torch.Tensor) -> np.ndarray:
    """NumPy's view of it. NumPy knows the narrow floats only by JAX's names."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.itemsize < 4:
        codes = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.uint8)
        return codes.numpy().view(_dtype(tensor))
    return tensor.numpy()


def _dtype(tensor: torch.Tensor) -> np.dtype:
    return jnp.dtype(str(tensor.dtype).removeprefix("torch."))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.complex128
        if dtype.is_complex
        else torch.float64
        if dtype.is_floating_point
        else dtype
    )


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _view(tensor: torch.Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@functools.cache
def _decompositions() -> dict[OperatorBase, Callable[..., object]]:
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in _FUSED.split()]))


@dataclasses.dataclass
class _Memory:
    """What is known of one storage."""

    shadow: torch.Tensor | None = None
    views: dict[Hashable, Value | float] = dataclasses.field(default_factory=dict)
    stored: dict[Hashable, StoredArray] = dataclasses.field(default_factory=dict)  # by view
    writers: list[Value] = dataclasses.field(default_factory=list)


class _Shadowing(TorchDispatchMode):
    def __init__(self, constants: Constants, tape: Tape) -> None:
        super().__init__()
        self.constants, self.tape = constants, tape
        self.memories = weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory]()
        self.names: dict[int, str] = {}  # of parameters and buffers, by their addresses
        self.modules: set[int] = set()
        self.lines: dict[int, str] = {}  # of the forward operations, by autograd's numbers
        self.items: dict[bytes, Value | float] = {}  # the tensor from which `item` read a number

    def learn_names(self, module: torch.nn.Module, _: object) -> None:
        if id(module) not in self.modules:
            self.modules.update(map(id, module.modules()))
            named = (*module.named_parameters(), *module.named_buffers())
            self.names |= {x.data_ptr(): name for name, x in named if torch._C._has_storage(x)}

    def memory(self, tensor: torch.Tensor) -> _Memory:
        return self.memories.setdefault(tensor.untyped_storage(), _Memory())

    def value_of(self, tensor: torch.Tensor) -> Value | float:
        memory, view = self.memory(tensor), _view(tensor)
        if view in memory.views:
            return memory.views[view]
        if memory.writers:  # It was written to through another view.
            array, maker = numbers(self.wide(tensor)), memory.writers[-1].maker
            value = self.tape.add(maker._replace(primitive="concatenate"), array, memory.writers)
        elif not tensor.ndim and tensor.is_floating_point():
            value = self.constants.literal(float(tensor), _dtype(tensor))
        else:
            stored = self.constants.stored(numbers(tensor), self.names.get(tensor.data_ptr(), ""))
            memory.stored[view], value = stored, self.constants.record(stored, self.tape)
        return memory.views.setdefault(view, value)

    def wide(self, tensor: torch.Tensor) -> torch.Tensor:
        """A stored tensor is widened at each use, so that no wide copy of the weights stays."""
        memory, view = self.memory(tensor), _view(tensor)
        if not _is_inexact(tensor):
            return tensor
        if memory.shadow is not None:
            shadow = memory.shadow.view(_wide(tensor.dtype))
            return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if isinstance(number := memory.views.get(view), float):
            return torch.full_like(tensor, number, dtype=torch.float64)
        if stored := memory.stored.get(view):
            return torch.as_tensor(self.constants.widened(stored, numbers(tensor))).to(
                tensor.device
            )
        return tensor.to(_wide(tensor.dtype))

    def shade(self, tensor: torch.Tensor, wide: torch.Tensor) -> None:
        """Writes to the tensor's shadow. A new one starts as a copy of the whole storage."""
        memory = self.memory(tensor)
        if _is_inexact(tensor) and tensor.numel():
            if memory.shadow is None:
                count = tensor.untyped_storage().nbytes() // tensor.itemsize
                memory.shadow = tensor.as_strided([count], [1], 0).to(
                    _wide(tensor.dtype), copy=True
                )
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            self.wide(tensor)[once].copy_(wide[once])

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with self:  # Under inference_mode, even `linear` arrives whole.
            parts = _decompositions().get(func, func.decompose)(*args, **kwargs)
        if parts is not NotImplemented:
            return parts
        name, inputs = func.overloadpacket.__name__.rstrip("_"), _tensors((args, kwargs))
        literals = [x for x in args[1:] if isinstance(x, int | float) and inputs]
        is_arithmetic = torch.Tag.pointwise in func.tags and _is_inexact(inputs[0])
        operands = [self.value_of(x) for x in inputs]
        operands += [
            self.constants.literal(float(x), np.dtype(float)) for x in literals if is_arithmetic
        ]
        maker = Maker(name, _PRIMITIVES.get(name, name), self.source())
        if func.is_view or name == "_unsafe_view":
            result = func(*args, **kwargs)
            for tensor in _tensors(result):
                self._viewed(tensor, inputs[0], maker, operands[0])
            return result
        changed = list(_written(func, args, kwargs))
        result, wide = self._both(func, args, kwargs, changed, maker)
        if name == "_local_scalar_dense":
            self.items[np.asarray(result).tobytes()] = operands[0]
        for tensor, exact in zip(_tensors(result), _tensors(wide), strict=True):
            if not any(tensor is x for x in changed):
                self.shade(tensor, exact)
        for tensor in {id(x): x for x in (*_tensors(result), *changed)}.values():
            self._wrote(tensor, maker, operands[1:] if name == "copy" else operands)
        return result

    def _both(
        self,
        func: OpOverload,
        args: Sequence[object],
        kwargs: dict[str, object],
        changed: Sequence[torch.Tensor],
        maker: Maker,
    ) -> tuple[object, object]:
        """The result for the program, and the same in float64."""
        for tensor in changed:
            self.shade(tensor, self.wide(tensor))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not is_random and all(map(_is_inexact, changed)):
            wide_args, options = tree_map_only(torch.Tensor, self.wide, (args, kwargs))
            wide_args, options = tree_map_only(torch.dtype, _wide, (wide_args, options))
            result, default = func(*args, **kwargs), torch.get_default_dtype()
            torch.set_default_dtype(torch.float64)  # for `ones`, or an integer times a float
            try:
                wide = func(*wide_args, **options)
                return _merged(result, wide), wide
            except (RuntimeError, NotImplementedError):
                self.tape.gaps[maker] = None
            finally:
                torch.set_default_dtype(default)
            if not changed:  # Its operands at least are free of the roundings before it.
                exact = lambda x: torch.empty_like(x).copy_(self.wide(x))
                own_args, own_options = tree_map_only(torch.Tensor, exact, (args, kwargs))
                result = func(*own_args, **own_options)
        else:
            result = func(*args, **kwargs)

        def blurred(tensor: torch.Tensor) -> torch.Tensor:
            wide = tensor.to(_wide(tensor.dtype))
            if is_random or not _is_inexact(tensor):
                return wide
            step = 2 * max(step_of(_dtype(tensor)), limits.KERNEL_STEP)
            return torch.as_tensor(self.constants.moved(numbers(wide), step)).to(tensor.device)

        for tensor in changed:
            self.shade(tensor, blurred(tensor))
        return result, tree_map_only(torch.Tensor, blurred, result)

    def _viewed(
        self, view: torch.Tensor, base: torch.Tensor, maker: Maker, of: Value | float
    ) -> None:
        memory = self.memory(base)
        is_retyped = view.dtype != base.dtype and not (view.is_complex() or base.is_complex())
        if is_retyped and (_is_inexact(view) or _is_inexact(base)):
            raise ValueError(f"compare cannot follow a view of a float's bits, at {maker.source}.")
        if stored := memory.stored.get(_view(base)):
            memory.stored[_view(view)] = stored
        if isinstance(of, Value) and _view(view) != _view(base):
            is_same = of.is_stored and view.numel() == base.numel()  # It needs no new fingerprint.
            self._add(view, maker, [of], is_same and len(self.tape.values) not in self.tape.keep)
        else:
            memory.views[_view(view)] = of

    def _wrote(self, tensor: torch.Tensor, maker: Maker, operands: list[Value | float]) -> None:
        memory = self.memory(tensor)
        is_whole = tensor.nbytes >= tensor.untyped_storage().nbytes()
        before = [] if is_whole else memory.writers[-limits.CHAIN :]
        memory.views.clear()
        memory.writers = [*before, self._add(tensor, maker, operands)]

    def _add(
        self,
        tensor: torch.Tensor,
        maker: Maker,
        operands: list[Value | float],
        as_it_is: bool = False,
    ) -> Value:
        array = numbers(tensor if as_it_is else self.wide(tensor))
        weights = [x.argument for x in operands if isinstance(x, Value) and x.argument]
        sources = [x for x in operands if isinstance(x, Value) and x.maker.layer]
        layer = max(sources, key=lambda x: x.index).maker.layer if sources else None
        if weights and maker.primitive == "dot_general":
            layer = weights[0].removesuffix(".weight")
        value = self.tape.add(maker._replace(layer=layer), array, operands)
        if self.tape.measures and not value.is_stored:
            value.rounding = error_between(numbers(tensor), array)
        if (forced := self.tape.forced(value, array)) is not None:
            self.shade(tensor, torch.as_tensor(forced).to(tensor.device))
        self.memory(tensor).views[_view(tensor)] = value
        return value

    def source(self) -> str:
        """The model's line. For a derivative, it is that of the forward operation."""
        if node := torch._C._current_autograd_node():
            return self.lines.get(node._sequence_nr(), "")
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        self.lines.setdefault(_get_sequence_nr() - 1, line)
        return line


class _Staying(TorchFunctionMode):
    """NumPy would get a tensor's rounded numbers, and those would pass for other mathematics."""

    def __init__(self, shadowing: _Shadowing) -> None:
        super().__init__()
        self.shadowing = shadowing

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[torch.Tensor] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        is_exit = func in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)
        if is_exit and self.shadowing.memory(args[0]).shadow is not None:
            raise ValueError(
                "compare cannot follow computed floats out of PyTorch, at "
                f"{self.shadowing.source()}. Keep them as tensors, without numpy() or tolist()."
            )
        return func(*args, **(kwargs or {}))


def _written(
    func: OpOverload, args: Sequence[object], kwargs: dict[str, object]
) -> Iterator[torch.Tensor]:
    for i, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield from _tensors(args[i] if i < len(args) else kwargs.get(argument.name))


def _merged(result: object, wide: object) -> object:
    """Floats keep the program's dtypes, and all else is as float64 has it."""
    if isinstance(result, tuple | list) and isinstance(wide, tuple | list):
        return type(result)(map(_merged, result, wide))
    if not (isinstance(result, torch.Tensor) and isinstance(wide, torch.Tensor)):
        return wide
    return result if _is_inexact(result) and result.shape == wide.shape else wide.to(result.dtype)
