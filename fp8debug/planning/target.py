"""What a checkpoint made from a Hugging Face folder can hold of a plan."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from fp8debug.checkpoints import architectures, compressed
from fp8debug.checkpoints.source import HEAD, SourceFolder
from fp8debug.numerics import recipes
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.planning.calibration import Freedom
from fp8debug.planning.layers import Layer
from fp8debug.planning.space import SearchSpace
from fp8debug.watch.remedies.remedy import Folding

_UNPAIRED = (
    "no one linear layer of the source has its weight as the product takes it. Weights that were "
    "fused, scaled, reordered or trained on cannot be written, nor can experts and convolutions"
)


def listed(names: Sequence[str]) -> str:
    return repr(names[0]) + f" and {len(names) - 1} more" * bool(names[1:])


def module_of(layer: Layer, source: SourceFolder) -> str | None:
    is_matrix = layer.sketch and layer.shape[0] == 1
    return source.module_of(layer.shape[1:], layer.sketch) if is_matrix else None


def obstacle(module: str | None, recipe: AnyRecipe, source: SourceFolder) -> str | None:
    """Why a layer cannot be written in a recipe."""
    if not module:
        return _UNPAIRED
    if not architectures.is_linear(module, source):
        return (
            "a loader may rename or fuse it, and take its codes for weights. Only lm_head and the "
            f"projections under model.layers of {', '.join(architectures.MODEL_TYPES)} are written"
        )
    if module == HEAD and source.has_tied_head and not architectures.can_untie(source):
        return "a server of this architecture takes the head from the embedding table"
    return compressed.obstacle(recipe, source.matrices[module].shape[1])


def check_cache(recipe: AnyRecipe, source: SourceFolder) -> None:
    grid = recipes.grid(recipe, "activation")
    if not (grid and grid.format == "e4m3" and grid.fixed_range):
        raise ValueError(
            f"A checkpoint cannot hold a KV cache in {recipe!r}: servers have E4M3 under a fixed "
            "scale. Use kv_cache=fd.recipe('fp8_per_channel', fixed_range=448)."
        )
    if not architectures.attention_modules(source):
        raise ValueError(f"{source.path} has no self_attn known to take a KV cache's scales.")


@dataclasses.dataclass(frozen=True)
class ExportTarget:
    source: SourceFolder
    modules: Sequence[str | None]  # of each layer
    definitions: Mapping[str, AnyRecipe]

    @classmethod
    def of(
        cls, source: SourceFolder, space: SearchSpace, definitions: Mapping[str, AnyRecipe]
    ) -> Self:
        for name, recipe in definitions.items():
            if why := compressed.obstacle(recipe):
                raise ValueError(f"A checkpoint cannot hold {name}: {why}.")
        if not any(modules := [module_of(row[0], source) for row in space.options]):
            raise ValueError(
                f"No layer has a weight of {source.path}. Pass the folder that params came from."
            )
        return cls(source, modules, definitions)

    def restricted(self, space: SearchSpace, is_for_size: bool) -> tuple[SearchSpace, list[str]]:
        """The options that can be written, at the size that they will have, and why not others."""
        allowed, refused = space.allowed.copy(), collections.defaultdict(list)
        for layer, option, why in self._obstacles(space):
            name, recipe = (own := space.options[layer][option]).name, own.recipe
            if space.allowed[space.units[layer]].sum() == 1:
                raise ValueError(f"{name!r} is pinned to {recipe}, but {why}.")
            allowed[space.units[layer], option] = False
            refused[recipe, why].append(name)
        for unit, module in zip(space.units, self.modules, strict=True):
            if is_for_size and module == HEAD and self.source.has_tied_head and allowed[unit, 0]:
                allowed[unit, 1:] = False  # It would be stored beside the table, and save nothing.
        notes = [
            f"{listed(names)} cannot get {recipe}: {why}."
            for (recipe, why), names in refused.items()
        ]
        options = [self._as_stored(*pair) for pair in zip(space.options, self.modules, strict=True)]
        return dataclasses.replace(space, options=options, allowed=allowed), notes

    def _obstacles(self, space: SearchSpace) -> Iterator[tuple[int, int, str]]:
        uses = collections.Counter(self.modules)
        for layer, module in enumerate(self.modules):
            for option, recipe in enumerate(self.definitions.values(), 1):
                why = obstacle(module, recipe, self.source)
                why = why or ("another layer has the same weight" if uses[module] > 1 else None)
                if why and space.allowed[space.units[layer], option]:
                    yield layer, option, why

    def _as_stored(self, row: list[Layer], module: str | None) -> list[Layer]:
        """A model that was widened to run is still written in its source's dtype."""
        if not module:
            return row
        tensor, (whole, *quantized) = self.source.matrices[module], row
        itemsize, shape = np.dtype(tensor.dtype).itemsize, (1, tensor.shape[0], tensor.shape[1])
        found = [dataclasses.replace(whole, weight_bytes=tensor.size * itemsize)]
        for layer, recipe in zip(quantized, self.definitions.values(), strict=True):
            width = compressed.scale_dtype(recipe, np.dtype(tensor.dtype)).itemsize
            scales = compressed.weight_grid(recipe).scale_bytes(shape, width)
            found.append(dataclasses.replace(layer, scale_bytes=scales))
        return found

    def freedoms(
        self, space: SearchSpace, groups: Sequence[Sequence[int]], has_cache: bool
    ) -> list[Freedom]:
        """For each layer. Those that share an input must get the same changes of it."""
        numbers = {module: layer for layer, module in enumerate(self.modules)}
        grids = [recipes.grid(recipe, "weight") for recipe in (None, *self.definitions.values())]
        is_coded = np.array([bool(grid and not grid.has_free_scales) for grid in grids])
        found, divided = {}, set()
        for group in groups:
            modules = [module for layer in group if (module := self.modules[layer])]
            has_bias = all(architectures.can_have_bias(each, self.source) for each in modules)
            feed = architectures.feed_of(modules[0], self.source) if modules else None
            # Each recipe has factors of its own, and a norm takes only one set.
            units = {int(space.units[layer]) for layer in group}
            is_one = len(units) == 1 or space.allowed[[*units], 1:].any(0).sum() <= 1
            folding, feed = None, None if feed and feed.is_cached and has_cache else feed
            if feed and is_one and sorted(feed.readers) == sorted(modules):
                maker = numbers.get(feed.maker)
                is_exact = maker is not None and space.allowed[space.units[maker], is_coded].any()
                folding = Folding(feed.rows, bool(is_exact))
                divided |= {maker} if is_exact else set()
            found |= dict.fromkeys(group, Freedom(has_bias, folding, False))
        return [found[k]._replace(is_divided=k in divided) for k in range(len(self.modules))]
