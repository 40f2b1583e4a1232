"""A layer's recipe with its fitted remedies, as one stage, and the rule that applies those."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.config.rules import Quantize
from fp8debug.names import LayerId
from fp8debug.numerics import recipes
from fp8debug.numerics.measures import Array
from fp8debug.numerics.recipes import AnyRecipe, Recipe
from fp8debug.program.matmuls.gemm import Operands
from fp8debug.watch import stages
from fp8debug.watch.quantizing import Quantizing
from fp8debug.watch.remedies.centering import Centering
from fp8debug.watch.remedies.gptq import Gptq
from fp8debug.watch.remedies.remedy import STATIC, Fitting, Remedy
from fp8debug.watch.remedies.rotation import Rotation
from fp8debug.watch.remedies.scale_search import ScaleSearch
from fp8debug.watch.remedies.smoothing import Smoothing
from fp8debug.watch.remedies.static_scale import StaticScale
from fp8debug.watch.stages import GemmCall, Proceed, Product
from pallas_kernels.tile import Shape

# In the order in which they are fitted. The first three change no exact product.
CHANGES: tuple[type[Remedy], ...] = (Centering, Smoothing, Rotation)
ROUNDINGS: tuple[type[Remedy], ...] = (ScaleSearch, Gptq)
REMEDIES = {kind.name: kind for kind in (*CHANGES, *ROUNDINGS)}
STAGES = REMEDIES | {StaticScale.name: StaticScale}
_ROUNDERS = {"activation": StaticScale, "weight": ScaleSearch}
_Kind = TypeVar("_Kind")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FittedRecipe:
    """With no stages it is the plain recipe, and with no recipe, full precision."""

    recipe: AnyRecipe | None = dataclasses.field(metadata=STATIC)
    stages: tuple[Remedy, ...] = ()
    remedies: tuple[str, ...] = dataclasses.field(default=(), metadata=STATIC)
    shape: Shape | None = dataclasses.field(default=None, metadata=STATIC)  # of the weight

    @classmethod
    def fit(
        cls, recipe: AnyRecipe, wanted: Collection[str], fitting: Fitting, shape: Shape
    ) -> Self:
        """Those of the `wanted` remedies that apply. The roundings need the weight."""
        stages: list[Remedy] = []
        for kind in (kind for kind in CHANGES if kind.name in wanted):
            stage, fitting = kind.fit(fitting)
            stages.append(stage)
        names = [stage.name for stage in stages]
        grid = None if fitting.weight is None else recipes.grid(recipe, "weight")
        searches = bool(grid and grid.block and ScaleSearch.name in wanted)
        if searches or (grid and (Gptq.name in wanted or fitting.fused)):
            scales, fitting = ScaleSearch.fit(fitting, searches)
            nudges = [Gptq.fit(fitting)[0]] if Gptq.name in wanted else []
            stages += [*nudges, scales]
            names += [scales.name] * searches + [stage.name for stage in nudges]
        if isinstance(recipe, Recipe) and recipe.is_calibrated:
            stages.append(StaticScale.fit(fitting)[0])
        return cls(recipe, tuple(stages), tuple(names), shape if stages else None)

    def stage(self, kind: type[_Kind]) -> _Kind | None:
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)

    def rounds(self, operand: str) -> bool:
        """Whether a stage rounds the operand, with scales of its own, in place of the recipe."""
        return any(type(stage) is _ROUNDERS.get(operand) for stage in self.stages)

    @property
    def unrounded(self) -> "FittedRecipe":
        return FittedRecipe(
            None, tuple(stage for stage in self.stages if isinstance(stage, CHANGES))
        )

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        rest = {name: self.recipe for name in _ROUNDERS if not self.rounds(name)}
        for stage in reversed([*self.stages, Quantizing.of("fprop", rest)]):
            proceed = functools.partial(stage, call, proceed=proceed)
        return proceed(operands)

    def __eq__(self, other: object) -> bool:
        (ours, tree), (theirs, other_tree) = jax.tree.flatten(self), jax.tree.flatten(other)
        is_alike = tree == other_tree
        return self is other or (is_alike and all(map(np.array_equal, ours, theirs)))

    def __hash__(self) -> int:
        return hash((self.recipe, self.remedies, self.shape))

    def __repr__(self) -> str:
        return f"<{self.recipe!r} with {', '.join(self.remedies) or 'no remedy'}>"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FittedRecipes:
    """Several for one GEMM. Those that differ only in their state compile as one."""

    kinds: tuple[FittedRecipe, ...]  # where `is_stacked`, each array has a leading axis
    places: Array  # for each fitted recipe, its kind and its place in that stack
    is_stacked: tuple[bool, ...] = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, fitted: Sequence[FittedRecipe]) -> Self:
        alike: dict[object, list[FittedRecipe]] = {}
        found: dict[int, tuple[int, int]] = {}
        for each in (each for each in fitted if id(each) not in found):
            stack = alike.setdefault(tree := jax.tree.structure(each), [])
            found[id(each)] = list(alike).index(tree), len(stack)
            stack.append(each)
        kinds = tuple(
            jax.tree.map(lambda *arrays: np.stack(arrays), *stack) if stack[1:] else stack[0]
            for stack in alike.values()
        )
        places = np.array([found[id(each)] for each in fitted], np.int32)
        return cls(kinds, places, tuple(len(stack) > 1 for stack in alike.values()))

    def __call__(self, call: GemmCall, operands: Operands, proceed: Proceed) -> Product:
        """Applies the one that `call.state.fitted_index` names."""
        kind, place = jnp.asarray(self.places)[call.state.fitted_index]

        def under(each: FittedRecipe, is_stacked: bool) -> Product:
            # The barrier keeps XLA from folding state as large as a weight, which is slow.
            each = lax.optimization_barrier(each)
            each = jax.tree.map(lambda stack: stack[place], each) if is_stacked else each
            return each(call, operands, proceed)

        pairs = zip(self.kinds, self.is_stacked, strict=True)
        branches = [functools.partial(under, *pair) for pair in pairs]
        return lax.switch(kind, branches) if branches[1:] else branches[0]()

    def operands(self, call: GemmCall, operands: Operands) -> tuple[Operands, Operands]:
        """As the remedies hand them over to be rounded, and as the product then takes them."""

        def keep(operands: Operands) -> Product:
            wide = {name: x.astype(jnp.float32) for name, x in operands.items()}
            return Product(stages.run([], call, operands).outputs, wide)

        unrounded = dataclasses.replace(self, kinds=tuple(kind.unrounded for kind in self.kinds))
        return unrounded(call, operands, keep).words, self(call, operands, keep).words


@dataclasses.dataclass(frozen=True, kw_only=True)
class Calibrated(Quantize):
    """A plan's rule. In the forward product each layer gets its own, until a later rule wins.

    `Watch` describes each operand as the remedies hand it over to be rounded. Under calibrated
    scales it has `underflows%`, `mse` and `sqnr_db`, and no other bare statistic, nor `harm`.
    """

    fitted: Mapping[str, FittedRecipe] = dataclasses.field(hash=False, repr=False)  # by layer

    def for_layer(self, layer: LayerId, shape: Shape) -> FittedRecipe:
        """A use that the plan did not see, as in a decoding loop, gets the first use's."""
        first_use = dataclasses.replace(layer, use=0)
        found = self.fitted.get(str(layer)) or self.fitted.get(str(first_use))
        if not found or found.shape != shape:
            raise ValueError(
                f"The plan has no calibration that fits {str(layer)!r}: it was made for another "
                "model. Plan this one, or give the layer a later fd.Quantize rule."
            )
        return found
