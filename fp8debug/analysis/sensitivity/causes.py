"""Says where a layer's harm sits: in which operand, and in which pattern of its values.

An operand's harm is a sum over its elements, of (gradient x rounding error)^2. So a pattern's
share is the part of that sum that lies in the channels or blocks that show it.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.numerics.recipes import Method
from fp8debug.numerics.view import View
from pallas_kernels.scaling import Quantizer, SharedExponent

OUTLIER = 6  # times the RMS of the median channel
DOMINANT = 1 / 3  # of the harm, for a pattern to be named
# In order of precedence: a dead block often has an outlier behind it, and an offset looks like one.
PATTERNS = ("clipping", "dead blocks", "common offset", "outlier channels")
REMEDIES = {
    "clipping": "the largest values saturate. Round scales up (scale_rounding='up').",
    "dead blocks": (
        "whole blocks or rows become zero beside far larger ones. Use scales with more range, "
        "as mxfp8 has."
    ),
    "common offset": (
        "channels hold nearly the same value in every row. Subtract the mean before the product "
        "and add its effect to the bias, or spare the layer."
    ),
    "outlier channels": (
        "a few channels are far larger than the rest. Even them out between the activation and "
        "the weight (SmoothQuant), rotate both (Hadamard), or use smaller blocks."
    ),
    "rounding": "no pattern stands out. Only more bits or smaller blocks will help.",
    "overflow": "a value or the score is not finite. Use a scaled format, or spare the layer.",
    "no gradient": "the estimate cannot see this layer. Measure it with exact=True.",
    "lossless": "the recipe holds every value that matters exactly.",
}


@dataclasses.dataclass(frozen=True)
class Cause:
    """Why a layer is harmed. Every figure is a share of its harm; those of patterns overlap."""

    weight: float
    activation: float
    pattern: str  # the one that explains most
    patterns: Mapping[str, float]

    @property
    def remedy(self) -> str:
        return REMEDIES[self.pattern]


def cause_of(activation: float, weight: float, masses: np.ndarray, reached: bool) -> Cause:
    """From the harm of each operand and the harm in each of `PATTERNS`."""
    total, nothing = activation + weight, dict.fromkeys(PATTERNS, 0.0)
    if not math.isfinite(total):
        blamed = np.array([not math.isfinite(weight), not math.isfinite(activation)], float)
        return Cause(*(blamed / max(blamed.sum(), 1)).tolist(), "overflow", nothing)
    if not total:
        return Cause(0.0, 0.0, "lossless" if reached else "no gradient", nothing)
    shares = dict(zip(PATTERNS, np.clip(masses / total, 0, 1).tolist(), strict=True))
    pattern = next((name for name in PATTERNS if shares[name] >= DOMINANT), "rounding")
    return Cause(weight / total, activation / total, pattern, shares)


def by_channel(x: jax.Array, view: View) -> jax.Array:
    """The sum for each index of the contracted axis, which both operands share."""
    total = x.transpose(view.order).sum(range(x.ndim - len(view.columns))).reshape(-1)
    return lax.psum(total, axes) if (axes := view.batch_mesh + view.row_mesh) else total


def offset_share(x: jax.Array, view: View, rows: int) -> jax.Array:
    """For each channel, the share of its energy that is its mean."""
    total, energy = by_channel(x, view), by_channel(x * x, view)
    # Even a few rows of noise have a mean, and one row is nothing else.
    excess = jnp.where(energy > 0, total * total / energy, 0) - 1
    return jnp.maximum(excess, 0) / max(rows - 1, 1)


def outliers(x: jax.Array, view: View) -> jax.Array:
    """Which channels are far larger than the rest."""
    energy = by_channel(x * x, view)
    return energy > OUTLIER**2 * jnp.nanmedian(jnp.where(energy > 0, energy, jnp.nan))


def in_channels(harm: jax.Array, offset: jax.Array, outlier: jax.Array, method: Method):
    """Of the harm of each channel, the parts due to an offset and to outliers."""
    block = method.quantizer.block if isinstance(method.quantizer, Quantizer) else None
    width = block[1] if block else 1
    # An outlier coarsens the channels that share its scale. The others show what is normal.
    near = jnp.pad(outlier, (0, -outlier.size % width)).reshape(-1, width).any(1)
    near = jnp.repeat(near, width)[: outlier.size]
    normal = jnp.where(near, 0, harm).sum() / jnp.maximum((~near).sum(), 1)
    return jnp.stack([(harm * offset).sum(), jnp.maximum(harm.sum() - normal * harm.size, 0)])


def in_blocks(harm: Any, x: Any, rounded: Any, method: Method, view: View) -> jax.Array:
    """Of the harm of each element, the parts in blocks that are clipped and that are dead."""
    quantizer = method.quantizer if isinstance(method.quantizer, Quantizer) else None
    scaling = quantizer and quantizer.scaling
    if isinstance(scaling, SharedExponent) and scaling.round_up:
        return jnp.zeros(2)  # Such a scale neither clips nor vanishes.
    block = (quantizer and quantizer.block) or (1, view.shape(x.shape)[2])
    if view.is_stored_transposed:  # Turning the blocks is free; turning the tensor is not.
        view, block = view.T, block[::-1]

    def blocks(tensor: jax.Array) -> jax.Array:
        matrices = view.matrices(tensor)
        spare = [(0, -size % side) for size, side in zip(matrices.shape[1:], block, strict=True)]
        batch, _, columns = (padded := jnp.pad(matrices, [(0, 0), *spare])).shape
        return padded.reshape(batch, -1, block[0], columns // block[1], block[1])

    mass, top = blocks(harm).sum((2, 4)), blocks(jnp.abs(rounded)).max((2, 4))
    dead = jnp.where(top == 0, mass, 0).sum()
    if not (quantizer and isinstance(scaling, SharedExponent)):
        return jnp.stack([0 * dead, dead])
    # More than half a step above the largest result is further than rounding can move a value.
    limit = top * (1 + 0.5 / (2 ** (quantizer.format.info.nmant + 1) - 2))
    clipped = blocks(jnp.abs(x)) > limit[:, :, None, :, None]
    return jnp.stack([jnp.where(clipped, blocks(harm), 0).sum(), dead])
