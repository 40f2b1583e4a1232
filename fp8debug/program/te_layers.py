"""Opens Transformer Engine's unquantized layers, so that JAX differentiates each GEMM by itself.

A layer's own derivative is the true one, so nothing is lost with it.
"""

import re
import sys
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.program.casts import te_casts
from fp8debug.program.ir import walker
from fp8debug.program.ir.expressions import Known
from fp8debug.program.ir.walker import Path
from fp8debug.program.matmuls import kernels
from fp8debug.program.matmuls.forms import EXPERT, Form
from fp8debug.program.matmuls.origins import is_narrow
from fp8debug.program.rewrite import Rewrite

_LAYERS = re.compile(r"transformer_engine.jax.(dense|layernorm_dense|layernorm_mlp)\.py$")
Arrays = list[jax.Array]


def opened(jaxpr: Jaxpr) -> Jaxpr:
    """The same function, with `dot_general` or `ragged_dot` in place of those layers' kernels."""
    if not (layers := dict(_layers(jaxpr))):
        return jaxpr

    def replace(path: Path, inputs: Arrays, lane: tuple[()], _: Known) -> tuple[Arrays, tuple[()]]:
        return walker.walk(layers[path], inputs, _differentiable), lane

    run = lambda *inputs: Rewrite(replace).run(jaxpr, inputs, dict.fromkeys(layers, ()))[0]
    return jax.make_jaxpr(run)(*jaxpr.in_avals)


def _layers(jaxpr: Jaxpr, at: Path = ()) -> Iterator[tuple[Path, Jaxpr]]:
    for i, eqn in enumerate(jaxpr.jaxpr.eqns):
        for n, body in enumerate(
            walker.bodies(eqn) if eqn.primitive.name in walker.CONTAINERS else ()
        ):
            if eqn.primitive.name != "custom_vjp_call":
                yield from _layers(body, (*at, i, n))
            elif _LAYERS.search(compat.file_of(body)):
                values = (var.aval for e in kernels.equations(body) for var in e.outvars)
                if not any(is_narrow(getattr(aval, "dtype", bool)) for aval in values):
                    yield (*at, i), body


def _differentiable(_: int, eqn: Eqn, inputs: Arrays) -> Arrays:
    name, params = eqn.primitive.name, eqn.params
    if name.startswith("te_") and (form := kernels.form_of(eqn, ())):
        return [_product(form, inputs).astype(params["out_dtype"])]
    if name not in (te_casts.NORM, te_casts.ACTIVATION):
        return compat.bind(eqn, inputs)
    te = sys.modules["transformer_engine.jax"]  # It made this program.
    if name == te_casts.NORM:
        x, _, _, gamma, beta = inputs  # pyright: ignore
        kind = params["norm_type"].name.lower()
        options = params["zero_centered_gamma"], params["epsilon"]
        y = te.layernorm.layernorm(x, gamma, beta if kind == "layernorm" else None, kind, *options)
    else:
        members = te.cpp_extensions.activation.ActivationEnum.items()
        names = next(names for names, member in members if member.value == params["act_enum"])
        y = te.activation.activation(inputs[0], names, act_params=params["act_params"])
    # The other results serve only the layer's own derivative.
    return [y, *(jnp.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars[1:])]  # pyright: ignore


def _product(form: Form, inputs: Sequence[jax.Array]) -> jax.Array:
    (x, w), bias, (left, right, _) = (inputs[i] for i in form.operands), inputs[4], form.labels
    if form.offsets:
        sizes = jnp.diff(form.offsets(inputs))
        y = lax.ragged_dot(x, w if right == (EXPERT, "k", "n") else w.swapaxes(1, 2), sizes)
        return y + jnp.repeat(bias, sizes, 0, total_repeat_length=len(y)) if bias.ndim else y
    shared = [label for label in left if label in right]
    axes = [[own.index(label) for label in shared] for own in (left, right)]
    y = lax.dot_general(x, w, (axes, ((), ())), preferred_element_type=jnp.float32)  # pyright: ignore
    return y + jnp.broadcast_to(bias, y.shape) if bias.size else y
