"""A treatment is a sequence of stages over both operands of a GEMM.

Each stage gets the operands, and a function that runs the later stages and the product. So it may
change the operands, the result, or neither. What it needs at run time comes in the `State`.
"""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
from jax.typing import ArrayLike

from fp8debug.compat import Arrays
from fp8debug.numerics import rounding
from fp8debug.program.ir.expressions import Known
from fp8debug.program.matmuls.gemm import Gemm, Operands
from fp8debug.watch.steps import Gates

Words = dict[str, jax.Array]  # for each measured tensor, the int32 vector of its probes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    step: jax.Array | None = None
    gates: Gates = dataclasses.field(default_factory=dict)
    seed: jax.Array | None = None  # of stochastic rounding
    scales: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)  # the delayed ones
    words: Words = dataclasses.field(default_factory=dict)  # from a while loop's earlier runs
    fitted_index: ArrayLike | None = 0  # which of the GEMM's `FittedRecipes` applies
    # By statistic, what was worked out for this run outside its stages.
    figures: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)

    def settings(self, tensor: str) -> jax.Array:
        return rounding.settings(self.scales.get(tensor), self.seed)


@dataclasses.dataclass(frozen=True)
class GemmCall:
    """One run of one GEMM."""

    gemm: Gemm
    inputs: Sequence[jax.Array]  # its equation's
    state: State = dataclasses.field(default_factory=State)
    values: Known = dataclasses.field(default_factory=dict)  # the program's, so far

    @property
    def known(self) -> Known:
        """What is computed from it is not kept, since that may be inside a branch."""
        return ChainMap({}, self.values)


class Product(NamedTuple):
    outputs: Arrays  # the equation's; the first is the GEMM's result
    words: Words


Proceed = Callable[[Operands], Product]


class Stage(Protocol):
    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product: ...


def run(stages: Sequence[Stage], call: GemmCall, operands: Operands | None = None) -> Product:
    """The operands are those among the call's inputs, unless they are given."""

    def multiply(operands: Operands) -> Product:
        result, *others = call.gemm.multiply(operands, call.inputs)
        return Product([result.astype(call.gemm.tensors[call.gemm.result].type.dtype), *others], {})

    proceed = multiply
    for stage in reversed(stages):
        proceed = functools.partial(stage, call, proceed=proceed)
    return proceed(operands or call.gemm.operands(call.inputs))
