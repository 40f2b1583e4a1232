"""The stage that measures a GEMM's tensors, and changes nothing."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug.numerics.summarizer import Outcome
from fp8debug.program.ir.containers import Control
from fp8debug.program.ir.dtypes import varying
from fp8debug.program.matmuls.gemm import Gemm, Operands
from fp8debug.watch import stages
from fp8debug.watch.probes import Probe, Unavailable, forward_call
from fp8debug.watch.remedies.fitted import FittedRecipes
from fp8debug.watch.stages import GemmCall, Proceed, Product, Stage
from pallas_kernels import floats

# Each probe's words start with how often it ran, and with which matrix of a stack was picked.
RUNS, PICK, HEADER = 0, 1, 2
Seen = tuple[jax.Array, Outcome | None]  # a tensor, and what the program's own cast did to it


@dataclasses.dataclass(frozen=True)
class Measuring:
    probes: tuple[Probe, ...]
    # The stages of a backward GEMM that the program does not have, but whose result is watched.
    absent: tuple[Stage, ...] = ()
    # A plan's remedies, which change the operands that are quantized.
    fitted: FittedRecipes | None = None

    def of(self, tensor: str) -> list[Probe]:
        return [probe for probe in self.probes if probe.tensor == tensor]

    def width(self, tensor: str) -> int:
        return sum(HEADER + probe.size for probe in self.of(tensor))

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        product = proceed(operands)
        tensors = lax.stop_gradient({**operands, call.gemm.result: product.outputs[0]})

        def seen(name: str) -> Seen:
            if name == call.gemm.result and not call.gemm.is_kernel:
                # XLA fuses a product with what follows only if nothing else reads it, and then
                # rounds differently. So this one is made again.
                apart = lax.optimization_barrier({k: tensors[k] for k in operands})
                return _in_true_units(name, call, lax.stop_gradient(proceed(apart).outputs[0]))
            if name in operands and self.fitted:
                given, rounded = self.fitted.operands(call, {k: tensors[k] for k in operands})
                return given[name], Outcome(rounded[name], jnp.ones(()))
            return self._seen(name, call, tensors)

        words = {}
        for name, earlier in call.state.words.items():
            parts, start = [], 0
            for probe in self.of(name):
                own = earlier[start : start + HEADER + probe.size]
                parts.append(_words(probe, call, functools.partial(seen, name), own))
                start += HEADER + probe.size
            words[name] = jnp.concatenate(
                [*parts, earlier[start:]] if start < len(earlier) else parts
            )
        return Product(product.outputs, words)

    def _seen(self, name: str, call: GemmCall, tensors: Operands) -> Seen:
        if name in tensors:
            return _in_true_units(name, call, tensors[name])
        forward = forward_call(call)
        derivative = call.gemm.derivative("dgrad" if name == "dgrad" else "wgrad")
        three = forward.gemm.operands(forward.inputs) | {"gradient": tensors["gradient"]}
        operands = {operand: three[operand] for operand in derivative.sides}
        absent = dataclasses.replace(forward, gemm=derivative)
        return stages.run(self.absent, absent, operands).outputs[0], None


def _words(probe: Probe, call: GemmCall, seen: Callable[[], Seen], earlier: jax.Array) -> jax.Array:
    def measure() -> jax.Array:
        vector = jnp.zeros(0, jnp.int32)
        if not isinstance(probe, Unavailable):
            x, outcome = seen()
            vector = probe.measure(probe.geometry.completed(x), call, outcome)
        header = jnp.stack([1, _pick(call) if probe.tensor == "weight" else 0])
        words = jnp.concatenate(varying([header.astype(jnp.int32), vector]))
        return (
            _accumulated(probe, earlier, words) if _accumulates(call.gemm, probe.tensor) else words
        )

    gate = call.state.gates[probe.schedule] if probe.logs else True
    if isinstance(gate, bool):
        return measure() if gate else earlier
    return lax.cond(gate, measure, lambda: earlier)


def is_constant(gemm: Gemm, tensor: str) -> bool:
    """Whether a tensor has the same values each time that its layer runs in one step."""
    return tensor == "weight" and bool(gemm.site.weight and not gemm.site.weight.changes)


def _accumulates(gemm: Gemm, tensor: str) -> bool:
    is_picked = bool(gemm.site.weight and gemm.site.weight.picks)
    in_while = bool(gemm.matmul.scope.within(Control.WHILE))
    return in_while and (is_picked or not is_constant(gemm, tensor))


def _accumulated(probe: Probe, earlier: jax.Array, now: jax.Array) -> jax.Array:
    merged = probe.merge(earlier[HEADER:], now[HEADER:])
    both = jnp.concatenate(varying([earlier[:HEADER].at[RUNS].add(1), merged]))
    return jnp.where(earlier[RUNS] == 0, now, both)


def _pick(call: GemmCall) -> jax.Array | int:
    code, weight = 0, call.gemm.site.weight
    for index in weight.picks if weight else ():
        code = floats.mix(code + jnp.asarray(index.value(call.known), jnp.int32))
    return code


def _in_true_units(name: str, call: GemmCall, x: jax.Array) -> Seen:
    gemm, audit, outcome = call.gemm, call.gemm.audit, None
    if audit and name in audit.casts:
        x, outcome = lax.stop_gradient(audit.casts[name].seen(call.known))
    elif audit and audit.factors and name == gemm.result:
        factors = {operand: restore(call.known) for operand, restore in audit.factors.items()}
        x = gemm.multiply(lax.stop_gradient(factors), call.inputs)[0]
    order = gemm.as_forward(name)[1] if name == gemm.result else None
    return x if order is None else x.transpose(order), outcome
