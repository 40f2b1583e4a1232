"""Runs a JAX program in float64, one operation at a time, onto a tape."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fp8debug.compat import Arrays, numbers_as_written
from fp8debug.debug.calls import check_checkable, check_concrete
from fp8debug.debug.compare import limits
from fp8debug.debug.compare.constants import Constants, StoredArray, step_of
from fp8debug.debug.compare.outputs import error_between, named_arrays
from fp8debug.debug.compare.tape import Maker, Tape, Value
from fp8debug.debug.rounding.reruns import Rerun, as_written
from fp8debug.program.call import Call
from fp8debug.program.ir import retype
from fp8debug.program.ir.dtypes import is_float, is_inexact, is_numeric
from fp8debug.program.ir.primitives import Nature, named
from fp8debug.program.ir.tracing import is_array, leaf_paths
from fp8debug.program.processes import on_host, placed
from fp8debug.program.rewrite import Rule
from fp8debug.program.stepping import HostStep, Replay

_WIDE = np.dtype(np.float64)
_STACK = Maker("concatenate", "concatenate")
_UNCHANGED = named(Nature.TAG, Nature.CAST)


class JaxProgram:
    """A callable without arguments. Its `weights` are the largest pytree that it closes over."""

    def __init__(self, fn: Callable[[], object]) -> None:
        self.fn, held = fn, _held_by(fn)
        sizes = lambda tree: sum(x.size for x in jax.tree.leaves(tree) if is_array(x))
        self.weights = max(held.values(), key=sizes, default=None)
        try:
            with numbers_as_written(even_if_exact=True):  # Else 1.5 might be a rounded 1.503.
                call = Call.of(self.arrays, ()).without_refs()
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                "compare traces a JAX program as jit does, and this one needs its values in Python "
                "or NumPy. Return JAX's arrays, and leave out np.asarray, float and the like."
            ) from error
        check_concrete(call, "compare")
        check_checkable(call)
        self.replay = Replay(call.with_weights(None, self.weights), Rule[_Tracked, HostStep]())
        self.names = {
            id(leaf): path
            for name, tree in held.items()
            for leaf, path in zip(jax.tree.leaves(tree), leaf_paths(tree, name), strict=True)
        }

    def arrays(self) -> list[jax.Array]:
        return list(named_arrays(self.fn()).values())

    def run(self, constants: Constants, tape: Tape) -> list[np.ndarray]:
        rule = _Recording(constants, tape, self.names)
        with jax.enable_x64(True):
            outputs = self.replay.again(rule).run()
            tape.ends = [x.value if isinstance(x.value, Value) else None for x in outputs]
            return [_numbers(rule.wide(x)) for x in outputs]


def _held_by(fn: Callable[..., object]) -> dict[str, object]:
    """What is bound in a `partial`, and what the function names from around it."""
    held = dict[str, object]()
    if isinstance(fn, functools.partial):
        held = dict(inspect.signature(fn.func).bind_partial(*fn.args, **fn.keywords).arguments)
    elif inspect.isfunction(fn := inspect.unwrap(fn)):
        around = inspect.getclosurevars(fn)
        held = {**around.globals, **around.nonlocals}
        for inner in [x for x in held.values() if isinstance(x, functools.partial)]:
            held |= _held_by(inner)
    return {name: tree for name, tree in held.items() if _holds_arrays(tree)}


def _holds_arrays(tree: object) -> bool:
    try:
        return any(map(is_array, jax.tree.leaves(tree)))
    except (TypeError, ValueError):  # A dictionary whose keys have no order is no pytree.
        return False


class _Tracked(NamedTuple):
    array: jax.Array
    value: Value | float | None = None  # a float for a literal
    stored: StoredArray | None = None  # It is widened at each use, so that no wide copy stays.
    written: jax.Array | None = None  # as the program computes it, if that is measured


@dataclasses.dataclass
class _Recording(Rule[_Tracked, HostStep]):
    constants: Constants
    tape: Tape
    names: dict[int, str]
    known: dict[int, tuple[object, _Tracked]] = dataclasses.field(default_factory=dict)

    def constant(self, array: jax.Array) -> _Tracked:
        if not is_numeric(array) or (not array.ndim and not is_float(array)):
            return _Tracked(array, written=array)
        if not array.ndim:
            number = self.constants.literal(float(array), array.dtype)
            return _Tracked(_like(np.array(number), array), number, written=array)
        if id(array) not in self.known:
            name = self.names.get(id(array)) or self.names.get(id(getattr(array, "base", 0)), "")
            stored = self.constants.stored(_numbers(array), name)
            value = self.constants.record(stored, self.tape)
            self.known[id(array)] = array, _Tracked(array, value, stored, array)
        return self.known[id(array)][1]

    def wide(self, x: _Tracked) -> jax.Array:
        if not x.stored or not is_inexact(x.array):
            return x.array
        return _like(self.constants.widened(x.stored, _numbers(x.array)), x.array)

    def apply(self, step: HostStep, inputs: list[_Tracked]) -> list[_Tracked]:
        name, node, arrays = step.node.name, step.node, list(map(self.wide, inputs))
        maker = Maker(name, name, node.source, step.layer, (None, *step.iterations)[-1])
        floats = [aval.dtype for aval in node.in_avals if is_inexact(aval)]
        if floats and retype.is_fixed(step.eqn):
            blurred = functools.partial(self._blurred, step=max(map(step_of, floats)))
            outputs = Rerun(lambda s, x: s.run(x, _WIDE), _WIDE).apply(step, blurred(arrays))
            outputs = blurred(outputs)
            self.tape.gaps.update(
                {maker._replace(layer=None, iteration=None): None} if outputs else {}
            )
        else:
            outputs = Rerun(lambda s, x: s.run(x, _WIDE), _WIDE).apply(step, arrays)
        written: Sequence[jax.Array | None] = [None] * len(outputs)
        if self.tape.measures and outputs:
            narrow = [x.array if x.written is None else x.written for x in inputs]
            written = step.run(narrow) if step.maps else as_written(step.eqn, narrow)
        if name in _UNCHANGED and len(inputs) == 1 and is_float(outputs[0]):
            if not is_float(arrays[0]) and not node.sources and not arrays[0].ndim:  # as in `x / 3`
                return [self.constant(outputs[0])._replace(written=written[0])]
            is_lazy = inputs[0].stored and name == "convert_element_type"
            if is_float(arrays[0]) and not self.tape.measures:
                return [inputs[0] if is_lazy else _Tracked(outputs[0], inputs[0].value)]
        return [self._added(maker, *pair, inputs) for pair in zip(outputs, written, strict=True)]

    def _blurred(self, arrays: Arrays, step: float) -> Arrays:
        step = max(step, limits.KERNEL_STEP)
        move = lambda x: _like(self.constants.moved(_numbers(x), step).astype(x.dtype), x)
        return [move(x) if self.constants.seed and is_inexact(x) else x for x in arrays]

    def _added(
        self, maker: Maker, array: jax.Array, written: jax.Array | None, inputs: list[_Tracked]
    ) -> _Tracked:
        if not is_numeric(array):
            return _Tracked(array, written=written)
        numbers = _numbers(array)
        value = self.tape.add(maker, numbers, [x.value for x in inputs])
        if written is not None:
            value.rounding = error_between(_numbers(written), numbers)
        forced = self.tape.forced(value, numbers)
        return _Tracked(array if forced is None else _like(forced, array), value, None, written)

    def move(self, rearrange: Callable[..., jax.Array], parts: list[_Tracked]) -> _Tracked:
        stored = parts[0].stored if len(parts) == 1 else None
        array = rearrange(*(x.array if stored else self.wide(x) for x in parts))
        written = None
        if self.tape.measures:
            written = rearrange(*(x.array if x.written is None else x.written for x in parts))
        if not any(isinstance(x.value, Value) for x in parts) or not is_numeric(array):
            return _Tracked(array, parts[0].value, None, written)
        name = "slice" if len(parts) == 1 else "concatenate"
        numbers = _numbers(self.wide(_Tracked(array, None, stored)))
        value = self.tape.add(Maker(name, name), numbers, [x.value for x in parts])
        if self.tape.is_on and name == "slice" and value.operands[0].maker == _STACK:
            # A scan's backward pass reads what each step kept. One right row clears no other.
            rows = [x for x in value.operands[0].operands if (x.whole == value.whole).all()]
            value.operands = tuple(rows[:1]) or value.operands
        return _Tracked(array, value, stored, written)

    def decide(self, predicate: _Tracked) -> int | None:
        return Rule().decide(predicate.array)


def _numbers(array: jax.Array) -> np.ndarray:
    return np.asarray(on_host(array) if isinstance(array, jax.Array) else array)


def _like(numbers: np.ndarray, array: jax.Array) -> jax.Array:
    """On the same devices."""
    if isinstance(array, jax.Array) and len(array.sharding.device_set) > 1:
        return placed(numbers, array.sharding)
    return jax.device_put(numbers)
