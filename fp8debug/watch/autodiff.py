"""Runs an instrumented call so that it may be differentiated from outside.

A `custom_vjp` goes around the whole function. Its rules trace the derivative first, and then treat
its GEMMs. Each rule sends the records of its own pass: the backward one may never run.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax.core import Tracer
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from fp8debug import compat
from fp8debug.compat import Arrays, Jaxpr
from fp8debug.program.call import Call
from fp8debug.program.derivative import Linearization
from fp8debug.program.matmuls.inventory import BackwardPass
from fp8debug.program.rewrite import rewrite_start
from fp8debug.watch import delivery, ordering, shadows
from fp8debug.watch.delivery import Outlet
from fp8debug.watch.instrumentation import Instrumentation
from fp8debug.watch.policy import needing_gradients, quantizes
from fp8debug.watch.snapshot import members
from fp8debug.watch.steps import Gates, When, any_open

Instrument = Callable[[Jaxpr, BackwardPass | None], Instrumentation]
Result = tuple[Arrays, jax.Array | None]  # the outputs, and the words unless they were sent
# For the backward rule: the residuals, the step, and the inputs if it must start again from those.
_Saved = tuple[Linearization, Arrays, When, Arrays]


def run(call: Call, instrumentation: Instrumentation, when: When, outlet: Outlet | None) -> Result:
    """One pass. A backward one holds no weight that is measured."""
    weights = [None if call.at else call.inputs[i] for i in instrumentation.weight_inputs]
    found: list[jax.Array | None] = []
    of_weights: list[jax.Array] = []  # their words. A branch puts the measuring first by itself.

    def treat(start: Call) -> Arrays:
        def under(gates: Gates) -> tuple[Arrays, jax.Array]:
            figures = shadows.figures(instrumentation, call, when.step, gates)
            outputs, measured = instrumentation.run(start, when.step, gates, figures=figures)
            if when.choice is not None:
                of_weights.extend(own["weight"] for own in measured.values() if "weight" in own)
            words = instrumentation.pack(instrumentation.completed(measured), members(weights))
            if outlet and measured and any_open(gates) is not False:
                outlet.send(instrumentation.layout, when, words)
            return outputs, words

        outputs, words = when.branch(under)
        found.append(delivery.hold(words) if outlet else words)
        return outputs

    # What follows the last GEMM stays outside the branch, so an optimizer still updates in place.
    paths = [each.gemm.path for each in instrumentation.of_pass(call.at)]
    outputs = rewrite_start(call, paths, treat, functools.partial(ordering.after, of_weights))
    return outputs, found[0]


def differentiable(
    call: Call, plain: Instrumentation, instrument: Instrument, when: When, outlet: Outlet | None
) -> Result:
    """Without an outlet, the words are those of the undifferentiated call, which `plain` treats."""
    # JAX keeps the rules, so they must not hold the call, whose inputs are tracers.
    jaxpr, count, size = call.jaxpr, len(call.inputs), len(call.jaxpr.out_avals)
    # A branch around a pass would cut the caller's program in two: XLA would store every residual,
    # and round otherwise, on every step. So where it can be, a logged step is run a second time.
    is_traced = not isinstance(any_open(when.gates), bool)
    is_apart = bool(outlet) and is_traced and not (quantizes(plain.config) or jaxpr.effects)

    def primal(inputs: Arrays, when: When) -> Result:
        return run(Call(jaxpr, inputs), plain, when, outlet)

    def forward(primals: list[CustomVJPPrimal], when: When) -> tuple[Result, _Saved]:
        # Differentiate only what the caller does: the rest may pass through a while loop.
        perturbed = [i for i, given in enumerate(primals) if given.perturbed]
        inputs, when = jax.tree.map(lambda given: given.value, (primals, when))
        reached = needing_gradients(plain.matmuls, plain.config)
        linearization = Linearization.of(Call(jaxpr, inputs), perturbed, reached)
        first_pass = Call(linearization.forward, inputs)
        ahead = instrument(first_pass.jaxpr, None)
        if not outlet and ahead.layout.entries != plain.layout.entries:
            raise ValueError(
                "Differentiation changes this function's forward matmuls, so fd.collect cannot "
                "return their records from under jax.grad. Use fd.value_and_grad or fd.instrument."
            )
        values, words = run(first_pass, ahead, when, outlet)
        values = first_pass.run() if is_apart else values
        return (values[:size], words), (linearization, values[size:], when, inputs * is_apart)

    def backward(saved: _Saved, cotangents: Result) -> tuple[list[jax.Array | None], None]:
        linearization, residuals, when, inputs = saved
        # Leave out the outputs that nobody differentiates: their zeros could meet an Inf.
        live = {i: c for i, c in enumerate(cotangents[0]) if not isinstance(c, SymbolicZero)}
        second_pass = linearization.backward(residuals, live)
        both = instrument(linearization.forward, BackwardPass(second_pass.jaxpr, len(residuals)))
        if not outlet:
            when = dataclasses.replace(when, choice=(False,) * len(when.schedules))

        def again(gates: Gates) -> None:
            if any_open(gates) is not False:
                residuals = compat.evaluate(linearization.forward, inputs)[size:]
                chosen = dataclasses.replace(when, choice=tuple(gates.values()))
                run(second_pass.with_values([*residuals, *live.values()]), both, chosen, outlet)

        if is_apart:
            when.branch(again)
        found = second_pass.run() if is_apart else run(second_pass, both, when, outlet)[0]
        gradients = dict(zip(linearization.inputs, found, strict=True))
        return [gradients.get(i) for i in range(count)], None

    if not any(isinstance(x, Tracer) for x in call.inputs):
        return primal(call.inputs, when)
    custom = jax.custom_vjp(primal)
    custom.defvjp(forward, backward, symbolic_zeros=True)
    return custom(call.inputs, when)
