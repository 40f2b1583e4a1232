"""Watches each layer's input over some batches, and fits remedies to what it saw."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.numerics import recipes, shards
from fp8debug.numerics.recipes import AnyRecipe, Recipe
from fp8debug.planning.sensitivity import compiling
from fp8debug.planning.sensitivity.subject import Numbered, Traced, TracedBatch
from fp8debug.program.ir.dtypes import varying
from fp8debug.program.processes import on_host
from fp8debug.watch import stages
from fp8debug.watch.probes import only_grouped_rows
from fp8debug.watch.remedies.fitted import ROUNDINGS, FittedRecipe
from fp8debug.watch.remedies.remedy import Evidence, Fitting
from fp8debug.watch.stages import GemmCall

ENOUGH_BATCHES = 4  # for each that is held out, and to judge the noise by their spread
LONGEST_ROW = 4  # in median norms. An attention sink would outweigh all the other tokens.


class Prescription(NamedTuple):
    """A recipe, and the remedies that each layer should get with it."""

    recipe: AnyRecipe
    remedies: Sequence[Collection[str]]

    @property
    def rounds(self) -> bool:
        has_grid = recipes.grid(self.recipe, "weight") is not None
        return has_grid and any(kind.name in own for kind in ROUNDINGS for own in self.remedies)


@dataclasses.dataclass(frozen=True)
class Calibration:
    calls: Sequence[TracedBatch]
    has_moments: bool = True  # Without them, which are large, only a static scale can be fitted.

    def cures(self, prescriptions: Sequence[Prescription]) -> list[list[FittedRecipe]]:
        """`[prescription, layer]`. A layer that no batch reached keeps the plain recipe."""
        traced = self.calls[0].traced
        weights = self._weights() if any(each.rounds for each in prescriptions) else {}
        found = [[FittedRecipe(each.recipe)] * len(traced.layers) for each in prescriptions]
        for layer, (gemm, _) in enumerate(traced.places):
            tensor, weight = gemm.tensors["weight"], weights.pop(layer, None)
            if weight is not None:
                weight = jnp.asarray(weight)
                weight = (
                    weight if tensor.mesh else tensor.view.T.matrices(weight.astype(jnp.float32))
                )
            for cures, each in zip(found, prescriptions, strict=True):
                recipe = each.recipe if isinstance(each.recipe, Recipe) else None
                is_needed = each.remedies[layer] or (recipe and recipe.is_calibrated)
                if is_needed and (seen := self.evidence.get(layer)):
                    given = weight if each.rounds else None
                    fitting = Fitting(seen, recipe, given, bool(tensor.experts))
                    cure = FittedRecipe.fit(
                        each.recipe, each.remedies[layer], fitting, tensor.shape
                    )
                    cures[layer] = on_host(cure)
        return found

    @functools.cached_property
    def evidence(self) -> dict[int, Evidence]:
        """By layer. Those that share an input share this too, and so can stay fused."""
        groups = self.calls[0].traced.groups
        leaders, inputs, powers = {group[0] for group in groups}, {}, {}
        both = compiling.by_site(lambda call: (_power(call), _input_sums(call, self.has_moments)))
        only_power = compiling.by_site(lambda call: (_power(call), None))

        def look(site: Numbered) -> tuple[Callable[[GemmCall], Any], Any]:
            vector = _typed(depth := site.gemm.tensors["weight"].shape[2])
            if leaders.isdisjoint(site.layers.flat):
                return only_power, (vector, None)
            return both, (
                vector,
                _InputSums(
                    _typed(), vector, _typed(*[depth * self.has_moments] * 2), vector, vector
                ),
            )

        for layer, (power, sums) in _observed(self.calls, look):
            powers[layer] = power
            if layer in leaders:
                inputs[layer] = inputs[layer].merged(sums) if layer in inputs else sums
        evidence = {}
        for group in (group for group in groups if group[0] in inputs):
            rows, total, outer, low, high = inputs.pop(group[0])
            if not (np.isfinite(total).all() and np.isfinite(outer).all()):
                raise ValueError(
                    f"The input of {self.calls[0].traced.layers[group[0]]!r} or its square is not "
                    "finite, so nothing can be calibrated. fd.find_nonfinite tells why."
                )
            if rows:
                power = np.sum([powers[layer] for layer in group if layer in powers], axis=0)
                seen = Evidence(total / rows, outer / rows, low, high, power)
                evidence |= dict.fromkeys(group, seen)
        return evidence

    def _weights(self) -> dict[int, np.ndarray]:
        """As their products get them. Those that vary from one run to the next are left out."""
        places, found = self.calls[0].traced.places, {}
        weights = {layer: places[layer][0].site.weight for layer in self.evidence}
        wanted = {layer for layer, weight in weights.items() if weight and weight.is_one_matrix}

        def look(site: Numbered) -> tuple[Callable[[GemmCall], Any], Any]:
            if not (tensor := site.gemm.tensors["weight"]).mesh:  # Then it needs no copy.
                return lambda call: shards.replicated(_operand(call, "weight")), tensor.type
            return _weight, _typed(tensor.shape[0], tensor.shape[2], tensor.shape[1])

        for layer, weight in _observed(self.calls, look):
            found[layer] = weight
            if wanted <= found.keys():
                break
        return {layer: found[layer] for layer in wanted}


def divided(batches: Sized, least: int) -> tuple[list[int], list[int]]:
    """The numbers of the batches to fit to, and of others, evenly spaced, to judge by.

    Those are one in four, and `least` if there are enough. With a `least` of 0, all serve for both.
    """
    if least and len(batches) < 2:
        raise ValueError(
            "A remedy looks too good on the batch that it was fitted to, so another must judge it. "
            f"Pass two or more as batches=, and better {ENOUGH_BATCHES}."
        )
    every = list(range(len(batches)))
    held = least and min(max(len(every) // ENOUGH_BATCHES, least), len(every) - 1)
    judging = [(i + 1) * len(batches) // held - 1 for i in range(held)]
    return [i for i in every if i not in judging], judging or every


class _InputSums(NamedTuple):
    rows: Any
    total: Any
    outer: Any
    low: Any
    high: Any

    def merged(self, other: "_InputSums") -> "_InputSums":
        sums = self.rows + other.rows, self.total + other.total, self.outer + other.outer
        return _InputSums(*sums, np.minimum(self.low, other.low), np.maximum(self.high, other.high))


def _operand(call: GemmCall, name: str) -> jax.Array:
    return jnp.asarray(call.gemm.operands(call.inputs)[name])


def _weight(call: GemmCall) -> jax.Array:
    view, w = call.gemm.tensors["weight"].view.T, _operand(call, "weight")
    return shards.gather(view.matrices(shards.replicated(w)), view).astype(jnp.float32)


def _power(call: GemmCall) -> jax.Array:
    return (_weight(call) ** 2).sum((0, 2))


def _input_sums(call: GemmCall, has_moments: bool) -> _InputSums:
    tensor, x = call.gemm.tensors["activation"], _operand(call, "activation")
    x = tensor.view.matrices(shards.replicated(only_grouped_rows(x, tensor, call)))
    x = shards.gather(x, tensor.view).astype(jnp.float32)
    x = x.reshape(-1, call.gemm.tensors["weight"].shape[2])
    norms = jnp.linalg.norm(x, axis=1)
    median = jnp.nanmedian(jnp.where(norms > 0, norms, jnp.nan))  # Rows of zeros are padding.
    z = x * jnp.where(norms > LONGEST_ROW * median, LONGEST_ROW * median / norms, 1)[:, None]
    kept = z if has_moments else z[:, :0]
    outer = jnp.matmul(kept.T, kept, precision=lax.Precision.HIGHEST)
    return _InputSums((norms > 0).sum(dtype=z.dtype), z.sum(0), outer, x.min(0), x.max(0))


def _observed(
    calls: Sequence[TracedBatch],
    look: Callable[[Numbered], tuple[Callable[[GemmCall], Any], Any]],
) -> Iterator[tuple[int, Any]]:
    """`(layer, what was seen)` for each run of a layer. `look` gives a function and its types."""

    @compiling.by_model
    def one_batch(traced: Traced, inputs: list[Any]) -> list[Any]:
        def multiply(site: int, call: GemmCall, lane: Any) -> tuple[jax.Array, Any]:
            seen = jnp.float32(1), look(traced.sites[site])[0](call)
            return stages.run([], call).outputs[0], varying(seen)

        blanks = [site.stacked((_typed(), look(site)[1])) for site in traced.sites]
        return traced.run(inputs, blanks, multiply)[1]

    for call in calls:
        found = one_batch(call.traced, call.inputs)
        for site in call.traced.sites:
            ran, seen = on_host(found.pop(0))
            for at, layer in site.runs():
                if ran[at]:  # A branch may not have.
                    yield layer, jax.tree.map(lambda array, at=at: array[at], seen)


def _typed(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
