"""What each GEMM of a training step may be given, and what that costs."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from fp8debug.config.rules import GEMMS, Quantize
from fp8debug.messages import nearest
from fp8debug.numerics import recipes
from fp8debug.numerics.recipes import AnyRecipe, Recipe
from fp8debug.planning import limits, search
from fp8debug.planning.space import stored_size
from fp8debug.planning.training.plan import PlannedGemm
from fp8debug.planning.training.steps import Operand, TrainingSteps

Offer = dict[str, AnyRecipe]  # by name


def offers(given: Offer) -> dict[Operand, Offer]:
    """For each operand, the recipes that were given, and those with more against a bias."""
    operands = ((role, tensor) for role in GEMMS for tensor in GEMMS[role])
    return {
        operand: given | {k: v for item in given.items() for k, v in _variants(*item, *operand)}
        for operand in operands
    }


def _variants(name: str, recipe: AnyRecipe, role: str, tensor: str) -> list[tuple[str, Recipe]]:
    """Neither is ever taken away: what it prevents in a long run, a few batches underestimate."""
    if not isinstance(recipe, Recipe) or recipe.name not in recipes.TRAINED_IN_FP4:
        return []
    found = [(name, recipe)]
    if tensor == "gradient" and not recipe.stochastic_rounding:
        # A scale that clips would bring a bias back.
        unbiased = dataclasses.replace(recipe, stochastic_rounding=True, scale_rounding="up")
        found.append((f"{name}+stochastic", unbiased))
    if role == "wgrad" and not recipe.random_hadamard_transform:
        rotated = lambda own: dataclasses.replace(own, random_hadamard_transform=True)
        found += [(f"{label}+rotated", rotated(own)) for label, own in found]
    return found[1:]


@dataclasses.dataclass(frozen=True, eq=False)
class GemmChoices:
    """An assignment has an option for each unit. Option 0 is full precision, or a pin's recipe."""

    options: list[list[PlannedGemm]]  # [unit, option]
    offered: Mapping[Operand, Offer]
    definitions: Offer

    @classmethod
    def of(
        cls, steps: TrainingSteps, given: Offer, pinned: Offer, pins: Sequence[Quantize]
    ) -> Self:
        """`pinned` names the recipes of the pins."""
        offered, numbering = offers(given), steps.calls.layers
        definitions = pinned | {k: v for offer in offered.values() for k, v in offer.items()}
        names = [gemm.names(at) for gemm, at in numbering.places]
        for rule in (rule for rule in pins if not any(map(rule.selects, names))):
            offer = nearest(rule.layers, (own[-1] for own in names))
            raise ValueError(f"The pin {rule.layers!r} matches no layer. {offer}")
        labels = {recipe: name for name, recipe in reversed(definitions.items())}
        options = []
        for unit, (layer, role) in enumerate(steps.units):
            tensors, flops = numbering.places[unit][0].tensors, float(numbering.flops[unit])
            sides = [
                {k: stored_size(tensors[t], k and definitions[k], t)[0] for k in own}
                for t in GEMMS[role]
                for own in [[None, *offered[role, t], *pinned]]
            ]
            pairs = itertools.product(*([None, *offered[role, t]] for t in GEMMS[role]))
            pairs = [pair for pair in pairs if _share_a_basis(role, pair, definitions)]
            for rule in (rule for rule in pins if rule.selects(names[unit])):
                pairs = [(labels.get(recipes.as_recipe(rule.recipe)) if rule.recipe else None,) * 2]
            bits = lambda a, b, sides=sides: (sides[0][a] + sides[1][b]) / 2
            options.append([PlannedGemm(layer, role, pair, bits(*pair), flops) for pair in pairs])
        return cls(options, offered, definitions)

    def gemms(self, assignment: np.ndarray) -> tuple[PlannedGemm, ...]:
        return tuple(row[option] for row, option in zip(self.options, assignment, strict=True))

    def frontier(self, harms: np.ndarray, forward: float) -> tuple[np.ndarray, np.ndarray]:
        """The best assignment at each cost, the dearest first; and the harm of each.

        `harms` is from `TrainingSteps.harms`, and those of a forward GEMM count `forward` times.
        """

        def harm_of(unit: int, gemm: PlannedGemm) -> float:
            total = 0.0
            for side, (tensor, name) in enumerate(zip(GEMMS[gemm.role], gemm.recipes, strict=True)):
                if name is not None:
                    error, bias = harms[unit, side, [*self.offered[gemm.role, tensor]].index(name)]
                    # A rounded weight is only another weight, whose gradient is as good.
                    total += error + (0 if tensor == "weight" else limits.BIAS_WEIGHT * bias)
            return total * (forward if gemm.role == "fprop" else 1)

        shape = len(self.options), max(map(len, self.options))
        cost, harm = np.zeros(shape), np.full(shape, np.inf)
        for unit, row in enumerate(self.options):
            cost[unit, : len(row)] = [gemm.bits * gemm.flops for gemm in row]
            harm[unit, : len(row)] = [harm_of(unit, gemm) for gemm in row] if row[1:] else 0
        found = search.frontier(cost, harm)
        return found, harm[np.arange(len(harm)), found].sum(1)


def _share_a_basis(role: str, pair: Sequence[str | None], definitions: Offer) -> bool:
    """A rotation cancels in the product only if both operands have it. A wide one can, for free."""
    named = zip(GEMMS[role].items(), pair, strict=True)
    return len({recipes.method(definitions[k], *own).rotated for own, k in named if k}) <= 1
