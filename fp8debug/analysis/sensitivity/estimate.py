"""Estimates the harm to every layer from one backward pass.

To first order, rounding an operand by `e` moves the result by `sum(d * e)`, where `d` is the
result's gradient with respect to that operand. Rounding errors are close to independent, so the
square of that sum is close to `sum((d * e)^2)`, which has far less variance. It needs only dgrad
and wgrad, so it adds no product to a train step.

The result is the loss, or else logits with a random cotangent whose covariance is their Fisher
matrix. Then the square estimates the KL divergence, in nats. A site's figures leave as the
cotangent of a zero slot, so JAX stacks them over the layers of a scan.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.analysis.sensitivity import causes
from fp8debug.analysis.sensitivity.causes import by_channel
from fp8debug.analysis.sensitivity.subject import Call, Product, Traced, check_finite
from fp8debug.config.rules import GEMMS
from fp8debug.numerics import recipes, rounding
from fp8debug.numerics.recipes import OPERANDS, AnyRecipe, Recipe
from fp8debug.numerics.view import View
from fp8debug.transform import emulate
from fp8debug.transform.rewrite import varying

# A site's figures for one recipe. Of the forward GEMM: the harm from the activation and from the
# weight, the harm in each of `causes.PATTERNS`, and whether a gradient arrived. Of each backward
# GEMM: |error|^2, error . exact and |exact|^2.
ACTIVATION, WEIGHT, PATTERNS, REACHED, BACKWARD = 0, 1, slice(2, 6), 6, slice(7, 13)
_WIDTH = BACKWARD.stop
_MANY_ROWS, _MOST_SHRINKAGE = 16, 8


@dataclasses.dataclass(frozen=True)
class Question:
    recipes: tuple[AnyRecipe, ...]
    forward: bool
    backward: bool


def estimator(question: Question) -> Callable[[Sequence[Call], int], np.ndarray]:
    """A function of the calls and a seed: the mean figures, as `[recipe, layer, figure]`."""

    @functools.partial(jax.jit, static_argnums=0)
    def one_batch(traced: Traced, inputs: list[Any], key: jax.Array) -> tuple[Any, Any]:
        shapes = [(*p.layers.shape, len(question.recipes), _WIDTH) for p in traced.products]
        slots = [jnp.zeros(shape, jnp.float32) for shape in shapes]
        seed = rounding.seed_of(key)

        def multiply(product: Product, lane: Any, x: Any, w: Any, *others: Any) -> jax.Array:
            return _tapped(product, question, lane[0], x, w, others, lane[1])

        seeds = [seed + product.layers for product in traced.products]
        run = lambda slots: traced.run(inputs, list(zip(slots, seeds, strict=True)), multiply)
        result, pull = jax.vjp(run, slots)
        cotangent = _fisher_sample(result, key) if result.ndim else jnp.ones_like(result)
        return jnp.abs(cotangent).sum() if result.ndim else result, pull(cotangent)[0]

    def over_batches(calls: Sequence[Call], seed: int) -> np.ndarray:
        total = np.zeros((len(calls[0].traced.layers), len(question.recipes), _WIDTH))
        for batch, call in enumerate(calls):
            key = jax.random.fold_in(jax.random.key(seed), batch)
            check, found = one_batch(call.traced, call.inputs, key)
            check_finite(
                check, "A logit" if call.traced.program.result.shape else "The loss", batch
            )
            for product, figures in zip(call.traced.products, found, strict=True):
                np.add.at(total, product.layers, np.asarray(figures, float) / product.shards)
        return total.swapaxes(0, 1) / len(calls)

    return over_batches


def _fisher_sample(logits: jax.Array, key: jax.Array) -> jax.Array:
    """A vector `v` for which the mean of `sum(v * dz)^2` is the KL that a small `dz` causes.

    It mixes every class, so it varies far less than the gradient at one sampled label.
    """
    p = jax.nn.softmax(logits.astype(jnp.float32))
    v = jnp.sqrt(p) * jax.random.rademacher(key, p.shape, jnp.float32)
    v = (v - p * v.sum(-1, keepdims=True)) / math.sqrt(2 * math.prod(p.shape[:-1]))
    return v.astype(logits.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tapped(
    product: Product, question: Question, slot: Any, x: Any, w: Any, others: Any, seed: Any
):
    return product.multiply(x, w, *others)


def _forward(product: Product, question: Question, slot: Any, x: Any, w: Any, others: Any, seed):
    return product.multiply(x, w, *others), (x, w, others, seed)


def _backward(product: Product, question: Question, saved: Any, dy: jax.Array):
    x, w, others, seed = saved
    dx, dw = jax.vjp(lambda x, w: product.multiply(x, w, *others), x, w)[1](dy)
    exact = _completed(product, dx, dw)
    reached = _over_shards(jnp.any(dy != 0).astype(jnp.float32), product.tensors["gradient"].view)

    def figures(recipe: AnyRecipe) -> jax.Array:
        parts = [jnp.zeros(REACHED), reached[None], jnp.zeros(_WIDTH - BACKWARD.start)]
        if question.forward:
            parts[0] = _forward_figures(product, recipe, x, w, *exact)
        if question.backward:
            quantized = _quantized_gradients(product, recipe, x, w, others, dy, seed)
            views = (product.tensors[name].view for name in OPERANDS[:2])
            parts[2] = jnp.concatenate(list(map(_moments, quantized, exact, views)))
        return jnp.concatenate(varying(parts), dtype=jnp.float32)

    return jnp.stack([figures(recipe) for recipe in question.recipes]), dx, dw, None, None


_tapped.defvjp(_forward, _backward)


def _completed(product: Product, dx: jax.Array, dw: jax.Array) -> tuple[jax.Array, jax.Array]:
    whole = lambda name, d: product.tensors[name].completed(d).astype(jnp.float32)
    return whole("dgrad", dx), whole("wgrad", dw)


def _over_shards(total: jax.Array, view: View) -> jax.Array:
    return lax.psum(total, axes) if (axes := sum(view.meshes, ())) else total


def _forward_figures(product: Product, recipe: AnyRecipe, x: Any, w: Any, dx: Any, dw: Any):
    tensors = product.tensors
    x_view, w_view = tensors["activation"].view, tensors["weight"].view
    x_q = product.rounded("activation", x, recipe).astype(jnp.float32)
    w_q = product.rounded("weight", w, recipe).astype(jnp.float32)
    x, w = x.astype(jnp.float32), w.astype(jnp.float32)
    offset = causes.offset_share(x, x_view, math.prod(tensors["activation"].shape[:2]))
    # A grouped convolution's weight has only one group's channels.
    groups = offset.size // w_view.shape(w.shape)[2]
    x_outliers, w_outliers = causes.outliers(x, x_view), causes.outliers(w, w_view)

    def masses(name: str, plain: Any, rounded: Any, harm: Any, channels: Any, *profile: Any):
        method, view = recipes.method(recipe, name), tensors[name].view
        blocks = _over_shards(causes.in_blocks(harm, plain, rounded, method, view), view)
        whole = jnp.stack([channels.sum(), by_channel(harm, view).sum()])
        whole = jnp.concatenate([whole, causes.in_channels(channels, *profile, method)])
        whole = lax.psum(whole, view.column_mesh) if view.column_mesh else whole
        corrected = jnp.where(whole[1] > 0, whole[0] / whole[1], 0)
        return whole[0], jnp.concatenate(varying([blocks * corrected, whole[2:]]))

    x_harm, w_harm = (dx * (x_q - x)) ** 2, (dw * (w_q - w)) ** 2
    x_channels = by_channel(x_harm, x_view) * _trimmed_share(x_harm, x_view)
    w_channels = _with_common_error(dw, w_q - w, w_view)
    of_x = masses("activation", x, x_q, x_harm, x_channels, offset, x_outliers)
    # The activation's offset and outliers also magnify the errors of the weight.
    magnified = offset.reshape(groups, -1).mean(0), x_outliers.reshape(groups, -1).any(0)
    of_w = masses("weight", w, w_q, w_harm, w_channels, magnified[0], magnified[1] | w_outliers)
    totals, in_x, in_w = varying([[of_x[0], of_w[0]], of_x[1], of_w[1]])
    return jnp.concatenate([jnp.stack(totals), in_x + in_w])


def _trimmed_share(harm: jax.Array, view: View) -> jax.Array:
    """What is left of an activation's harm when its worst row counts like its second worst.

    A row that all others read, such as an attention sink, gathers their gradients into a single
    random draw, which can be ten times too large. The cut is bounded, as the harm may be real.
    """
    rows = harm.sum(view.columns).reshape(-1)
    rows = lax.psum(rows, view.column_mesh) if view.column_mesh else rows
    rows = lax.all_gather(rows, axes, tiled=True) if (axes := sum(view.meshes[:2], ())) else rows
    if rows.size < _MANY_ROWS:
        return jnp.float32(1)
    (first, second), total = lax.top_k(rows, 2)[0], rows.sum()
    cut = first - jnp.maximum(second, first / _MOST_SHRINKAGE)
    return jnp.where(((rows > 0).sum() >= _MANY_ROWS) & jnp.isfinite(total), 1 - cut / total, 1)


def _with_common_error(d: jax.Array, error: jax.Array, view: View) -> jax.Array:
    """The harm of each channel of a weight, with the error that its rows share summed coherently.

    Rows that are alike round alike, as a vocabulary's do, and a softmax ignores what they share.
    """
    energy = by_channel(d * d, view)
    common = jnp.where(energy > 0, by_channel(d * d * error, view) / energy, 0)
    own = by_channel((d * error) ** 2, view) - common**2 * energy
    return jnp.maximum(own, 0) + (common * by_channel(d, view)) ** 2


def _quantized_gradients(
    product: Product, recipe: AnyRecipe, x: Any, w: Any, others: Any, dy: Any, seed: Any
) -> tuple[jax.Array, jax.Array]:
    """dgrad and wgrad as `Quantize` computes them."""
    noisy = isinstance(recipe, Recipe) and recipe.stochastic_rounding
    methods = {
        (gemm, name): recipes.method(recipe, name, columnwise, noisy and name == "gradient")
        for gemm in ("dgrad", "wgrad")
        for name, columnwise in GEMMS[gemm].items()
    }
    is_dot = product.matmul.eqn.primitive.name == "dot_general"
    site = emulate.Emulation(product.multiply, methods, product.tensors, is_dot)
    settings = dict.fromkeys(OPERANDS, rounding.settings(seed=seed))
    _, pull = jax.vjp(lambda x, w: emulate.product(site, x, w, others, settings), x, w)
    return _completed(product, *pull(dy))


def _moments(quantized: jax.Array, exact: jax.Array, view: View) -> jax.Array:
    error = quantized - exact
    sums = jnp.stack([(a * b).sum() for a, b in ((error, error), (error, exact), (exact, exact))])
    return varying(_over_shards(sums, view))
