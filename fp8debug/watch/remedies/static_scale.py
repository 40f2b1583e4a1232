"""Rounds the activation under a tensor scale that calibration fixed, as a server does in NVFP4."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.numerics import recipes, rounding
from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import Recipe
from fp8debug.numerics.view import View
from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch.remedies.remedy import STATIC, Fitting, changed_activation
from fp8debug.watch.stages import GemmCall, Proceed, Product

HEADROOM = 2  # times the largest value seen; larger ones saturate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class StaticScale:
    amax: Array
    recipe: Recipe = dataclasses.field(metadata=STATIC)

    name: ClassVar[str] = "static_scale"
    cost: ClassVar[str] = "none; it saves a pass over the activation"
    in_qwix: ClassVar[str | None] = None

    @classmethod
    def fit(cls, fitting: Fitting) -> tuple[Self, Fitting]:
        assert fitting.recipe
        amax = HEADROOM * max(-fitting.evidence.low.min(), fitting.evidence.high.max())
        return cls(np.array(amax, np.float32), fitting.recipe), fitting

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        method, height = recipes.method(self.recipe), (self.recipe.blocks[0] or (1, 1))[0]

        def rounded(x: jax.Array) -> jax.Array:
            # The kernel takes its scale from the tensor, so a spare row of blocks holds the amax.
            rows, limit = x.shape[1], jnp.where(self.amax > 0, self.amax, jnp.inf)
            x = jnp.pad(x.clip(-limit, limit), ((0, 0), (0, -rows % height + 1), (0, 0)))
            x = x.at[:, -1].set(self.amax)
            return rounding.round_trip(x, rounding.settings(), method, _MATRICES)[:, :rows]

        x = changed_activation(call, operands["activation"], rounded)
        return proceed({**operands, "activation": x})


_MATRICES = View.of(3, batch=[0])
