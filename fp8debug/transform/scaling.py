"""Delayed scaling's state for a whole function: `{site: {operand: {name: array}}}`.

A scanned stack's arrays have a leading axis for its layers. Calls that share a step are its
microbatches: all of them use the scale that the first did, and leave one amax in the history.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics.recipes import Recipe
from fp8debug.transform.treatment import Treated
from pallas_kernels import floats

Scaling = dict[str, dict[str, dict[str, jax.Array]]]
NO_STEP = -1


def recipes_of(site: Treated) -> dict[str, Recipe]:
    found: dict[str, Recipe] = {}
    for tensor, recipe in (item for treatment in site.treatments for item in treatment.delayed):
        if found.setdefault(tensor, recipe) != recipe:
            raise ValueError(
                f"The layers of the stack {site.matmul.layer()!r} share one delayed-scaling "
                "history, so they must have the same delayed recipe."
            )
    return found


def _shared_axes(site: Treated) -> tuple[int, ...]:
    """The loops whose iterations are all the same layer."""
    loops = site.matmul.loops
    return tuple(axis for axis, loop in enumerate(loops) if loop.path not in site.matmul.stack)


def initial(sites: Sequence[Treated]) -> Scaling:
    def state(site: Treated, recipe: Recipe) -> dict[str, jax.Array]:
        layers = tuple(np.delete(site.choice.shape, _shared_axes(site)).astype(int))
        fields = recipe.init_state() | {"step": jnp.int32(NO_STEP), "step_scale": jnp.float32(1)}
        return {
            name: jnp.broadcast_to(value, layers + value.shape) for name, value in fields.items()
        }

    return {
        site.matmul.key: {tensor: state(site, recipe) for tensor, recipe in delayed.items()}
        for site in sites
        if (delayed := recipes_of(site))
    }


def check(sites: Sequence[Treated], scaling: Any) -> None:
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


def in_use(site: Treated, scaling: Scaling | None, step: Any) -> dict[str, jax.Array]:
    """The scale of each operand at each iteration of the site's loops."""
    states = (scaling or {}).get(site.matmul.key, {})
    spread = lambda scale: jnp.expand_dims(scale, _shared_axes(site))
    return {
        tensor: jnp.broadcast_to(spread(_scale(state, step)), site.choice.shape)
        for tensor, state in states.items()
    }


def _continues(state: Mapping[str, jax.Array], step: Any) -> jax.Array:
    return (state["step"] == (NO_STEP if step is None else step)) & (state["step"] != NO_STEP)


def _scale(state: Mapping[str, jax.Array], step: Any) -> jax.Array:
    return jnp.where(_continues(state, step), state["step_scale"], state["scale"])


def updated(
    sites: Sequence[Treated], scaling: Scaling, words: Sequence[Mapping[str, jax.Array]], step: Any
) -> Scaling:
    """The state after a call. A tensor's first two words are a flag and its amax."""

    def after(site: Treated, tensor: str, recipe: Recipe, found: jax.Array) -> dict[str, jax.Array]:
        state = scaling[site.matmul.key][tensor]
        is_delayed = np.array([tensor in dict(t.delayed) for t in site.treatments])[site.choice]
        ran = (found[..., 0] == 1) & is_delayed
        amax = floats.from_bits(jnp.where(ran, found[..., 1], 0).max(_shared_axes(site)))
        again, history = _continues(state, step), jnp.asarray(state["amax_history"])
        before = {
            "scale": _scale(state, step),
            "amax_history": jnp.where(again[..., None], jnp.roll(history, -1, axis=-1), history),
        }
        amax = jnp.where(again, jnp.maximum(amax, history[..., 0]), amax)
        new = recipe.update_state(before, amax, tensor) | {"step_scale": before["scale"]}
        new["step"] = jnp.full(again.shape, NO_STEP if step is None else step, jnp.int32)
        ran = ran.any(_shared_axes(site))
        keep = lambda new, old: jnp.where(ran if new.ndim == ran.ndim else ran[..., None], new, old)
        return {name: keep(value, state[name]) for name, value in new.items()}

    return {
        site.matmul.key: {t: after(site, t, recipe, found[t]) for t, recipe in delayed.items()}
        for site, found in zip(sites, words, strict=True)
        if (delayed := recipes_of(site))
    }
