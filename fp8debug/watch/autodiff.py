"""Runs a treated call so that it may be differentiated from outside.

The envelope is a `custom_vjp` around the whole function. Its rules trace the derivative first, and
then treat its GEMMs. Each rule sends the records of its own pass: the backward one may never run.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax.custom_derivatives import SymbolicZero

from fp8debug.compat import Jaxpr
from fp8debug.program import halves
from fp8debug.program.ir import walker
from fp8debug.program.ir.walker import BACKWARD_PASS, Path
from fp8debug.program.matmuls.inventory import BackwardPass
from fp8debug.watch import delivery, derivative
from fp8debug.watch.delivery import Outlet
from fp8debug.watch.derivative import Flat
from fp8debug.watch.policy import quantizes
from fp8debug.watch.snapshot import members
from fp8debug.watch.steps import Gates, When, any_open
from fp8debug.watch.watched import Watched

Watch = Callable[[Jaxpr, BackwardPass | None], Watched]
Result = tuple[list[Any], jax.Array | None]  # the outputs, and the words unless they were sent


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Linearized:
    """What the forward rule leaves to the backward one, besides arrays."""

    jaxpr: Jaxpr  # of the outputs, and then the residuals
    linear: Any  # the structure of the linear function, whose leaves are the residuals
    types: Any  # of its arguments


def run(
    watched: Watched,
    jaxpr: Jaxpr,
    inputs: Sequence[Any],
    when: When,
    outlet: Outlet | None,
    at: Path = (),
) -> Result:
    """One pass. A backward one holds no weight that is measured."""

    def head(start: Jaxpr, given: Sequence[Any], path: Path) -> Result:
        def under(gates: Gates) -> tuple[list[Any], jax.Array]:
            outputs, measured = watched.run(start, given, when.step, gates, at=path)
            weights = [None if at else inputs[i] for i in watched.weight_inputs]
            words = watched.pack(watched.completed(measured), members(weights))
            if outlet and measured and any_open(gates) is not False:
                outlet.send(watched.layout, when, words)
            return outputs, words

        outputs, words = when.branch(under)
        return outputs, delivery.hold(words) if outlet else words

    # What follows the last GEMM stays outside the branch, so an optimizer still updates in place.
    return halves.run(jaxpr, inputs, [each.gemm.path for each in watched.of_pass(at)], head, at)


def call(flat: Flat, watched: Watched, watch: Watch, when: When, outlet: Outlet | None) -> Result:
    """Without an outlet, the words are those of the undifferentiated call."""
    # JAX keeps the rules, so they must not hold the inputs, which are tracers.
    jaxpr, count, size = flat.jaxpr, len(flat.inputs), len(flat.jaxpr.out_avals)
    # A branch around a pass would cut the caller's program in two: XLA would store every residual,
    # and round otherwise, on every step. So where it can be, a logged step is run a second time.
    is_traced = not isinstance(any_open(when.gates), bool)
    is_apart = bool(outlet) and is_traced and not (quantizes(watched.config) or jaxpr.effects)

    def primal(inputs: list[Any], when: When) -> Result:
        return run(watched, jaxpr, inputs, when, outlet)

    def forward(primals: list[Any], when: When) -> tuple[Result, Any]:
        # Differentiate only what the caller does: the rest may pass through a while loop.
        perturbed = [i for i, given in enumerate(primals) if given.perturbed]
        inputs, when = jax.tree.map(lambda given: given.value, (primals, when))
        linearized = _linearized(jaxpr, watched, inputs, perturbed)
        ahead = watch(linearized.jaxpr, None)
        if not outlet and ahead.layout.entries != watched.layout.entries:
            raise ValueError(
                "Differentiation changes this function's forward matmuls, so fd.collect cannot "
                "return their records from under jax.grad. Use fd.value_and_grad or fd.instrument."
            )
        values, words = run(ahead, linearized.jaxpr, inputs, when, outlet)
        values = walker.evaluate(linearized.jaxpr, inputs) if is_apart else values
        return (values[:size], words), (linearized, values[size:], when, inputs * is_apart)

    def backward(saved: Any, cotangents: Any) -> tuple[Any, None]:
        linearized, residuals, when, inputs = saved
        # Leave out the outputs that nobody differentiates: their zeros could meet an Inf.
        live = {i: c for i, c in enumerate(cotangents[0]) if not isinstance(c, SymbolicZero)}
        transposed, wanted = _transposed(linearized, residuals, live)
        both = watch(linearized.jaxpr, BackwardPass(transposed, len(residuals)))
        if not outlet:
            when = dataclasses.replace(when, choice=(False,) * len(when.schedules))

        def treated(residuals: Sequence[Any], when: When) -> list[Any]:
            given = [*residuals, *live.values()]
            return run(both, transposed, given, when, outlet, (BACKWARD_PASS,))[0]

        def again(gates: Gates) -> None:
            if any_open(gates) is not False:
                chosen = dataclasses.replace(when, choice=tuple(gates.values()))
                treated(walker.evaluate(linearized.jaxpr, inputs)[size:], chosen)

        if is_apart:
            when.branch(again)
            found = walker.evaluate(transposed, [*residuals, *live.values()])
        else:
            found = treated(residuals, when)
        gradients = dict(zip(wanted, found, strict=True))
        return [gradients.get(i) for i in range(count)], None

    if not any(isinstance(x, jax.core.Tracer) for x in flat.inputs):
        return primal(flat.inputs, when)
    envelope = jax.custom_vjp(primal)
    envelope.defvjp(forward, backward, symbolic_zeros=True)
    return envelope(flat.inputs, when)


def _linearized(
    jaxpr: Jaxpr, watched: Watched, inputs: Sequence[Any], perturbed: Sequence[int]
) -> _Linearized:
    nudged = derivative.nudged(jaxpr, watched.inventory, watched.config)

    def linearize(*inputs: Any) -> tuple[list[Any], Any]:
        def of(varied: dict[int, Any], nudge: jax.Array) -> list[Any]:
            return nudged([varied.get(i, value) for i, value in enumerate(inputs)], nudge)

        arguments = {i: inputs[i] for i in perturbed}, derivative.no_nudge()
        types.append(jax.tree.map(jax.typeof, arguments))
        return jax.linearize(of, *arguments)

    types: list[Any] = []
    both, (_, linear) = jax.make_jaxpr(linearize, return_shape=True)(*inputs)
    return _Linearized(both, jax.tree.structure(linear), types[0])


def _transposed(
    linearized: _Linearized, residuals: Sequence[Any], live: dict[int, Any]
) -> tuple[Jaxpr, list[int]]:
    """The backward pass, and the inputs whose gradients it gives."""

    def transpose(residuals: Sequence[Any], cotangents: list[Any]) -> list[Any]:
        linear = linearized.linear.unflatten(residuals)
        pick = lambda *tangents: [out for i, out in enumerate(linear(*tangents)) if i in live]
        gradients, _ = jax.linear_transpose(pick, *linearized.types)(cotangents)
        return jax.tree.leaves(gradients)

    return jax.make_jaxpr(transpose)(list(residuals), list(live.values())), sorted(
        linearized.types[0]
    )
