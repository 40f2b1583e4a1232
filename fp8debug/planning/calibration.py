"""Watches each layer's input over some batches, fits remedies to it, and keeps those that help."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.numerics import recipes, shards
from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import AnyRecipe, Recipe
from fp8debug.planning import limits, passes
from fp8debug.planning.calls import Calls
from fp8debug.planning.estimate import fitted_scores
from fp8debug.program.processes import on_host
from fp8debug.watch.probes import only_grouped_rows
from fp8debug.watch.remedies.fitted import ROUNDINGS, FittedRecipe
from fp8debug.watch.remedies.remedy import Evidence, Fitting
from fp8debug.watch.stages import GemmCall

# What "auto" tries. Choosing freely fits noise, so all but the first two must be clearly better.
_CHANGES = (
    (),
    ("centering", "smoothing"),
    ("centering",),
    ("smoothing",),
    ("centering", "smoothing", "rotation"),
)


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
    calls: Calls
    has_moments: bool = True  # Without them, which are large, only a static scale can be fitted.

    def fit(self, prescriptions: Sequence[Prescription]) -> list[list[FittedRecipe]]:
        """`[prescription, layer]`. A layer that no batch reached keeps the plain recipe."""
        places = self.calls.layers.places
        weights = self._weights() if any(each.rounds for each in prescriptions) else {}
        found = [[FittedRecipe(each.recipe)] * len(places) for each in prescriptions]
        for layer, (gemm, _) in enumerate(places):
            tensor, weight = gemm.tensors["weight"], weights.pop(layer, None)
            if weight is not None:
                weight = jnp.asarray(weight, jnp.float32)
                weight = weight if tensor.mesh else tensor.view.T.matrices(weight)
            for option, each in zip(found, prescriptions, strict=True):
                recipe = each.recipe if isinstance(each.recipe, Recipe) else None
                is_needed = (wanted := each.remedies[layer]) or (recipe and recipe.is_calibrated)
                if is_needed and (seen := self.evidence.get(layer)):
                    given = weight if each.rounds else None
                    fitting = Fitting(seen, recipe, given, bool(tensor.experts))
                    fitted = FittedRecipe.fit(each.recipe, wanted, fitting, tensor.shape)
                    option[layer] = on_host(fitted)
        return found

    @functools.cached_property
    def evidence(self) -> dict[int, Evidence]:
        """By layer. Those that share an input share this too, and so can stay fused."""
        layers = self.calls.layers
        leaders, inputs, powers = {group[0] for group in layers.groups}, {}, {}
        power = passes.by_site(lambda call: (_whole_weight(call) ** 2).sum((0, 2)))
        summed = passes.by_site(lambda call: _input_sums(call, self.has_moments))

        def look(call: GemmCall, numbers: np.ndarray) -> tuple[jax.Array, _InputSums | None]:
            return power(call), None if leaders.isdisjoint(numbers.flat) else summed(call)

        for layer, (powers[layer], sums) in passes.forward(self.calls, look):
            if layer in leaders:
                inputs[layer] = inputs[layer].merged(sums) if layer in inputs else sums
        evidence = {}
        for group in (group for group in layers.groups if group[0] in inputs):
            rows, total, outer, low, high = inputs.pop(group[0])
            if not (np.isfinite(total).all() and np.isfinite(outer).all()):
                raise ValueError(
                    f"The input of {layers.names[group[0]]!r} or its square is not finite, so "
                    "nothing can be calibrated. fd.find_nonfinite tells why."
                )
            if rows:
                of_all = np.sum([powers[layer] for layer in group if layer in powers], axis=0)
                seen = Evidence(total / rows, outer / rows, low, high, of_all)
                evidence |= dict.fromkeys(group, seen)
        return evidence

    def _weights(self) -> dict[int, jax.Array]:
        """As their products get them. Those that vary from one run to the next are left out."""
        places, found = self.calls.layers.places, {}
        weights = {layer: places[layer][0].site.weight for layer in self.evidence}
        wanted = {layer for layer, weight in weights.items() if weight and weight.is_one_matrix}

        def look(call: GemmCall, _: np.ndarray) -> jax.Array:
            if call.gemm.tensors["weight"].mesh:
                return _whole_weight(call)
            return shards.replicated(_operand(call, "weight"))  # It needs no copy.

        for layer, weight in passes.forward(self.calls, look):
            found[layer] = weight
            if wanted <= found.keys():
                break
        return {layer: found[layer] for layer in wanted}


def divided(batches: Sequence[str], least: int) -> tuple[list[str], list[str]]:
    """The batches to fit to, and others, evenly spaced, to judge by.

    Those are one in four, and `least` if there are enough. With a `least` of 0, all serve for both.
    """
    if least and len(batches) < 2:
        raise ValueError(
            "A remedy looks too good on the batch that it was fitted to, so another must judge it. "
            f"Pass two or more as batches=, and better {limits.ENOUGH_BATCHES}."
        )
    held = least and min(max(len(batches) // limits.ENOUGH_BATCHES, least), len(batches) - 1)
    judging = [batches[(i + 1) * len(batches) // held - 1] for i in range(held)]
    return [batch for batch in batches if batch not in judging], judging or list(batches)


def automatic(
    fitted_to: Calls, judges: Calls, offered: Sequence[AnyRecipe]
) -> tuple[list[list[FittedRecipe]], np.ndarray]:
    """What `remedies="auto"` fits, and its scores, both as `[recipe, layer]`."""
    calibration = Calibration(fitted_to)
    best, harm = _best_changes(calibration, judges, offered)
    narrow = [i for i, recipe in enumerate(offered) if _weight_bits(recipe) <= limits.NARROW_BITS]
    more = [kind.name for kind in ROUNDINGS]
    tried = [Prescription(offered[i], [[*own.remedies, *more] for own in best[i]]) for i in narrow]
    if tried:
        options = calibration.fit(tried)
        del calibration  # Its moments are about as large as the model.
        for i, option, after in zip(narrow, options, fitted_scores(judges, options), strict=True):
            for layer in np.flatnonzero(after < harm[i]):
                best[i][layer], harm[i, layer] = option[layer], after[layer]
    return best, harm


def _best_changes(
    calibration: Calibration, judges: Calls, offered: Sequence[AnyRecipe]
) -> tuple[list[list[FittedRecipe]], np.ndarray]:
    """Layers that share an input get the same, since these change it."""
    count = len(judges.layers.names)
    tried = [
        Prescription(recipe, [names if _weight_bits(recipe) < 16 else ()] * count)
        for recipe in offered
        for names in _CHANGES
    ]
    options = calibration.fit(tried)
    found, best, harm = fitted_scores(judges, options), [], []
    for first in range(0, len(options), len(_CHANGES)):
        picks = np.zeros(count, int)
        for group in judges.layers.groups:
            none, usual, *others = found[first : first + len(_CHANGES), group].sum(1)
            picks[group] = first + np.argmin([none, usual, *limits.CLEAR_GAIN * np.array(others)])
        best.append([options[pick][layer] for layer, pick in enumerate(picks)])
        harm.append(found[picks, np.arange(count)])
    return best, np.array(harm)


def _weight_bits(recipe: AnyRecipe) -> int:
    """A scheme counts as 8: it can be changed for, but no remedy can round as it does."""
    grid = recipes.grid(recipe, "weight")
    return grid.bits if grid else 8


class _InputSums(NamedTuple):
    rows: Array
    total: Array
    outer: Array
    low: Array
    high: Array

    def merged(self, other: "_InputSums") -> "_InputSums":
        sums = self.rows + other.rows, self.total + other.total, self.outer + other.outer
        return _InputSums(*sums, np.minimum(self.low, other.low), np.maximum(self.high, other.high))


def _operand(call: GemmCall, name: str) -> jax.Array:
    return jnp.asarray(call.gemm.operands(call.inputs)[name])


def _whole_weight(call: GemmCall) -> jax.Array:
    view, w = call.gemm.tensors["weight"].view.T, _operand(call, "weight")
    return shards.gather(view.matrices(shards.replicated(w)), view).astype(jnp.float32)


def _input_sums(call: GemmCall, has_moments: bool) -> _InputSums:
    tensor, x = call.gemm.tensors["activation"], _operand(call, "activation")
    x = tensor.view.matrices(shards.replicated(only_grouped_rows(x, tensor, call)))
    x = shards.gather(x, tensor.view).astype(jnp.float32)
    x = x.reshape(-1, call.gemm.tensors["weight"].shape[2])
    norms = jnp.linalg.norm(x, axis=1)
    # Rows of zeros are padding.
    longest = limits.LONGEST_ROW * jnp.nanmedian(jnp.where(norms > 0, norms, jnp.nan))
    z = x * jnp.where(norms > longest, longest / norms, 1)[:, None]
    kept = z if has_moments else z[:, :0]
    outer = jnp.matmul(kept.T, kept, precision=lax.Precision.HIGHEST)
    return _InputSums((norms > 0).sum(dtype=z.dtype), z.sum(0), outer, x.min(0), x.max(0))
