"""What a plan may choose among: each layer under each option, with its cost."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.config.rules import Quantize
from fp8debug.messages import nearest
from fp8debug.numerics import recipes
from fp8debug.numerics.recipes import OPERANDS, AnyRecipe, Scheme
from fp8debug.planning.plan.layers import Layer, mean_bits
from fp8debug.planning.sensitivity.subject import TracedBatch
from fp8debug.program.matmuls.geometry import Tensor


@dataclasses.dataclass(frozen=True)
class Menu:
    """An assignment has an option for each *unit*: layers that must get the same one.

    Option 0 is full precision.
    """

    options: list[list[Layer]]  # [layer, option]
    units: np.ndarray  # of each layer
    allowed: np.ndarray  # [unit, option]

    @classmethod
    def of(
        cls,
        calls: Sequence[TracedBatch],
        named: Mapping[str, AnyRecipe],
        offered: int,
        pins: Sequence[Quantize],
        modules: Mapping[str, str],
        fuse: bool,
    ) -> Self:
        """The first `offered` recipes are open to any layer. A pinned layer leaves its group."""
        traced, flops = calls[0].traced, np.mean([call.traced.flops for call in calls], axis=0)
        groups = {layer: i for i, group in enumerate(traced.groups) for layer in group}
        choices, options = {None: None, **named}, []
        for i, (name, (gemm, _)) in enumerate(zip(traced.layers, traced.places, strict=True)):
            leaf, size, row = gemm.id().path, gemm.tensors["weight"].size, []
            for label, recipe in choices.items():
                (x, _), (w, scales) = (_stored(gemm.tensors[t], recipe, t) for t in OPERANDS[:2])
                cost = (x + w) / 2, float(flops[i]), size * w / 8
                row.append(Layer(name, label, *cost, modules.get(leaf, leaf), scales, groups[i]))
            options.append(row)
        allowed = np.zeros((len(options), len(choices)), bool)
        allowed[:, : 1 + offered] = True
        for rule in pins:
            selected = [rule.selects(gemm.names(at)) for gemm, at in traced.places]
            if not any(selected):
                offer = nearest(rule.layers, traced.layers)
                raise ValueError(f"The pin {rule.layers!r} matches no layer. {offer}")
            allowed[selected] = [recipe == rule.recipe for recipe in choices.values()]
        keys = [groups[i] if fuse and own.sum() > 1 else -1 - i for i, own in enumerate(allowed)]
        firsts, units = np.unique([keys.index(key) for key in keys], return_inverse=True)
        return cls(options, units, allowed[firsts])

    def by_unit(self, by_layer: np.ndarray) -> np.ndarray:
        """Sums along the first axis."""
        total = np.zeros((len(self.allowed), *by_layer.shape[1:]))
        np.add.at(total, self.units, by_layer)
        return total

    @property
    def cost(self) -> np.ndarray:
        return self.by_unit(np.array([[k.bits * k.flops for k in row] for row in self.options]))

    def layers(self, assignment: np.ndarray) -> tuple[Layer, ...]:
        return tuple(row[i] for row, i in zip(self.options, assignment[self.units], strict=True))

    @property
    def least_bits(self) -> float:
        return mean_bits(self.layers(np.where(self.allowed, self.cost, np.inf).argmin(1)))


def _stored(tensor: Tensor, recipe: AnyRecipe | None, operand: str) -> tuple[int, int]:
    """The bits of an element, and the bytes of all the scales."""
    if isinstance(recipe, Scheme):
        matrix = jax.ShapeDtypeStruct(tensor.shape[1:], jnp.float32)
        data, scales = jax.eval_shape(recipe.quantize, matrix)
        size = tensor.shape[0] * scales.size * scales.dtype.itemsize
        return jax.dtypes.itemsize_bits(data.dtype), size
    if grid := recipes.grid(recipe, operand):
        count = tensor.shape[0] if tensor.experts else 1  # Each has its own tensor scale.
        return grid.bits, count * grid.scale_bytes((tensor.shape[0] // count, *tensor.shape[1:]))
    return jax.dtypes.itemsize_bits(tensor.type.dtype), 0
