"""The stage that gives a GEMM a wider recipe on the runs in which a statistic passes a limit."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug.numerics.partials import KINDS
from fp8debug.numerics.statistics import FALLBACKS
from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch.probes import ExpertStatistics, Statistics
from fp8debug.watch.quantizing import Quantizing
from fp8debug.watch.stages import GemmCall, Proceed, Product


@dataclasses.dataclass(frozen=True)
class Trigger:
    """The limits of one operand, under the recipe that it usually has."""

    probe: Statistics
    limits: tuple[tuple[str, float], ...]

    def is_due(self, call: GemmCall) -> jax.Array:
        """The same on every shard, since a probe's vector is."""
        probe, summarizer = self.probe, self.probe.summarizer
        x = lax.stop_gradient(call.gemm.operands(call.inputs)[probe.tensor])
        summary, runs = probe.measure(probe.geometry.completed(x), call, None), 1
        if isinstance(probe, ExpertStatistics):
            rows = summary.reshape(-1, 2 + summarizer.size)
            merged = lambda both, row: (probe.summarizer.merge(both, row), None)
            summary, _ = lax.scan(merged, rows[0, 2:], rows[1:, 2:])
            runs = rows[:, 0].sum() / summarizer.shape[1]  # Spare rows count for nothing.
        found, due = summarizer.read(summary, jnp, runs), jnp.bool_(False)
        for stat, limit in self.limits:
            value = KINDS[found[stat].kind].finish(jnp, *found[stat].values)
            due |= value < limit if stat == "sqnr_db" else value > limit
        return due


@dataclasses.dataclass(frozen=True)
class FallingBack:
    usual: Quantizing
    rungs: tuple[tuple[tuple[Trigger, ...], Quantizing], ...]  # Of those that are due, the last.

    def decided(self, call: GemmCall) -> GemmCall:
        """The call with its rung, counted from 1, where this stage and a probe both find it."""
        rung = jnp.int32(0)
        for number, (triggers, _) in enumerate(self.rungs, 1):
            for trigger in triggers:
                rung = jnp.where(trigger.is_due(call), jnp.int32(number), rung)
        state = dataclasses.replace(call.state, figures={**call.state.figures, FALLBACKS: rung})
        return dataclasses.replace(call, state=state)

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        stages = [self.usual, *(wide for _, wide in self.rungs)]
        branches = [functools.partial(stage, call, operands, proceed) for stage in stages]
        return lax.switch(call.state.figures[FALLBACKS], branches)
