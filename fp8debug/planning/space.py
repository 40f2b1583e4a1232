"""What a plan may choose among: each layer under each option, with its cost."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fp8debug.checkpoints import compressed
from fp8debug.config.rules import Quantize
from fp8debug.messages import nearest
from fp8debug.numerics import recipes
from fp8debug.numerics.recipes import OPERANDS, AnyRecipe, Scheme
from fp8debug.planning import calibration, qwix_rules
from fp8debug.planning.calls import Calls
from fp8debug.planning.layers import Layer, elements
from fp8debug.program.matmuls.geometry import Tensor


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """An assignment has an option for each *unit*: layers that must get the same one.

    Option 0 is full precision.
    """

    options: list[list[Layer]]  # [layer, option]
    units: np.ndarray  # of each layer
    allowed: np.ndarray  # [unit, option]
    bits_of: np.ndarray  # [layer, option]: what each adds to the cost of a plan

    @classmethod
    def of(
        cls,
        calls: Calls,
        definitions: Mapping[str, AnyRecipe],
        offered: int,
        pins: Sequence[Quantize],
        params: object,
        fuse: bool,
    ) -> Self:
        """The first `offered` recipes are open to any layer. A pinned layer leaves its group."""
        layers = calls.layers
        flops = np.mean([calls.numbering(batch).flops for batch in calls.batches], axis=0)
        groups = {layer: i for i, group in enumerate(layers.groups) for layer in group}
        choices, options = {None: None, **definitions}, []
        places = qwix_rules.places(calls, params)
        may_export = not all(map(compressed.obstacle, definitions.values()))
        sketches = calibration.sketches(calls) if may_export else {}
        for i, (name, (gemm, _)) in enumerate(zip(layers.names, layers.places, strict=True)):
            shape, size, row = gemm.tensors["weight"].shape, gemm.tensors["weight"].size, []
            module, product = places[i]
            for label, recipe in choices.items():
                (x, _), (w, scales) = (
                    stored_size(gemm.tensors[t], recipe, t) for t in OPERANDS[:2]
                )
                cost = (x + w) / 2, float(flops[i]), size * w / 8
                known = groups[i], shape, sketches.get(i, ()), product
                row.append(Layer(name, label, *cost, module, scales, *known))
            options.append(row)
        allowed = np.zeros((len(options), len(choices)), bool)
        allowed[:, : 1 + offered] = True
        for rule in pins:
            selected = [rule.selects(gemm.names(at)) for gemm, at in layers.places]
            if not any(selected):
                offer = nearest(rule.layers, layers.names)
                raise ValueError(f"The pin {rule.layers!r} matches no layer. {offer}")
            allowed[selected] = [recipe == rule.recipe for recipe in choices.values()]
        keys = [groups[i] if fuse and own.sum() > 1 else -1 - i for i, own in enumerate(allowed)]
        firsts, units = np.unique([keys.index(key) for key in keys], return_inverse=True)
        bits = np.array([[k.bits * k.flops for k in row] for row in options]) / flops.sum()
        return cls(options, units, allowed[firsts], bits)

    def for_size(self, are_uses_apart: bool) -> Self:
        """With storage as the cost. The uses of a weight get one option, and so share one copy."""
        layers, units = [row[0] for row in self.options], self.units.copy()
        first: dict[object, int] = {}
        for i, layer in enumerate(layers):
            kind = layer.matrix, self.allowed[self.units[i]].tobytes()
            units[units == units[i]] = units[first.setdefault(kind, i)]
        keys = [(layer.matrix, unit) for layer, unit in zip(layers, units, strict=True)]
        counts = collections.Counter(keys)
        sharing = np.repeat([[counts[key]] for key in keys], self.allowed.shape[1], axis=1)
        if are_uses_apart:  # Remedies make a copy for each.
            sharing[:, 1:] = 1
        stored = np.array([[k.stored_bytes for k in row] for row in self.options]) / sharing
        kept, units = np.unique(units, return_inverse=True)
        return type(self)(self.options, units, self.allowed[kept], 8 * stored / elements(layers))

    def _by_unit(self, by_layer: np.ndarray) -> np.ndarray:
        """Sums along the first axis."""
        total = np.zeros((len(self.allowed), *by_layer.shape[1:]))
        np.add.at(total, self.units, by_layer)
        return total

    @property
    def cost(self) -> np.ndarray:
        return self._by_unit(self.bits_of)

    def harm(self, scores: np.ndarray, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Of each unit under each option, from `[recipe, layer]`: infinite where a pin forbids."""
        allowed, cost, harm = self.allowed, self.cost, np.zeros(self.allowed.shape)
        scores = np.where(np.isnan(scores), np.inf, scores).clip(0)
        harm[:, 1 : 1 + len(scores)] = self._by_unit(scores.T)
        free, worst = allowed.sum(1) > 1, harm[np.isfinite(harm)].max() or 1.0
        # No gradient reaches a layer behind a stop_gradient or an argmax, yet it may matter.
        for unit, option in np.argwhere((harm == 0) & allowed & free[:, None]):
            if option and measure((np.arange(len(harm)) == unit) * option).mean() > 0:
                harm[unit, option] = worst * len(harm) * cost[unit, 0] / cost[unit, option]
        return np.where(allowed, np.where(free[:, None], harm, 0), np.inf)

    def layers(self, by_layer: Iterable[int]) -> tuple[Layer, ...]:
        return tuple(row[option] for row, option in zip(self.options, by_layer, strict=True))

    def bits(self, assignment: np.ndarray) -> float:
        return float(self.bits_of[np.arange(len(self.units)), assignment[self.units]].sum())

    @property
    def least_bits(self) -> float:
        return self.bits(np.where(self.allowed, self.cost, np.inf).argmin(1))


def stored_size(tensor: Tensor, recipe: AnyRecipe | None, operand: str) -> tuple[int, int]:
    """The bits of an element, and the bytes of all the scales."""
    if isinstance(recipe, Scheme):
        matrix = jax.ShapeDtypeStruct(tensor.shape[1:], jnp.float32)
        data, scales = jax.eval_shape(recipe.quantize, matrix)
        size = tensor.shape[0] * scales.size * scales.dtype.itemsize
        return jax.dtypes.itemsize_bits(data.dtype), size
    if grid := recipes.grid(recipe, operand):
        count = tensor.shape[0] if tensor.experts else 1  # Each has its own tensor scale.
        shape = tensor.shape[0] // count, *tensor.shape[1:]
        return grid.bits, count * grid.scale_bytes(shape, tensor.type.dtype.itemsize)
    return jax.dtypes.itemsize_bits(tensor.type.dtype), 0
