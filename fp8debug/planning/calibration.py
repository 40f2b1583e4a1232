"""Watches each layer's input over some batches, fits remedies to it, and keeps those that help."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.checkpoints.source import sketch
from fp8debug.numerics import recipes, shards
from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import AnyRecipe, Recipe
from fp8debug.planning import limits, passes
from fp8debug.planning.calls import Calls
from fp8debug.planning.estimate import fitted_scores
from fp8debug.program.derivative import Passing
from fp8debug.program.matmuls.geometry import Tensor
from fp8debug.program.processes import on_host
from fp8debug.watch.probes import only_grouped_rows
from fp8debug.watch.remedies.fitted import ROUNDINGS, FittedRecipe
from fp8debug.watch.remedies.remedy import Evidence, Fitting, Folding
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


class Freedom(NamedTuple):
    """What a checkpoint leaves to the remedies of one layer."""

    has_bias: bool
    folding: Folding | None  # None where nothing can take the factors of smoothing
    is_divided: bool

    def allows(self, remedy: str, recipe: AnyRecipe) -> bool:
        """Centering is only a bias where the activation is not rounded."""
        centers = self.has_bias and not recipes.quantizes(recipe, "activation")
        changes = {"centering": centers, "smoothing": bool(self.folding), "rotation": False}
        return changes.get(remedy, True)


@dataclasses.dataclass(frozen=True)
class Calibration:
    calls: Calls
    has_moments: bool = True  # Without them, which are large, only a static scale can be fitted.
    fuses: bool = False  # Layers with one input share NVFP4's tensor scale, as in a server.
    freedoms: Sequence[Freedom] | None = None  # of each layer, if the plan has a target
    weighs: bool = False  # The calls give logits, and a token counts by its gradient's norm.
    allowed: Mapping[AnyRecipe, np.ndarray] | None = None  # by layer. The rest need no fitting.

    def possible(self, wanted: Prescription) -> Prescription:
        def allowed(layer: int, names: Collection[str]) -> tuple[str, ...]:
            freedom = self.freedoms[layer] if self.freedoms else None
            return tuple(k for k in names if not freedom or freedom.allows(k, wanted.recipe))

        return wanted._replace(
            remedies=tuple(itertools.starmap(allowed, enumerate(wanted.remedies)))
        )

    def fit(self, prescriptions: Sequence[Prescription]) -> list[list[FittedRecipe]]:
        """`[prescription, layer]`. A layer that no batch reached keeps the plain recipe."""
        layers, prescriptions = self.calls.layers, list(map(self.possible, prescriptions))
        has_groups = self.fuses and any(group[1:] for group in layers.groups)
        shares = [has_groups and _is_served_nvfp4(each.recipe) for each in prescriptions]
        weights = self._weights() if any(shares) or any(p.rounds for p in prescriptions) else {}
        found = [[FittedRecipe(each.recipe)] * len(layers.names) for each in prescriptions]
        for group in layers.groups:
            own = {k: self._matrices(k, weights.pop(k)) for k in group if k in weights}
            for option, each, is_shared in zip(found, prescriptions, shares, strict=True):
                fused = tuple(own.values()) if is_shared and len(own) > 1 else ()
                for layer in group:
                    if self.allowed and not self.allowed[each.recipe][layer]:
                        option[layer] = FittedRecipe(None)
                        continue
                    weight = own.get(layer) if each.rounds or fused else None
                    option[layer] = self._fitted(layer, each, weight, fused)
        return found

    def _matrices(self, layer: int, weight: jax.Array) -> jax.Array:
        tensor, weight = self._tensor(layer), jnp.asarray(weight, jnp.float32)
        return weight if tensor.mesh else tensor.view.T.matrices(weight)

    def _tensor(self, layer: int) -> Tensor:
        return self.calls.layers.places[layer][0].tensors["weight"]

    def _fitted(
        self, layer: int, each: Prescription, weight: jax.Array | None, fused: tuple[jax.Array, ...]
    ) -> FittedRecipe:
        recipe, tensor = (
            each.recipe if isinstance(each.recipe, Recipe) else None,
            self._tensor(layer),
        )
        wanted, fused = each.remedies[layer], () if tensor.experts else fused
        is_needed = wanted or fused or (recipe and recipe.is_calibrated)
        if not (is_needed and (seen := self.evidence.get(layer))):
            return FittedRecipe(each.recipe)
        _, folding, is_divided = self.freedoms[layer] if self.freedoms else (None, None, False)
        fitting = Fitting(seen, recipe, weight, bool(tensor.experts), fused, folding, is_divided)
        fitting = dataclasses.replace(fitting, is_weighed=self.weighs)
        return on_host(FittedRecipe.fit(each.recipe, wanted, fitting, tensor.shape))

    @functools.cached_property
    def evidence(self) -> dict[int, Evidence]:
        """By layer. Those that share an input share this too, and so can stay fused."""
        layers = self.calls.layers
        is_open = np.any([*self.allowed.values()], axis=0) if self.allowed else None
        groups = [group for group in layers.groups if is_open is None or is_open[group].any()]
        inputs, powers, outputs = {}, {}, {}
        into = {k: group[0] for group in groups for k in (group if self.weighs else group[:1])}
        power = passes.by_site(lambda call: (_whole_weight(call) ** 2).sum((0, 2)))
        summed = passes.by_site(lambda call, dy: _input_sums(call, self.has_moments, dy))
        pulled = passes.by_site(_gradient_moment)

        def look(call: GemmCall, numbers: np.ndarray) -> tuple[jax.Array, _InputSums | None, None]:
            sums = None if into.keys().isdisjoint(numbers.flat) else summed(call, None)
            return power(call), sums, None

        def weighed(call: GemmCall, has: Passing) -> tuple[jax.Array, _InputSums, jax.Array | None]:
            return power(call), summed(call, has.gradient), pulled(call, has.gradient)

        if self.weighs:  # Each layer of a group has gradients of its own, so all are summed.
            idle = lambda call, _: (power(call), None, None)
            look_at = lambda numbers: idle if into.keys().isdisjoint(numbers.flat) else weighed
            seen = passes.backward(look_at, np.float32)(self.calls, 1)
        else:
            seen = passes.forward(self.calls, look)
        for layer, (powers[layer], sums, moment) in seen:
            if moment is not None:
                outputs[layer] = outputs.get(layer, 0) + moment
            if (first := into.get(layer)) is not None:
                inputs[first] = inputs[first].merged(sums) if first in inputs else sums
        evidence = {}
        for group in (group for group in groups if group[0] in inputs):
            rows, total, outer, low, high = inputs.pop(group[0])
            if not (np.isfinite(total).all() and np.isfinite(outer).all()):
                raise ValueError(
                    f"The input of {layers.names[group[0]]!r} or its square is not finite, so "
                    "nothing can be calibrated. fd.find_nonfinite tells why."
                )
            if rows:
                of_all = np.sum([powers[layer] for layer in group if layer in powers], axis=0)
                own = Evidence(total / rows, outer / rows, low, high, of_all)
                evidence |= {k: own._replace(gradient_moment=outputs.get(k)) for k in group}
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
    calibration: Calibration, judges: Calls, offered: Sequence[AnyRecipe]
) -> tuple[list[list[FittedRecipe]], np.ndarray]:
    """What `remedies="auto"` fits, and its scores, both as `[recipe, layer]`.

    A layer gets centering with smoothing if that lowers its score, and another mix of the changes
    only if that is clearly better still. Narrow weights then get the roundings, where those help.
    """
    calibration = dataclasses.replace(calibration)  # The caller must not keep its evidence.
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
        calibration.possible(Prescription(recipe, [names * (_weight_bits(recipe) < 16)] * count))
        for recipe in offered
        for names in _CHANGES
    ]
    unique = [each for i, each in enumerate(tried) if tried.index(each) == i]
    fitted, places = calibration.fit(unique), [unique.index(each) for each in tried]
    options, found = [fitted[i] for i in places], fitted_scores(judges, fitted)[places]
    best, harm = [], []
    for first in range(0, len(options), len(_CHANGES)):
        picks = np.zeros(count, int)
        for group in judges.layers.groups:
            none, usual, *others = found[first : first + len(_CHANGES), group].sum(1)
            picks[group] = first + np.argmin([none, usual, *limits.CLEAR_GAIN * np.array(others)])
        best.append([options[pick][layer] for layer, pick in enumerate(picks)])
        harm.append(found[picks, np.arange(count)])
    return best, np.array(harm)


def _is_served_nvfp4(recipe: AnyRecipe) -> bool:
    return isinstance(recipe, Recipe) and recipe.name in ("nvfp4_serving", "nvfp4_weights")


def _weight_bits(recipe: AnyRecipe) -> int:
    """A scheme counts as 8: it can be changed for, but no remedy can round as it does."""
    grid = recipes.grid(recipe, "weight")
    return grid.bits if grid else 8


def sketches(calls: Calls) -> dict[int, tuple[float, ...]]:
    """By layer, of the weight as its product takes it. An export knows it again by that."""
    of_site = passes.by_site(lambda call: sketch(_whole_weight(call)[0].T))
    found = passes.forward(calls.only([*calls.batches][:1]), lambda call, _: of_site(call))
    weights = [gemm.site.weight for gemm, _ in calls.layers.places]
    is_fixed = [weight and weight.is_one_matrix for weight in weights]
    return {k: tuple(own.tolist()) for k, own in found if is_fixed[k] and np.isfinite(own).all()}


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


def _input_sums(call: GemmCall, has_moments: bool, dy: jax.Array | None) -> _InputSums:
    tensor, x = call.gemm.tensors["activation"], _operand(call, "activation")
    x = tensor.view.matrices(shards.replicated(only_grouped_rows(x, tensor, call)))
    x = shards.gather(x, tensor.view).astype(jnp.float32)
    x = x.reshape(-1, call.gemm.tensors["weight"].shape[2])
    norms = jnp.linalg.norm(x, axis=1)
    # Rows of zeros are padding.
    longest = limits.LONGEST_ROW * jnp.nanmedian(jnp.where(norms > 0, norms, jnp.nan))
    z = x * jnp.where(norms > longest, longest / norms, 1)[:, None]
    rows, gradient = (norms > 0).sum(dtype=z.dtype), call.gemm.tensors["gradient"]
    counted = z
    if dy is not None and not gradient.mesh and math.prod(gradient.shape[:2]) == len(z):
        # The norm's square is the true weight, but a few tokens would then stand for all.
        pulls = jnp.linalg.norm(gradient.view.matrices(dy.astype(z.dtype)), axis=2).ravel()
        mean = jnp.where(norms > 0, pulls, 0).sum() / rows
        counted = z * jnp.where(mean > 0, pulls / mean, 1)[:, None]
    columns = slice(None if has_moments else 0)
    outer = jnp.matmul(counted[:, columns].T, z[:, columns], precision=lax.Precision.HIGHEST)
    return _InputSums(rows, counted.sum(0), outer, x.min(0), x.max(0))


def _gradient_moment(call: GemmCall, dy: jax.Array) -> jax.Array | None:
    """Only of a layer that does not widen, so that it is no larger than the weight."""
    tensor = call.gemm.tensors["gradient"]
    matrices, outputs, inputs = call.gemm.tensors["weight"].shape
    if tensor.mesh or matrices > 1 or not tensor.shape[2] == outputs <= inputs:
        return None
    dy = tensor.view.matrices(dy.astype(jnp.float32)).reshape(-1, outputs)
    norms = jnp.linalg.norm(dy, axis=1, keepdims=True)  # As above, a token counts by its norm.
    return jnp.matmul((dy / jnp.where(norms > 0, norms, 1)).T, dy, precision=lax.Precision.HIGHEST)
