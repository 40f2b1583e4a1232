"""A training step on each of some batches: its GEMMs, and what rounding them does to its gradient.

Here a `Numbering` counts *units* in place of layers: each is one of a layer's three GEMMs.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.compat import Arrays
from fp8debug.config.rules import GEMMS, Config
from fp8debug.numerics.recipes import OPERANDS, AnyRecipe
from fp8debug.planning import limits, passes
from fp8debug.planning.arguments import Batch
from fp8debug.planning.calls import Calls, Numbering
from fp8debug.program import te_layers
from fp8debug.program.call import Call, Function
from fp8debug.program.derivative import Passing, with_gradients
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.matmuls import sites
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.processes import on_host
from fp8debug.watch import gradient_error
from fp8debug.watch.argnums import differentiated_inputs
from fp8debug.watch.instrumentation import Instrumentation
from fp8debug.watch.quantizing import Quantizing, rounded
from fp8debug.watch.stages import GemmCall

Operand = tuple[str, str]  # a GEMM's role, and one of its two tensors


class GradientError(NamedTuple):
    """Over the norm of one batch's gradient."""

    error: float
    bias: float | None  # the part that all batches share. One batch cannot tell.


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSteps:
    calls: Calls  # each gives what `gradient_error.projected` says
    units: list[tuple[str, str]]  # (layer, role)

    @classmethod
    def of(
        cls, fn: Function, params: object, batches: Mapping[str, Batch], argnum: Argnums
    ) -> Self:
        """`fn` is a loss, or a train step."""
        if not callable(fn):
            raise TypeError(f"Expected a loss or a train step, not {type(fn).__name__}.")
        traced = {name: Call.of(fn, (params, *batch)) for name, batch in batches.items()}
        first = next(iter(traced.values()))
        form = lambda call: (call.jaxpr.in_avals, jax.tree.flatten(call.signature.args[1:]))
        if odd := [name for name, call in traced.items() if form(call) != form(first)]:
            raise ValueError(
                f"The batches of a training plan must be alike, and {odd[0]} differs from the "
                "first in a shape, a dtype or a Python value. Pad it, or pass numbers as arrays."
            )
        call = _with_backward_pass(first.with_weights(argnum))
        sites.check(call.matmuls, lambda message: warnings.warn(message, stacklevel=2))
        for gemm in filter(gradient_error.is_opaque, call.matmuls.watchable):
            raise ValueError(
                f"No error can be followed through {gemm.layer()!r}: it is a kernel, lies in a "
                "while loop or quantizes itself. Plan with the model's plain matmuls."
            )
        call = gradient_error.projected(call, call.matmuls, np.int32(0), limits.LEAST_RMS)
        flops = {k: site.flops for site in sites.describe(call.matmuls) for k in site.layers}
        gemms = {gemm.path: gemm for gemm in call.matmuls.watchable}
        has = {(g.layer(i), g.role) for g in gemms.values() for i in g.iterations()}
        units = [(layer, role) for layer in flops for role in GEMMS if (layer, role) in has]
        places = {unit: number for number, unit in enumerate(units)}

        def numbered(gemm: Gemm) -> np.ndarray:
            found = [places[gemm.layer(i), gemm.role] for i in gemm.iterations()]
            return np.array(found, np.int32).reshape([loop.length for loop in gemm.loops])

        numbering = Numbering(
            names=tuple(map(" ".join, units)),
            flops=np.array([flops[layer] for layer, _ in units], float),
            gemms=gemms,
            numbers={path: numbered(gemm) for path, gemm in gemms.items()},
        )
        seeded = enumerate(traced.items())
        each = {name: call.with_values([*c.inputs, jnp.int32(i)]) for i, (name, c) in seeded}
        return cls(Calls(fn, argnum, batches, each, {call.jaxpr: numbering}), units)

    def harms(self, offered: Mapping[Operand, Sequence[AnyRecipe]]) -> np.ndarray:
        """`[unit, side, recipe, 2]`: what each rounding adds to the squared error, and to the bias.

        The sides are in the order of `GEMMS`. It costs three steps for each batch.
        """
        most, folded = max(map(len, offered.values())), {t: _folded(t) for t in OPERANDS}

        def look(call: GemmCall, has: Passing) -> list[list[jax.Array]]:
            role, operands = call.gemm.role, call.gemm.operands(has.inputs)
            weights = call.gemm.operands(has.input_gradients)

            def sums(name: str, recipe: AnyRecipe) -> jax.Array:
                x, methods = operands[name], dict(Quantizing.of(role, {name: recipe}).methods)
                changed = rounded(call, name, x, methods[name]) if methods else x
                return folded[name](call, x, changed, weights[name])

            return [[sums(name, recipe) for recipe in offered[role, name]] for name in GEMMS[role]]

        measured, count = passes.backward(lambda _: look), len(self.calls.batches)
        total = np.zeros((3, len(self.units), 2, most))
        for number, (batch, (norm, _)) in enumerate(self.exact.items()):
            found = np.zeros((*total.shape[1:], gradient_error.FOLDS + 1))
            with gradient_error.differentiating_twice(), np.errstate(all="ignore"):
                for unit, sides in measured(self.calls.only([batch]), number):
                    for side, own in enumerate(sides):
                        found[unit, side, : len(own)] += np.reshape(own, (-1, found.shape[-1]))
                squares = np.square(found[..., :-1] / norm)
                total += [squares.sum(-1), found[..., -1] / norm**2, np.square(squares).sum(-1)]
        with np.errstate(all="ignore"):  # An overflow shows in the figures.
            error, if_independent, noise = *total[:2] / count, np.sqrt(total[2] * 2 / 3) / count
            bias = np.maximum(error - if_independent - limits.CLEAR_BIAS * noise, 0)
        return np.nan_to_num(np.stack([error, bias], -1), nan=np.inf, posinf=np.inf)

    @functools.cached_property
    def exact(self) -> dict[str, tuple[float, Arrays]]:
        """Each batch's gradient with nothing quantized, after its norm."""
        run, found = self._runner(Config()), {}
        for batch in self.calls.batches:
            gradient = run(batch)
            found[batch] = (norm := math.sqrt(_squares(gradient))), gradient
            if not 0 < norm < math.inf:
                raise ValueError(
                    f"The gradient's norm is {norm} on {batch}, with nothing quantized, so no "
                    "error can be measured against it. fd.diagnose tells why."
                )
        return found

    def measure(self, config: Config) -> GradientError:
        """It costs one step for each batch."""
        run, squares, total = self._runner(config), 0.0, None
        for batch, (_, exact) in self.exact.items():
            errors = jax.tree.map(_difference, run(batch), exact)
            squares += _squares(errors)
            total = errors if total is None else jax.tree.map(jnp.add, total, errors)
        count, whole = len(self.exact), sum(norm**2 for norm, _ in self.exact.values())
        if not math.isfinite(squares):
            return GradientError(math.inf, None)
        # Noise would shrink only with the root of the count, so only pairs of batches are taken.
        pairs = max(_squares(total or []) - squares, 0)
        bias = math.sqrt(pairs / (count - 1) / whole) if count > 1 else None
        return GradientError(math.sqrt(squares / whole), bias)

    def _runner(self, config: Config) -> Callable[[str], Arrays]:
        """The gradient on a batch, whose number serves as the step."""

        @passes.by_model
        def gradient(call: Call, _: Numbering, __: None) -> Arrays:
            treated = Instrumentation.of(call.matmuls, config, lambda _: None)
            return treated.run(call, call.inputs[-1], {})[0][1:]

        return lambda batch: gradient(self.calls, batch, None)


