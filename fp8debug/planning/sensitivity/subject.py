"""A function and its batches, traced once for each shape of batch, with its layers numbered."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.messages import typed
from fp8debug.program import te_layers
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Control
from fp8debug.program.ir.tracing import Input, is_array, is_nnx_object
from fp8debug.program.matmuls import reasons, sites
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.matmul import Iteration
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.matmuls.reasons import Reason
from fp8debug.program.rewrite import Replacing, Step, rewrite
from fp8debug.watch.remedies.fitted import FittedRecipe, FittedRecipes
from fp8debug.watch.stages import GemmCall

Batch = tuple[Any, ...]
Names = tuple[str, ...]
Options = Sequence[Sequence[FittedRecipe]]  # [option, layer]
L = TypeVar("L")


@dataclasses.dataclass(frozen=True, eq=False)
class Numbered:
    """A site, and the number of the layer that it is at each iteration of its loops."""

    gemm: Gemm
    layers: np.ndarray

    @property
    def numbers(self) -> np.ndarray:
        """The iterations, counted."""
        return np.arange(self.layers.size, dtype=np.int32).reshape(self.layers.shape)

    def stacked(self, types: Any) -> Any:
        """Zeros of these types for each iteration."""
        return jax.tree.map(lambda t: jnp.zeros(self.layers.shape + t.shape, t.dtype), types)

    def cures(self, table: Options) -> FittedRecipes:
        """Option `o` at iteration `i` is number `i * len(table) + o`."""
        return FittedRecipes.of([option[layer] for layer in self.layers.flat for option in table])

    def runs(self) -> Iterator[tuple[Iteration, int]]:
        """Each iteration with its layer. Shards agree, so the first stands for all."""
        every = np.ndenumerate(self.layers)
        return ((at, int(layer)) for at, layer in every if self.gemm.is_first_shard(at))


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """The function at one shape of batch. It is hashed by identity, as a static argument."""

    call: Call
    sites: tuple[Numbered, ...]
    layers: tuple[str, ...]
    flops: np.ndarray  # of each layer's forward product

    def run(
        self,
        inputs: Sequence[Any],
        lanes: Sequence[L],
        multiply: Callable[[int, GemmCall, L], tuple[jax.Array, L]],
    ) -> tuple[jax.Array, list[L]]:
        """The result and the lanes, with `multiply(number, call, lane)` in place of each site."""
        numbers = {site.gemm.path: i for i, site in enumerate(self.sites)}

        def replace(step: Step[L], inputs: Arrays) -> Arrays:
            call = GemmCall(self.sites[numbers[step.path]].gemm, inputs)
            product, step.lane = multiply(numbers[step.path], call, step.lane)
            return [product]

        by_path = dict(zip(numbers, lanes, strict=True))
        outputs, by_path = rewrite(
            self.call.with_values(inputs), Replacing(replace, numbers), by_path
        )
        return outputs[0], [by_path[path] for path in numbers]

    @functools.cached_property
    def places(self) -> list[tuple[Gemm, Iteration]]:
        """For each layer, where it first runs."""
        runs = [(layer, (site.gemm, at)) for site in self.sites for at, layer in site.runs()]
        first = dict(reversed(runs))
        return [first[layer] for layer in range(len(self.layers))]

    @functools.cached_property
    def groups(self) -> list[list[int]]:
        """The layers that multiply one and the same activation, as q, k and v do."""
        groups: dict[Hashable, list[int]] = {}
        for layer, (gemm, at) in enumerate(self.places):
            x, tensors = gemm.matmul.operand(gemm.sides["activation"]), gemm.tensors
            key = x.number, gemm.loops, at, tensors["activation"], tensors["weight"].shape[2]
            groups.setdefault(key, []).append(layer)
        return list(groups.values())


@dataclasses.dataclass(frozen=True)
class Weights:
    """The first argument of the user's functions, and which of their arguments hold weights."""

    params: Any
    params_argnum: Argnums = 0


@dataclasses.dataclass(frozen=True)
class TracedBatch:
    """One batch, as the inputs of the traced function. Closed-over weights come last."""

    traced: Traced
    inputs: list[Any]
    number: int  # among the batches, for messages


def batches_of(batch: Batch, batches: Iterable[Batch] | None, keyword: str) -> list[Batch]:
    """One batch given by position, or several by keyword, as a list."""
    if batches is None:
        return [batch]
    if batch:
        raise TypeError(f"Pass one batch after the parameters, or several as {keyword}=, not both.")
    listed = []
    for item in batches:
        if not isinstance(item, tuple | list):
            raise TypeError(
                f"Each item of {keyword}= is a tuple of the arguments after the parameters, not "
                f"{type(item).__name__}. For one argument write [(x,) for x in data]."
            )
        listed.append(tuple(item))
    if not listed:
        raise ValueError(f"{keyword}= is empty. Pass at least one batch, or a fresh iterator.")
    return listed


