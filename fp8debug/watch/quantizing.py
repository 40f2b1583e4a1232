"""The stage that emulates a recipe: each operand is quantized along the GEMM's contraction."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from fp8debug.config.rules import GEMMS
from fp8debug.numerics import hadamard, recipes, rounding
from fp8debug.numerics.recipes import AnyRecipe, Method, Recipe
from fp8debug.numerics.view import View
from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch import experts
from fp8debug.watch.stages import GemmCall, Proceed, Product
from pallas_kernels.scaling import SharedExponent


@dataclasses.dataclass(frozen=True)
class Quantizing:
    methods: tuple[tuple[str, Method], ...]  # by operand

    @classmethod
    def of(cls, role: str, chosen: Mapping[str, AnyRecipe | None]) -> "Quantizing":
        """From a recipe, or None, for each operand of the GEMM."""
        return cls(
            tuple(
                (name, recipes.method(recipe, name, columnwise, is_stochastic(recipe, name)))
                for name, columnwise in GEMMS[role].items()
                if (recipe := chosen.get(name)) and recipes.quantizes(recipe, name)
            )
        )

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        if self._pads_rows(call):
            return Product([self._padded_wgrad(call, operands)], {})
        methods = dict(self.methods)
        return proceed(
            {k: rounded(call, k, x, methods[k]) if k in methods else x for k, x in operands.items()}
        )

    def _pads_rows(self, call: GemmCall) -> bool:
        tensor = call.gemm.tensors["activation"]
        is_plain = call.gemm.site.eqn.primitive.name == "dot_general" and not any(
            tensor.view.meshes
        )
        is_rotated = call.gemm.role == "wgrad" and any(m.rotated for _, m in self.methods)
        return is_rotated and is_plain and bool(tensor.shape[1] % hadamard.GROUP)

    def _padded_wgrad(self, call: GemmCall, operands: Operands) -> jax.Array:
        """The rows that pad the rotation hold values once it is done, so they join the product."""
        tensors, methods = call.gemm.tensors, dict(self.methods)

        def padded(name: str) -> jax.Array:
            x = tensors[name].view.matrices(operands[name])
            x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % hadamard.GROUP), (0, 0)))
            if name not in methods:
                return x.astype(jnp.float32)
            settings, view = call.state.settings(name), View.of(3, batch=[0])
            values = rounding.round_trip(x, settings, methods[name], view, dtype=jnp.float32)
            return rounding.straight_through(x.astype(jnp.float32), values)

        matrices = padded("gradient"), padded("activation")
        result = jnp.einsum("bmn,bmk->bnk", *matrices, precision=lax.Precision.HIGHEST)
        wgrad = tensors["wgrad"]
        return wgrad.view.restore(result, wgrad.type.shape).astype(wgrad.type.dtype)


def is_stochastic(recipe: AnyRecipe, tensor: str) -> bool:
    return isinstance(recipe, Recipe) and recipe.stochastic_rounding and tensor == "gradient"


def rounded(call: GemmCall, name: str, x: jax.Array, method: Method) -> jax.Array:
    """What a GEMM sees of an operand, in a dtype that holds that exactly if the GEMM takes one."""
    tensor, settings = call.gemm.tensors[name], call.state.settings(name)
    scaling = getattr(method.quantizer, "scaling", None)
    fits = x.dtype == jnp.bfloat16 and isinstance(scaling, SharedExponent) and not method.rotated
    dtype = x.dtype if fits else jnp.dtype(jnp.float32)

    def round_trip(part: jax.Array, view: View) -> jax.Array:
        return rounding.round_trip(part, settings, method, view, dtype=dtype)

    whole = tensor.completed(lax.stop_gradient(x))
    if (offsets := call.gemm.offsets(call.inputs)) is None:
        values = round_trip(whole, tensor.view)
    else:
        values = experts.transformed(round_trip, whole, tensor, offsets, dtype)
    if call.gemm.is_kernel:
        limit = float(jnp.finfo(x.dtype).max)
        values = jnp.where(jnp.isinf(values), values, values.clip(-limit, limit)).astype(x.dtype)
    return rounding.straight_through(x.astype(values.dtype), tensor.as_addend(values))
