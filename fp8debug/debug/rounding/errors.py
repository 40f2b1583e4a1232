"""How far a run's outputs and choices are from the reference's, and how far is too far."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from fp8debug.compat import Arrays
from fp8debug.debug.rounding import limits
from fp8debug.numerics.measures import ArrayT, finite, namespace, rms
from fp8debug.program.ir.dtypes import is_inexact
from fp8debug.program.processes import on_host

# "scores" are what a matmul gives. They may be logits, where an offset means nothing.
Role = Literal["value", "scores", "logits", "gradient", "summed gradient"]


@dataclasses.dataclass(frozen=True)
class Target:
    """An output whose error counts."""

    name: str
    output: int
    role: Role = "value"
    old: int | None = None  # the argument that it updates; then what is added is what counts
    decay: float = 1.0  # how much of that argument it keeps

    @property
    def is_gradient(self) -> bool:
        return "gradient" in self.role


@dataclasses.dataclass(frozen=True)
class Metric:
    """The user's own measure of harm. Its targets are all the outputs of the function."""

    function: Callable[..., SupportsFloat]
    limit: float
    result: object  # the function's, for its structure

    def __call__(self, tested: Arrays, reference: Arrays) -> float:
        harm = self.function(*map(jax.tree.structure(self.result).unflatten, (tested, reference)))
        if np.shape(harm := np.asarray(on_host(harm))) != () or harm.dtype == object:
            raise TypeError(f"metric must return one number, which grows with the harm: {harm!r}")
        return math.inf if np.isnan(harm) else abs(float(harm))


def limit_of(target: Target, aval: ShapedArray, eps: float) -> float:
    """`eps` is that of the narrowest float that it went through."""
    if not is_inexact(aval):
        return limits.CHANGED_CHOICES
    if 0 < eps < limits.HALF_EPS:
        return math.sqrt(max(eps, float(np.finfo(np.float32).eps)))
    return max(limits.ERROR[target.role], limits.SCALAR_ERROR if aval.size == 1 else 0)


def comparable(tested: ArrayT, reference: ArrayT) -> tuple[ArrayT, ArrayT]:
    """With zeros where both hold the same NaN or Inf, or a mask such as -1e9.

    Beside one of those, any error would look small.
    """
    xp, size = namespace(tested, reference), abs(finite(reference))
    rest = xp.max(xp.where(size < limits.MASK, size, 0), initial=0)
    least = xp.min(xp.where(size < limits.MASK, xp.inf, size), initial=xp.inf)
    is_mask = (rest > 0) & (least > limits.MASK_GAP * rest) & (size >= limits.MASK)
    is_aside = is_mask & (abs(xp.subtract(tested, reference)) <= limits.MASK_ERROR * size)
    is_aside |= xp.isinf(reference) & (tested == reference)
    is_aside |= xp.isnan(reference) & xp.isnan(tested)
    return xp.where(is_aside, 0, tested), xp.where(is_aside, 0, reference)


def distance(
    role: Role, decay: float, tested: jax.Array, reference: jax.Array, old: jax.Array | None
) -> jax.Array:
    """The root mean squares of the error and of the reference. `relative` divides them."""
    if not is_inexact(reference):
        return jnp.stack([changed_share(tested != reference), 1])
    if role == "logits":
        tested, reference = (jax.nn.softmax(x) for x in (tested, reference))
    if "gradient" not in role:
        tested, reference = comparable(tested, reference)
        size = jnp.where((reference != 0).any(), reference, tested)  # If 0 is right, all is error.
        if role == "scores" and (offset := size.mean(-1, keepdims=True)).size:
            spread = rms(size - offset)
            size = jnp.where(
                (spread > 0) & (rms(offset) > limits.OFFSET * spread), size - offset, size
            )
        return jnp.stack([rms(tested - reference), rms(size)])
    # There are hundreds of gradients, and `rms` would take a second pass over each to find a unit.
    plain = lambda array: jnp.sqrt(jnp.mean(abs(array) ** 2))
    if old is None:
        return jnp.stack([plain(tested - reference), plain(reference)])
    old = decay * old.astype(reference.dtype)
    blur = 128 * jnp.finfo(reference.dtype).eps * plain(old)  # A smaller change is lost in the sum.
    return jnp.stack([plain(tested - reference), jnp.maximum(plain(reference - old), blur)])


def changed_share(is_changed: jax.Array) -> jax.Array:
    count = jnp.sum(is_changed, dtype=jnp.float32)
    return jnp.where(count > limits.UNLUCKY_CHOICES, count / max(is_changed.size, 1), 0)


def relative(targets: Sequence[Target], distances: Arrays) -> np.ndarray:
    """Each target's relative L2 error. A run that made a NaN has an infinite one."""
    errors, sizes = np.asarray(distances, float).reshape(-1, 2).T
    gradients = [size for t, size in zip(targets, sizes, strict=True) if t.is_gradient and size]
    typical = np.median(gradients) if gradients else 0.0
    is_summed = np.array([target.role == "summed gradient" for target in targets], bool)
    errors = np.where(is_summed & (sizes < limits.IDLE * typical) & np.isfinite(errors), 0, errors)
    sizes = np.maximum(sizes, [limits.FLOOR.get(target.role, 0) * typical for target in targets])
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(sizes == 0, 0, np.nan_to_num(errors / sizes, nan=np.inf, posinf=np.inf))
