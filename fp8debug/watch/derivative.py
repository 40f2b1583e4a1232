"""A call as a jaxpr, and its derivative as another. Differentiation comes before any treatment.

So the backward GEMMs are equations like any other, whether we differentiate or the user's function
does, and whatever rules of its own the function has.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from fp8debug import compat
from fp8debug.compat import Jaxpr
from fp8debug.config.rules import Config, Quantize
from fp8debug.numerics import recipes
from fp8debug.program.ir import walker
from fp8debug.program.ir.expressions import Known
from fp8debug.program.ir.tracing import Program
from fp8debug.program.ir.values import is_float
from fp8debug.program.ir.walker import Control, Path
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.geometry import BACKWARD
from fp8debug.program.matmuls.inventory import Inventory
from fp8debug.program.matmuls.leaves import Parameters
from fp8debug.program.rewrite import Rewrite

# (all inputs, the nudge) -> the outputs
Nudged = Callable[[Sequence[Any], jax.Array], list[Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Flat:
    """A traced call whose closed-over weights and tracers are inputs too, after its own."""

    jaxpr: Jaxpr
    inputs: list[Any]
    parameters: Parameters

    @classmethod
    def of(cls, program: Program, parameters: Parameters) -> "Flat":
        consts, count = program.jaxpr.consts, len(program.inputs)
        leaves = [parameters.by_identity.get(id(const)) for const in consts]
        lifted = [i for i, c in enumerate(consts) if leaves[i] or isinstance(c, jax.core.Tracer)]
        if not lifted:
            return cls(program.jaxpr, program.inputs, parameters)

        def run(*inputs: Any) -> list[Any]:
            given = dict(zip(lifted, inputs[count:], strict=True))
            closed = compat.closed(program.jaxpr, [given.get(i, c) for i, c in enumerate(consts)])
            return walker.evaluate(closed, inputs[:count])

        inputs = [*program.inputs, *(consts[i] for i in lifted)]
        places = {count + n: leaves[i] for n, i in enumerate(lifted)}
        by_input = parameters.by_input | {i: leaf for i, leaf in places.items() if leaf}
        others = frozenset(i for i, leaf in places.items() if not leaf)
        return cls(
            jax.make_jaxpr(run)(*inputs),
            inputs,
            Parameters(by_input, parameters.by_identity, others),
        )

    @property
    def is_one_jit(self) -> bool:
        return [eqn.primitive.name for eqn in self.jaxpr.jaxpr.eqns] == ["jit"]

    def operands_as_parameters(self) -> Parameters:
        """Which operands of its one equation are weights, and which are closed over."""
        body, given = self.jaxpr.jaxpr, self.parameters
        places = {id(var): place for place, var in enumerate(body.invars)}
        operands = dict(enumerate(map(id, body.eqns[0].invars)))
        weights = {i: given.by_input.get(places.get(var, -1)) for i, var in operands.items()}
        held = {*map(id, body.constvars), *(id(body.invars[i]) for i in given.closed_over)}
        return dataclasses.replace(
            given,
            by_input={i: leaf for i, leaf in weights.items() if leaf},
            closed_over=frozenset(i for i, var in operands.items() if var in held),
        )


def nudged(jaxpr: Jaxpr, inventory: Inventory, config: Config) -> Nudged:
    """The jaxpr as a function of one more number, on which each watched site's operands depend.

    Differentiating by it too gives a backward pass even to sites that training leaves alone.
    """
    wanted = dict(_entrance(gemm) for gemm in inventory.sites if _needs_gradient(gemm, config))
    wanted.pop((), None)

    def run(inputs: Sequence[Any], nudge: jax.Array) -> list[Any]:
        def replace(path: Path, inputs: list[Any], lane: tuple[()], known: Known) -> Any:
            eqn, positions = wanted[path]
            inputs = [_nudge(x, nudge) if i in positions else x for i, x in enumerate(inputs)]
            return compat.bind(eqn, inputs), lane

        return Rewrite(replace).run(jaxpr, inputs, dict.fromkeys(wanted, ()))[0]

    return run


def _needs_gradient(gemm: Gemm, config: Config) -> bool:
    if any(frame.eqn.primitive.name == "custom_jvp_call" for frame in gemm.matmul.scope.frames):
        return True  # Or its rule would multiply zero tangents in the forward pass.
    for rule in config.rules:
        if isinstance(rule, Quantize):
            is_backward = isinstance(rule.recipe, recipes.Recipe) and rule.recipe.is_delayed
        else:
            is_backward = bool({*getattr(rule, "tensors", ())} & {*BACKWARD})
        if is_backward and any(rule.selects(gemm.names(i)) for i in gemm.iterations()):
            return True
    return False


def _entrance(gemm: Gemm) -> tuple[Path, Any]:
    """The equation that differentiation meets for a site, and which of its inputs to nudge."""
    scope, form = gemm.matmul.scope, gemm.matmul.form
    assert form
    for frame in scope.within(Control.CUSTOM, Control.WHILE)[:1]:
        if frame.control is Control.WHILE:
            return (), None
        inputs = list(enumerate(frame.eqn.invars))[frame.eqn.params["num_consts"] :]
        return frame.path, (frame.eqn, [i for i, atom in inputs if _is_matrix(atom.aval)])
    if gemm.is_kernel:
        return (), None
    return scope.path, (
        scope.eqn,
        [i for i in form.operands if _is_matrix(scope.eqn.invars[i].aval)],
    )


def _is_matrix(aval: Any) -> bool:
    return is_float(aval) and aval.dtype.itemsize > 1 and aval.ndim > 0


@jax.custom_jvp
def _nudge(x: jax.Array, nudge: jax.Array) -> jax.Array:
    return x


@_nudge.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return primals[0], tangents[0] + tangents[1].astype(primals[0].dtype)


def no_nudge() -> jax.Array:
    return jnp.zeros((), jnp.float32)
