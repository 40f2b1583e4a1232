"""How far a run's outputs and choices are from the reference's, and how far is too far."""

import dataclasses
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from fp8debug.compat import Arrays
from fp8debug.program.ir.dtypes import is_inexact

Array = TypeVar("Array", jax.Array, np.ndarray)

MASK = 9984.0  # 1e4 as bfloat16 holds it: the smallest of the masks in common use
# The errors that deserve a finding. bfloat16 rounds by 0.2%. A gradient has been rounded on the way
# out and back. That of a bias or a gain is a sum over all tokens, most of which cancels.
_LIMITS = {"value": 0.02, "gradient": 0.04, "summed gradient": 0.15}
_SCALAR_LIMIT = 0.05  # a lone number may be near zero by chance
CHOICE_LIMIT = 0.05
_HALF_EPS = 2.0**-10  # What goes through nothing as coarse as float16 keeps half its digits.
_CHANCE = 3  # so many changed choices may be bad luck, however few there are
# A gradient may be zero on paper, as that of a key's bias is, and all noise in fact. So one is
# judged against at least this share of the median gradient.
_FLOOR = {"gradient": 0.05, "summed gradient": 1.0}
# A bias with less than this share has no effect, as before a batch norm, so its noise has none.
_IDLE = 1e-3


@dataclasses.dataclass(frozen=True)
class Target:
    """An output whose error counts."""

    name: str
    output: int
    role: Literal["value", "gradient", "summed gradient"] = "value"
    old: int | None = None  # the argument that it updates; then what is added is what counts
    decay: float = 1.0  # how much of that argument it keeps


def limit_of(target: Target, aval: ShapedArray, eps: float) -> float:
    """`eps` is that of the narrowest float that it went through."""
    if not is_inexact(aval):
        return CHOICE_LIMIT
    if 0 < eps < _HALF_EPS:
        return math.sqrt(max(eps, float(np.finfo(np.float32).eps)))
    return max(_LIMITS[target.role], _SCALAR_LIMIT if math.prod(aval.shape) == 1 else 0)


def masked(tested: Array, reference: Array, xp: ModuleType = jnp) -> Array:
    """Where both hold a mask such as -1e9, beside which any error would look small."""
    size = xp.where(xp.isfinite(reference), abs(reference), 0)
    rest = xp.max(xp.where(size < MASK, size, 0), initial=0)
    least = xp.min(xp.where(size < MASK, xp.inf, size), initial=xp.inf)
    is_apart = (rest > 0) & (least > 16 * rest)
    return is_apart & (size >= MASK) & (abs(tested - reference) <= 0.02 * size)


def distance(
    target: Target, tested: jax.Array, reference: jax.Array, old: jax.Array | None
) -> jax.Array:
    """The root mean squares of the error and of the reference. `relative` divides them."""
    if not is_inexact(reference):
        return jnp.stack([changed_share(tested != reference), 1])
    if target.role == "value":
        is_same = jnp.isinf(reference) & (tested == reference)
        is_same |= jnp.isnan(reference) & jnp.isnan(tested)
        is_aside = is_same | masked(tested, reference)
        tested, reference = jnp.where(is_aside, 0, tested), jnp.where(is_aside, 0, reference)
        size = jnp.where((reference != 0).any(), reference, tested)  # If 0 is right, all is error.
        peak = jnp.max(abs(size), initial=jnp.finfo(reference.dtype).tiny)
        return jnp.stack([_rms((tested - reference) / peak), _rms(size / peak)])
    if old is None:
        return jnp.stack([_rms(tested - reference), _rms(reference)])
    old = target.decay * old.astype(reference.dtype)
    blur = 128 * jnp.finfo(reference.dtype).eps * _rms(old)  # A smaller change is lost in the sum.
    return jnp.stack([_rms(tested - reference), jnp.maximum(_rms(reference - old), blur)])


def changed_share(is_changed: jax.Array) -> jax.Array:
    count = jnp.sum(is_changed, dtype=jnp.float32)
    return jnp.where(count > _CHANCE, count / max(is_changed.size, 1), 0)


def _rms(array: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(abs(array) ** 2))


def relative(targets: Sequence[Target], distances: Arrays) -> np.ndarray:
    """Each target's relative L2 error. A run that made a NaN has an infinite one."""
    errors, sizes = np.asarray(distances, float).reshape(-1, 2).T
    gradients = [size for t, size in zip(targets, sizes, strict=True) if t.role != "value" and size]
    typical = np.median(gradients) if gradients else 0.0
    is_summed = np.array([target.role == "summed gradient" for target in targets], bool)
    errors = np.where(is_summed & (sizes < _IDLE * typical) & np.isfinite(errors), 0, errors)
    sizes = np.maximum(sizes, [_FLOOR.get(target.role, 0) * typical for target in targets])
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(sizes == 0, 0, np.nan_to_num(errors / sizes, nan=np.inf, posinf=np.inf))