def _with_backward_pass(call: Call) -> Call:
    result = call.signature.result
    if isinstance(result, jax.ShapeDtypeStruct) and is_float(result) and not result.shape:
        inputs = {leaf.index for leaf in jax.tree.leaves(differentiated_inputs(call, 0))}
        floats = sorted(i for i in inputs if is_float(call.inputs[i]))
        return with_gradients(te_layers.opened(call), floats)
    if not call.graph.transposed:
        raise TypeError(
            "With training=True the function is a loss, which returns one floating-point scalar, "
            "or a train step, which takes a gradient. Take the mean, and drop auxiliary outputs."
        )
    return call


def _folded(name: str) -> Callable[[GemmCall, jax.Array, jax.Array, jax.Array], jax.Array]:
    def sums(call: GemmCall, x: jax.Array, changed: jax.Array, weight: jax.Array) -> jax.Array:
        return gradient_error.folded(call, name, _difference(changed, x), weight)

    return passes.by_site(sums)


@jax.jit
def _difference(a: jax.Array, b: jax.Array) -> jax.Array:
    return a.astype(jnp.float32) - b.astype(jnp.float32)


@jax.jit
def _square(x: jax.Array) -> jax.Array:
    return jnp.square(x.astype(jnp.float32)).sum()


def _squares(arrays: Arrays) -> float:
    return math.fsum(on_host([_square(x) for x in arrays]))