def loss_calls(loss_fn: Any, model: Weights, batches: Sequence[Batch]) -> list[TracedBatch]:
    def check(result: Any) -> None:
        if not _is_float_array(result) or result.shape:
            raise TypeError(
                f"loss_fn must return one floating-point scalar, not {_describe(result)}. "
                "Take the mean, and drop any auxiliary outputs."
            )

    return _calls("loss_fn", loss_fn, model, batches, check)


def logits_calls(
    logits_fn: Any, model: Weights, batches: Sequence[Batch], order: Names | None = None
) -> list[TracedBatch]:
    """With the `order` of the loss's layers, it must have the same, and numbers them alike."""

    def check(result: Any) -> None:
        if not _is_float_array(result) or not result.shape or result.shape[-1] < 2:
            raise TypeError(
                "logits_fn must return one floating-point array with two or more classes along "
                f"its last axis, not {_describe(result)}."
            )

    return _calls("logits_fn", logits_fn, model, batches, check, order)


def check_same_layers(first: Sequence[str], second: Sequence[str], which: str) -> None:
    if odd := sorted(set(first) ^ set(second)):
        raise ValueError(
            f"{which} must have the same layers, but only one has {', '.join(map(repr, odd[:5]))}."
        )


def check_finite(value: Any, name: str, batch: int) -> None:
    if not np.isfinite(value):
        raise ValueError(
            f"{name} is not finite ({float(value)}) on batch {batch}, with nothing quantized. "
            "fd.find_nonfinite tells where that starts."
        )


def _is_float_array(result: Any) -> bool:
    return isinstance(result, jax.ShapeDtypeStruct) and jnp.issubdtype(result.dtype, jnp.floating)


def _describe(result: Any) -> str:
    return str(jax.tree.map(lambda leaf: typed(leaf.dtype, leaf.shape), result))


def _calls(
    name: str,
    fn: Any,
    model: Weights,
    batches: Sequence[Batch],
    check: Callable[[Any], None],
    order: Names | None = None,
) -> list[TracedBatch]:
    if not callable(fn):
        raise TypeError(f"{name} must be a function of (params, *batch), not {type(fn).__name__}.")
    seen: list[tuple[Any, Traced]] = []
    calls = []
    for batch in batches:
        leaves, tree = jax.tree.flatten(batch, is_leaf=is_nnx_object)
        kind = tree, [jax.typeof(leaf) if is_array(leaf) else (type(leaf), leaf) for leaf in leaves]
        traced = next((traced for other, traced in seen if other == kind), None)
        if traced is None:
            call = Call.of(fn, (model.params, *batch))
            check(call.signature.result)
            traced = _numbered(call, model, order, "All batches" if seen else f"loss_fn and {name}")
            order = traced.layers
            seen.append((kind, traced))
        inputs = list(traced.call.inputs)
        places = tree.flatten_up_to(traced.call.signature.args[1:])
        for place, leaf in zip(places, leaves, strict=True):
            if isinstance(place, Input):
                inputs[place.index] = leaf
        calls.append(TracedBatch(traced, inputs, len(calls)))
    return calls


def _numbered(call: Call, model: Weights, order: Names | None, which: str) -> Traced:
    """Every shape of batch numbers its layers in the `order` of the first."""
    call = te_layers.opened(call.with_weights(model.params_argnum).lifted())
    inventory = call.matmuls
    unfit = {gemm.site: reason for gemm in inventory.sites if (reason := _why_unfit(gemm))}
    inventory = inventory.skipping(unfit)
    sites.check(inventory, lambda message: warnings.warn(message, stacklevel=2))
    flops = {layer: site.flops for site in sites.describe(inventory) for layer in site.layers}
    layers = order or tuple(flops)
    check_same_layers(layers, list(flops), which)
    numbers = {layer: i for i, layer in enumerate(layers)}

    def numbered(gemm: Gemm) -> Numbered:
        found = np.array([numbers[gemm.layer(i)] for i in gemm.iterations()], np.int32)
        return Numbered(gemm, found.reshape([loop.length for loop in gemm.loops]))

    found = tuple(map(numbered, inventory.sites))
    return Traced(call, found, layers, np.array([flops[name] for name in layers], float))


def _why_unfit(gemm: Gemm) -> Reason | None:
    scope, weight = gemm.site.scope, gemm.site.weight
    if (gemm.audit and gemm.audit.is_quantized) or (weight and weight.is_stored_narrow):
        return reasons.QUANTIZED
    if scope.within(Control.WHILE):
        return reasons.IN_WHILE
    return reasons.IN_CUSTOM_RULE if gemm.is_kernel or scope.within(Control.CUSTOM) else None
