"""Delayed scaling's state for a whole function: `{site: {operand: {name: array}}}`.

A scanned stack's arrays have a leading axis for its layers. Calls that share a step are its
microbatches: all of them use the scale that the first did, and leave one amax in the history.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics import shards
from fp8debug.numerics.recipes import Recipe
from fp8debug.program.ir.containers import Path
from fp8debug.program.matmuls.matmul import Matmul
from fp8debug.watch.measuring import HEADER, RUNS
from fp8debug.watch.treatment import Treated
from pallas_kernels import floats
from pallas_kernels.compat import usual_promotion

Scaling = dict[str, dict[str, dict[str, jax.Array]]]
NO_STEP = -1


def recipes_of(site: Treated) -> dict[str, Recipe]:
    found: dict[str, Recipe] = {}
    for tensor, recipe in (item for treatment in site.treatments for item in treatment.delayed):
        if found.setdefault(tensor, recipe) != recipe:
            raise ValueError(
                f"The layers of the stack {site.gemm.layer()!r} share one delayed-scaling "
                "history, so they must have the same delayed recipe."
            )
    return found


def _stack_shape(site: Matmul) -> tuple[int, ...]:
    return tuple(loop.length for loop in site.loops if loop.path in site.stack_loops)


def _places(each: Treated) -> np.ndarray:
    """For each iteration of a GEMM's loops, its layer's place in the flattened state."""
    gemm, places = each.gemm, np.zeros(each.shape, np.int32)
    loops = [loop.path for loop in gemm.site.loops if loop.path in gemm.site.stack_loops]
    for iteration in gemm.iterations() if loops else ():
        at = gemm.at(iteration)
        places[iteration] = np.ravel_multi_index(
            [at[path] for path in loops], _stack_shape(gemm.site)
        )
    return places


def initial(sites: Sequence[Treated]) -> Scaling:
    def state(site: Treated, recipe: Recipe) -> dict[str, jax.Array]:
        layers = _stack_shape(site.gemm.site)
        fields = recipe.init_state() | {"step": jnp.int32(NO_STEP), "step_scale": jnp.float32(1)}
        return {
            name: jnp.broadcast_to(value, layers + value.shape) for name, value in fields.items()
        }

    return {
        site.gemm.site.key: {tensor: state(site, recipe) for tensor, recipe in delayed.items()}
        for site in sites
        if (delayed := recipes_of(site))
    }


def check(sites: Sequence[Treated], scaling: Scaling | None) -> None:
    shapes = lambda tree: jax.tree.map(jnp.shape, tree)
    wanted = jax.eval_shape(lambda: initial(sites))
    if wanted and scaling is None:
        raise ValueError(
            "Delayed scaling carries state from step to step. Call fd.init_scaling(fn, config, "
            "*args), pass the result to fd.value_and_grad(fn, config)(*args, scaling=...), "
            "and pass snapshot.scaling to the next step. fd.instrument and fd.collect cannot."
        )
    if scaling is not None and shapes(wanted) != shapes(scaling):
        raise ValueError(
            "scaling= does not fit this function and config. Make it again with fd.init_scaling."
        )


def in_use(each: Treated, scaling: Scaling | None, step: jax.Array | None) -> dict[str, jax.Array]:
    """The scale of each operand at each iteration of the GEMM's loops."""
    states = (scaling or {}).get(each.gemm.site.key, {})
    return {t: _scale(state, step).reshape(-1)[_places(each)] for t, state in states.items()}


def _continues(state: Mapping[str, jax.Array], step: jax.Array | None) -> jax.Array:
    return (state["step"] == (NO_STEP if step is None else step)) & (state["step"] != NO_STEP)


def _scale(state: Mapping[str, jax.Array], step: jax.Array | None) -> jax.Array:
    return jnp.where(_continues(state, step), state["step_scale"], state["scale"])


@usual_promotion()
def updated(
    treated: Sequence[Treated],
    scaling: Scaling,
    words: Mapping[Path, Mapping[str, jax.Array]],
    step: jax.Array | None,
    phase: int | jax.Array,
) -> Scaling:
    """The state after a call. A tensor's first probe holds its amax."""

    def after(key: str, tensor: str, recipe: Recipe) -> dict[str, jax.Array]:
        state = scaling[key][tensor]
        shape = jnp.shape(state["scale"])
        bits = jnp.full(math.prod(shape), -1, jnp.int32)
        for each in (e for e in treated if e.gemm.site.key == key and tensor in e.widths):
            found = words[each.gemm.path][tensor]
            keeps = jnp.array([tensor in dict(t.delayed) for t in each.treatments])
            is_delayed = keeps[each.chosen(phase)]
            own = jnp.where((found[..., RUNS] > 0) & is_delayed, found[..., HEADER], -1)
            bits = bits.at[_places(each)].max(shards.replicated(own))
        ran, amax = bits.reshape(shape) >= 0, floats.from_bits(jnp.maximum(bits, 0).reshape(shape))
        again, history = _continues(state, step), jnp.asarray(state["amax_history"])
        before = {
            "scale": _scale(state, step),
            "amax_history": jnp.where(again[..., None], jnp.roll(history, -1, axis=-1), history),
        }
        amax = jnp.where(again, jnp.maximum(amax, history[..., 0]), amax)
        new = recipe.update_state(before, amax, tensor) | {"step_scale": before["scale"]}
        new["step"] = jnp.full(again.shape, NO_STEP if step is None else step, jnp.int32)
        keep = lambda new, old: jnp.where(ran if new.ndim == ran.ndim else ran[..., None], new, old)
        return {name: keep(value, state[name]) for name, value in new.items()}

    delayed = {each.gemm.site.key: recipes_of(each) for each in treated}
    return {
        key: {t: after(key, t, r) for t, r in own.items()} for key, own in delayed.items() if own
    }
