"""A call's derivative, as another program. Differentiation comes before any other change.

So the backward GEMMs are equations like any other, whether we differentiate or the user's function
does, and whatever rules of its own the function has.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from fp8debug import compat
from fp8debug.compat import Arrays, Jaxpr
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import BACKWARD_PASS, Control, Path
from fp8debug.program.ir.dtypes import is_float, is_narrow, varying
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.rewrite import Replacing, Step, rewrite

C = TypeVar("C", bound=Call)
L = TypeVar("L")
T = TypeVar("T")
Varied = dict[int, jax.Array]  # the inputs to differentiate by


def with_gradients(call: C, inputs: Sequence[int], reached: Iterable[Gemm] = ()) -> C:
    """The call, with the gradient of its first output by each of `inputs` as further outputs.

    The sites in `reached` get a backward pass even if none of those gradients needs it.
    """

    def differentiate(call: Call) -> Arrays:
        run, point = _as_function(call, inputs, reached)
        loss = lambda *point: ((outputs := run(*point))[0], outputs)
        (gradients, _), outputs = jax.grad(loss, (0, 1), has_aux=True)(*point)
        return outputs + [gradients[i] for i in inputs]

    return dataclasses.replace(call.retraced(differentiate), gradients=tuple(inputs))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Linearization:
    """The same in two passes, for cotangents that are known only once the first has run."""

    forward: Jaxpr  # gives the call's outputs, and then the residuals
    linear: Callable[[Arrays], Callable[..., Arrays]]  # the linear function, from the residuals
    types: tuple[Mapping[int, ShapedArray], ShapedArray | None]  # of its arguments

    @classmethod
    def of(cls, call: Call, inputs: Sequence[int], reached: Iterable[Gemm] = ()) -> Self:
        types = []

        def linearize(*arrays: jax.Array) -> tuple[Arrays, Callable[..., Arrays]]:
            run, point = _as_function(call.with_values(arrays), inputs, reached)
            types.append(jax.tree.map(jax.typeof, point))
            return jax.linearize(run, *point)

        forward, (_, linear) = compat.traced(linearize, *call.inputs)
        return cls(forward, jax.tree.structure(linear).unflatten, types[0])

    @property
    def inputs(self) -> list[int]:
        """Those whose gradients the backward pass gives, in their order."""
        return sorted(self.types[0])

    def backward(self, residuals: Arrays, cotangents: Mapping[int, jax.Array]) -> Call:
        """The backward pass, from the cotangents of some of the outputs."""

        def transpose(residuals: Arrays, given: Arrays) -> Arrays:
            linear = self.linear(residuals)
            pick = lambda *tangents: [y for i, y in enumerate(linear(*tangents)) if i in cotangents]
            gradients, _ = jax.linear_transpose(pick, *self.types)(given)
            return jax.tree.leaves(gradients)

        jaxpr, _ = compat.traced(transpose, residuals, given := list(cotangents.values()))
        return Call(jaxpr, [*residuals, *given], at=(BACKWARD_PASS,))


class Passing(NamedTuple):
    """What the backward pass holds of one product, whose first two inputs are its operands."""

    inputs: Arrays
    output: jax.Array
    gradient: jax.Array  # of the output
    input_gradients: Arrays  # of the operands


def tapped(
    call: Call,
    look: Callable[[Path, Passing, L], T],
    lanes: Mapping[Path, L],
    blanks: Mapping[Path, T],
) -> tuple[jax.Array, Callable[[jax.Array], dict[Path, T]]]:
    """The first output, and a function from its cotangent to what `look` sees at some products.

    Unlike the GEMMs of `with_gradients`, `look` has all six tensors in one place, whatever lies
    around the product. What it sees leaves as the cotangent of `blanks`, which are zeros of its
    type, so JAX stacks it over the iterations of a scan. Where no gradient arrives, it stays zero.
    """

    def replace(step: Step[tuple[T, L]], inputs: Arrays) -> Arrays:
        def forward(_: T, lane: L, inputs: Arrays) -> tuple[jax.Array, tuple[L, Arrays, jax.Array]]:
            (y,) = step.run(inputs)
            return y, (lane, inputs, y)

        def backward(
            saved: tuple[L, Arrays, jax.Array], dy: jax.Array
        ) -> tuple[T, None, list[jax.Array | None]]:
            lane, inputs, y = saved
            gradients = _operand_gradients(step, inputs, dy)
            seen = look(step.path, Passing(inputs, y, dy, gradients), lane)
            return varying(seen), None, gradients + [None] * len(inputs[2:])

        product = jax.custom_vjp(lambda *args: forward(*args)[0])
        product.defvjp(forward, backward)
        return [product(*step.lane, inputs)]

    def run(blanks: Mapping[Path, T]) -> jax.Array:
        both = {path: (blanks[path], lane) for path, lane in lanes.items()}
        return rewrite(call, Replacing(replace, both), both)[0][0]

    result, pull = jax.vjp(run, blanks)
    return result, lambda cotangent: pull(cotangent)[0]


def _operand_gradients(step: Step[L], inputs: Arrays, dy: jax.Array) -> Arrays:
    """JAX has none for a grouped wgrad, whose two operands' rows are the ragged axis."""
    ragged = step.eqn.params.get("ragged_dot_dimension_numbers")
    if not ragged or ragged.dot_dimension_numbers != (((0,), (0,)), ((), ())) or dy.ndim != 3:
        return jax.vjp(lambda operands: step.run(operands + inputs[2:])[0], inputs[:2])[1](dy)[0]
    left, right, sizes = inputs
    product = lambda x, w: lax.ragged_dot(x.astype(w.dtype), w, sizes)
    return [product(right, dy.mT).astype(left.dtype), product(left, dy).astype(right.dtype)]


