"""What every remedy is: a stage whose fields are its state, and a way to fit that to evidence."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from fp8debug.numerics import shards
from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import Recipe
from fp8debug.numerics.view import View
from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch.stages import GemmCall, Stage

Change = Callable[[jax.Array], jax.Array]
STATIC = {"static": True}
MOST_DIVIDED = 32  # What smoothing may divide a row of coded scales by, of E4M3's 2^15.


class Evidence(NamedTuple):
    """What calibration saw of one input of K channels, as the remedies so far have left it.

    The matrices of a batched product, the taps of a filter, groups and experts are pooled.
    """

    mean: np.ndarray  # [K]
    moment: np.ndarray  # [K, K]: the mean of each row's outer product
    low: np.ndarray  # [K]: no value was below this
    high: np.ndarray  # [K]
    weight_power: np.ndarray  # [K]: the sum of squares of all the weights that read this input
    gradient_moment: np.ndarray | None = None  # [N, N]: how errors of the outputs do harm together


class Folding(NamedTuple):
    """What the factors of smoothing must be like, to go into the weights that make the input."""

    rows: np.ndarray  # [K]: the row of those that each channel comes from
    in_powers_of_two: bool  # since the scales of those rows are codes themselves


@dataclasses.dataclass(frozen=True)
class Fitting:
    """One layer on its way through the remedies."""

    evidence: Evidence
    recipe: Recipe | None  # None for a scheme
    weight: jax.Array | None = None  # [batch, K, N]; None where no remedy will round it
    per_expert: bool = False  # each matrix of the batch has a tensor scale of its own
    fused: tuple[jax.Array, ...] = ()  # all that share its tensor scale, if another weight does
    folding: Folding | None = None
    is_divided: bool = False  # by the powers of two of a later layer's `Folding`
    is_weighed: bool = False  # The evidence counts tokens unequally, so it rests on fewer.
    scales: jax.Array | None = None  # of the weight's blocks, once they are chosen
    zero_points: jax.Array | None = None

    def changed(self, evidence: Evidence, change: Change) -> Self:
        weight = None if self.weight is None else change(self.weight)
        fused = tuple(map(change, self.fused))
        return dataclasses.replace(self, evidence=evidence, weight=weight, fused=fused)


class Remedy(Stage, Protocol):
    name: ClassVar[str]
    cost: ClassVar[str]  # at inference
    in_qwix: ClassVar[str | None]  # its counterpart

    @classmethod
    def fit(cls, fitting: Fitting) -> tuple[Self, Fitting]: ...


def changed_activation(call: GemmCall, x: jax.Array, change: Change) -> jax.Array:
    """`change` gets `[batch, rows, K]` in float32, with all channels, on any shard."""
    return _changed(x, change, call.gemm.tensors["activation"].view, (2,))


def changed_weight(call: GemmCall, operands: Operands, change: Partial) -> Operands:
    """`change` gets all of it, as `[batch, K, N]`. Outside a `jit` too, that is one operation."""
    view = call.gemm.tensors["weight"].view.T
    return {**operands, "weight": _compiled(operands["weight"], change, view, (0, 1, 2))}


def _changed(x: jax.Array, change: Change, view: View, needed: tuple[int, ...]) -> jax.Array:
    own = view.matrices(shards.replicated(jnp.asarray(x))).astype(jnp.float32)
    result = shards.own_part(change(shards.gather(own, view, needed)), view, own.shape)
    result, sharding = view.restore(result, x.shape), jax.typeof(x).sharding
    return jax.sharding.reshard(result, sharding) if any(sharding.spec) else result


_compiled = jax.jit(_changed, static_argnums=(2, 3))


def for_rows(vector: Array, x: jax.Array) -> jax.Array:
    """A number for each channel, to go with an activation. A convolution's groups share them."""
    return jnp.tile(vector, x.shape[2] // len(vector))[None, None]
