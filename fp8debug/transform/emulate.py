"""A matmul whose three GEMMs each see their operands quantized, and multiplied as they are."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fp8debug.matmuls.geometry import Tensor
from fp8debug.numerics import hadamard, rounding
from fp8debug.numerics.recipes import Method
from fp8debug.numerics.view import View

# For each (GEMM, operand) that is quantized.
Methods = Mapping[tuple[str, str], Method]


@dataclasses.dataclass(frozen=True, eq=False)
class Emulation:
    multiply: Callable[..., jax.Array]  # (activation, weight, *the primitive's other inputs)
    methods: Methods
    tensors: Mapping[str, Tensor]
    is_plain_dot: bool

    def operand(self, gemm: str, name: str, x: jax.Array, settings: Any, view: Any = None) -> Any:
        if (method := self.methods.get((gemm, name))) is None:
            return x
        rounded = rounding.round_trip(x, settings[name], method, view or self.tensors[name].view)
        return rounding.straight_through(x, rounded)  # for second derivatives


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def product(site: Emulation, x: jax.Array, w: jax.Array, others: Any, settings: Any) -> jax.Array:
    x, w = (
        site.operand("fprop", "activation", x, settings),
        site.operand("fprop", "weight", w, settings),
    )
    return site.multiply(x, w, *others)


def _forward(site: Emulation, *inputs: Any) -> tuple[jax.Array, Any]:
    return product(site, *inputs), inputs


def _backward(site: Emulation, inputs: Any, dy: jax.Array) -> tuple[Any, ...]:
    x, w, others, settings = inputs
    w_q = site.operand("dgrad", "weight", w, settings)
    _, pull = jax.vjp(lambda x: site.multiply(x, w_q, *others), x)
    (dx,) = pull(site.operand("dgrad", "gradient", dy, settings))
    return dx, _wgrad(site, x, w, dy, others, settings), None, None


def _wgrad(site: Emulation, x: Any, w: Any, dy: Any, others: Any, settings: Any) -> jax.Array:
    views = {name: tensor.view for name, tensor in site.tensors.items()}
    missing = -views["activation"].shape(x.shape)[1] % hadamard.GROUP
    rotated = any(m.rotated for (gemm, _), m in site.methods.items() if gemm == "wgrad")
    if not (rotated and missing and site.is_plain_dot and not any(views["activation"].meshes)):
        x_q = site.operand("wgrad", "activation", x, settings)
        _, pull = jax.vjp(lambda w: site.multiply(x_q, w, *others), w)
        return pull(site.operand("wgrad", "gradient", dy, settings))[0]

    # The rows that pad the rotation hold values once it is done, so they join the product too.
    def padded(name: str, tensor: jax.Array) -> jax.Array:
        matrices = jnp.pad(views[name].matrices(tensor), ((0, 0), (0, missing), (0, 0)))
        return site.operand("wgrad", name, matrices, settings, View.of(3, batch=[0]))

    dw = jnp.einsum("bmn,bmk->bnk", padded("gradient", dy), padded("activation", x))
    return views["weight"].restore(dw, w.shape).astype(w.dtype)


product.defvjp(_forward, _backward)