def _as_function(
    call: Call, inputs: Sequence[int], reached: Iterable[Gemm]
) -> tuple[Callable[[Varied, jax.Array | None], Arrays], tuple[Varied, jax.Array | None]]:
    """The call as a function of these inputs and of a *nudge*; and where to differentiate that.

    The operands of the `reached` sites depend on the nudge, though their values do not.
    """
    nudged = dict(filter(None, map(_entrance, reached)))

    def run(varied: Varied, nudge: jax.Array | None) -> Arrays:
        def replace(step: Step[None], operands: Arrays) -> Arrays:
            places = nudged[step.path]
            return step.run(
                [_nudge(x, nudge) if i in places else x for i, x in enumerate(operands)]
            )

        values = [varied.get(i, value) for i, value in enumerate(call.inputs)]
        return rewrite(call.with_values(values), Replacing(replace, nudged))[0]

    nudge = jnp.zeros((), jnp.float32) if nudged else None
    return run, ({i: call.inputs[i] for i in inputs}, nudge)


def _entrance(gemm: Gemm) -> tuple[Path, list[int]] | None:
    """The equation that differentiation meets for a site, and which of its inputs to nudge."""
    scope, form = gemm.matmul.scope, gemm.matmul.form
    assert form
    for frame in scope.within(Control.CUSTOM, Control.WHILE)[:1]:
        if frame.control is Control.WHILE:
            return None
        inputs = list(enumerate(frame.eqn.invars))[frame.eqn.params["num_consts"] :]
        return frame.path, [i for i, atom in inputs if _is_matrix(atom.aval)]
    if gemm.is_kernel:
        return None
    return scope.path, [i for i in form.operands if _is_matrix(scope.eqn.invars[i].aval)]


def _is_matrix(aval: ShapedArray) -> bool:
    return is_float(aval) and not is_narrow(aval) and aval.ndim > 0


@jax.custom_jvp
def _nudge(x: jax.Array, nudge: jax.Array) -> jax.Array:
    return x


@_nudge.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return primals[0], tangents[0] + tangents[1].astype(primals[0].dtype)
