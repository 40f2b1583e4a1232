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
from fp8debug.compat import Arrays, Eqn, Jaxpr
from fp8debug.program.call import Call
from fp8debug.program.ir import containers, te_casts
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.dtypes import is_narrow
from fp8debug.program.ir.walker import walk
from fp8debug.program.matmuls import kernels
from fp8debug.program.matmuls.forms import EXPERT, Form
from fp8debug.program.rewrite import Replacing, rewrite

_LAYERS = re.compile(r"transformer_engine.jax.(dense|layernorm_dense|layernorm_mlp)\.py$")


def opened(call: Call) -> Call:
    """The same call, with `dot_general` or `ragged_dot` in place of those layers' kernels."""
    if not (layers := dict(_layers(call.jaxpr))):
        return call
    rule = Replacing(lambda step, inputs: walk(layers[step.path], inputs, _differentiable), layers)
    return call.retraced(lambda call: rewrite(call, rule)[0])


def _layers(jaxpr: Jaxpr, at: Path = ()) -> Iterator[tuple[Path, Jaxpr]]:
    for i, eqn in enumerate(jaxpr.jaxpr.eqns):
        for n, body in enumerate(containers.bodies(eqn) if containers.control_of(eqn) else ()):
            if eqn.primitive.name != "custom_vjp_call":
                yield from _layers(body, (*at, i, n))
            elif _LAYERS.search(compat.file_of(body)):
                values = (var.aval for e in containers.equations(body) for var in e.outvars)
                if not any(map(is_narrow, values)):
                    yield (*at, i), body


def _differentiable(_: int, eqn: Eqn, inputs: Arrays) -> Arrays:
    name, params = eqn.primitive.name, eqn.params
    if name.startswith("te_") and (form := kernels.form_of(eqn, ())):
        return [_product(form, inputs).astype(params["out_dtype"])]
    if name not in (te_casts.NORM, te_casts.ACTIVATION):
        return compat.bind(eqn, inputs)
    te = sys.modules["transformer_engine.jax"]  # It made this program.
    if name == te_casts.NORM:
        x, gamma, beta = inputs[0], *inputs[3:]
        kind = params["norm_type"].name.lower()
        options = params["zero_centered_gamma"], params["epsilon"]
        y = te.layernorm.layernorm(x, gamma, beta if kind == "layernorm" else None, kind, *options)
    else:
        members = te.cpp_extensions.activation.ActivationEnum.items()
        names = next(names for names, member in members if member.value == params["act_enum"])
        y = te.activation.activation(inputs[0], names, act_params=params["act_params"])
    # The other results serve only the layer's own derivative.
    return [y, *(jnp.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars[1:])]


def _product(form: Form, inputs: Sequence[jax.Array]) -> jax.Array:
    (x, w), bias, (left, right, _) = (inputs[i] for i in form.operands), inputs[4], form.labels
    if form.offsets:
        sizes = jnp.diff(form.offsets(inputs))
        y = lax.ragged_dot(x, w if right == (EXPERT, "k", "n") else w.swapaxes(1, 2), sizes)
        return y + jnp.repeat(bias, sizes, 0, total_repeat_length=len(y)) if bias.ndim else y
    shared = [label for label in left if label in right]
    axes = [left.index(label) for label in shared], [right.index(label) for label in shared]
    y = lax.dot_general(x, w, (axes, ((), ())), preferred_element_type=jnp.float32)
    return y + jnp.broadcast_to(bias, y.shape) if bias.size else y
