"""Scores layers with their remedies in place, and chooses the remedies that help.

GPTQ's errors cancel each other on purpose, so they cannot be counted element by element. Here each
product is run, and the first-order change that it causes is squared for each row of its output.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.messages import check_name
from fp8debug.numerics import recipes
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.planning.sensitivity import backward, causes, compiling, exact, sums
from fp8debug.planning.sensitivity.backward import Passing
from fp8debug.planning.sensitivity.calibration import Calibration, Prescription
from fp8debug.planning.sensitivity.causes import CLEAR_GAIN
from fp8debug.planning.sensitivity.subject import Options, TracedBatch
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.watch.probes import only_grouped_rows
from fp8debug.watch.remedies.fitted import REMEDIES, ROUNDINGS, FittedRecipe, FittedRecipes
from fp8debug.watch.stages import GemmCall

AUTO = "auto"
Remedies = str | Sequence[str] | None
# Choosing freely fits noise, so all but the first two must be clearly better than those.
_CHANGES = (
    (),
    ("centering", "smoothing"),
    ("centering",),
    ("smoothing",),
    ("centering", "smoothing", "rotation"),
)
_NARROW = 6  # bits of a weight. Wider ones gain too little to pay for a state of their size.


def named(remedies: Remedies) -> tuple[str, ...]:
    if not isinstance(remedies, str | list | tuple | None):
        raise TypeError(f"remedies is 'auto' or a list such as ['smoothing'], not {remedies!r}.")
    if remedies == AUTO:
        return tuple(REMEDIES)
    names = [remedies] if isinstance(remedies, str) else remedies or []
    for name in names:
        check_name("remedy", name, REMEDIES)
    return tuple(name for name in REMEDIES if name in names)


def scores(calls: Sequence[TracedBatch], options: Options, seed: int = 0) -> np.ndarray:
    """`[option, layer]`, in the units of the plain estimate."""

    def zeros(gemm: Gemm) -> jax.ShapeDtypeStruct:
        batch, rows, _ = gemm.tensors["output"].shape
        return jax.ShapeDtypeStruct((len(options), batch * rows), jnp.float32)

    def measure(
        call: GemmCall, has: Passing, cures: list[FittedRecipes], number: Any, _: Any
    ) -> Any:
        return jnp.stack([moved(call, has.gradient, has.output, each, number) for each in cures])

    moved = compiling.by_site(_moved)
    measured = backward.tapped(
        backward.Tap(zeros, measure),
        lambda traced: [[site.cures([option]) for option in options] for site in traced.sites],
    )
    total = np.zeros((len(options), len(options[0])))
    with np.errstate(all="ignore"):  # An overflow shows in the scores.
        for layer, changes in measured(calls, seed):
            total[:, layer] += [rows.sum() * causes.trimmed_share(rows) for rows in changes**2]
    return np.where(np.isfinite(total), total / len(calls), np.inf)


def _moved(
    call: GemmCall, dy: jax.Array, y: jax.Array, cures: FittedRecipes, number: Any
) -> jax.Array:
    output, gradient = (call.gemm.tensors[name] for name in ("output", "gradient"))
    error = output.completed(exact.cured(call, cures, number).astype(jnp.float32) - y)
    terms, view = only_grouped_rows(error * gradient.completed(dy), output, call), output.view
    (rows,) = sums.summed([terms], view.columns, view.column_mesh)
    return sums.whole(rows, view.batch_mesh + view.row_mesh)


def chosen(
    fitted_to: Sequence[TracedBatch], judges: Sequence[TracedBatch], offered: Sequence[AnyRecipe]
) -> tuple[list[list[FittedRecipe]], np.ndarray]:
    """The cures of `remedies="auto"` and their scores, both as `[recipe, layer]`."""
    calibration = Calibration(fitted_to)
    cures, harm = _best_changes(calibration, judges, offered)
    narrow = [i for i, recipe in enumerate(offered) if _weight_bits(recipe) <= _NARROW]
    more = [kind.name for kind in ROUNDINGS]
    tried = [Prescription(offered[i], [[*c.remedies, *more] for c in cures[i]]) for i in narrow]
    if tried:
        options = calibration.cures(tried)
        del calibration  # Its moments are about as large as the model.
        for i, option, after in zip(narrow, options, scores(judges, options), strict=True):
            for layer in np.flatnonzero(after < harm[i]):
                cures[i][layer], harm[i, layer] = option[layer], after[layer]
    return cures, harm


def _best_changes(
    calibration: Calibration, judges: Sequence[TracedBatch], offered: Sequence[AnyRecipe]
) -> tuple[list[list[FittedRecipe]], np.ndarray]:
    """Layers that share an input get the same, since these change it."""
    traced, count = judges[0].traced, len(judges[0].traced.layers)
    tried = [
        Prescription(recipe, [names if _weight_bits(recipe) < 16 else ()] * count)
        for recipe in offered
        for names in _CHANGES
    ]
    options = calibration.cures(tried)
    found, cures, harm = scores(judges, options), [], []
    for first in range(0, len(options), len(_CHANGES)):
        picks = np.zeros(count, int)
        for group in traced.groups:
            none, usual, *others = found[first : first + len(_CHANGES), group].sum(1)
            picks[group] = first + np.argmin([none, usual, *(CLEAR_GAIN * o for o in others)])
        cures.append([options[pick][layer] for layer, pick in enumerate(picks)])
        harm.append(found[picks, np.arange(count)])
    return cures, np.array(harm)


def _weight_bits(recipe: AnyRecipe) -> int:
    """A scheme counts as 8: it can be changed for, but no remedy can round as it does."""
    grid = recipes.grid(recipe, "weight")
    return grid.bits if grid else 8
