"""A plan as a checkpoint: its roundings become codes, its smoothing gains, its centering biases."""

import collections
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from fp8debug.checkpoints import architectures, compressed, writing
from fp8debug.checkpoints.compressed import CodedMatrix
from fp8debug.checkpoints.declared import FITTED_BIASES
from fp8debug.checkpoints.source import HEAD, SourceFolder
from fp8debug.checkpoints.tensor_files import Stored
from fp8debug.checkpoints.writing import Tensors
from fp8debug.numerics import grids, recipes
from fp8debug.numerics.recipes import AnyRecipe, Recipe
from fp8debug.numerics.tensors import quantize
from fp8debug.planning import target
from fp8debug.planning.layers import Layer
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.matmuls.parameters import named_leaves
from fp8debug.program.processes import on_host
from fp8debug.watch.remedies.centering import Centering
from fp8debug.watch.remedies.fitted import FittedRecipe
from fp8debug.watch.remedies.gptq import Gptq
from fp8debug.watch.remedies.rotation import Rotation
from fp8debug.watch.remedies.scale_search import ScaleSearch
from fp8debug.watch.remedies.smoothing import Smoothing
from fp8debug.watch.remedies.static_scale import StaticScale
from pallas_kernels.scaling import TwoLevel

_AGAIN = "Plan again with target= the source folder, which uses only what a checkpoint can hold."


def write(
    layers: Sequence[Layer],
    fitted: Sequence[FittedRecipe],  # of each layer
    cache: AnyRecipe | None,
    params: object,
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
) -> None:
    opened = SourceFolder.open(source)
    destination = writing.new_folder(folder, opened)
    if cache:
        target.check_cache(cache, opened)
    elif not any(own.recipe for own in fitted):
        raise ValueError("This plan quantizes nothing, so the source is its checkpoint.")
    export = _Export(opened, _by_module(layers, fitted, opened), cache)
    if refusal := next(export.obstacles(), None):
        raise ValueError(f"A checkpoint cannot hold {refusal}. {_AGAIN}")
    floats = (
        (leaf.name, np.asarray(on_host(x))) for x, leaf in named_leaves(params) if is_float(x)
    )
    if missing := opened.missing((name, x) for name, x in floats if x.ndim):
        raise ValueError(
            f"{opened.path} does not have the values of {target.listed(missing)}, so its export "
            "would be another model. Save a model that was trained further as the source. If this "
            "is only a table that the model computes for itself, leave it out of params here."
        )
    writing.write_folder(destination, opened, export.config, export.in_place_of)


def _by_module(
    layers: Sequence[Layer], fitted: Sequence[FittedRecipe], source: SourceFolder
) -> dict[str, FittedRecipe]:
    """Those that are quantized."""
    found: dict[str, FittedRecipe] = {}
    scales = collections.defaultdict(list)
    for layer, own in zip(layers, fitted, strict=True):
        module = target.module_of(layer, source)
        why = own.recipe and compressed.obstacle(own.recipe)
        if own.recipe and not why and not layer.shape:
            why = "the plan is of an earlier format, which does not say what its weights were"
        if why := why or (own.recipe and target.obstacle(module, own.recipe, source)):
            raise ValueError(f"{layer.name!r} cannot be written in {layer.recipe}: {why}. {_AGAIN}")
        if module and found.setdefault(module, own) != own:
            raise ValueError(f"The uses of {layer.name!r} need two copies of {module}. {_AGAIN}")
        if own.recipe and isinstance(compressed.weight_grid(own.recipe).scaling, TwoLevel):
            search = own.stage(ScaleSearch)
            unit = search.tensor_scale.item() if search and search.tensor_scale else layer.name
            scales[layer.group, own.recipe].append(unit)
            if unit != scales[layer.group, own.recipe][0]:
                raise ValueError(
                    f"{layer.name!r} has another tensor scale than a layer with the same input, "
                    f"and a server that fuses them keeps only one. {_AGAIN}"
                )
    return {module: own for module, own in found.items() if own.recipe}


@dataclasses.dataclass(frozen=True)
class _Export:
    source: SourceFolder
    quantized: Mapping[str, FittedRecipe]  # by module
    cache: AnyRecipe | None

    def obstacles(self) -> Iterator[str]:
        for module, own in self.quantized.items():
            assert isinstance(own.recipe, Recipe)
            if own.stage(Rotation):
                yield f"the rotation of {module}"
            if own.stage(Centering) and recipes.quantizes(own.recipe, "activation"):
                yield f"the centering of {module}, which subtracts before its input is rounded"
            if own.stage(Centering) and not architectures.can_have_bias(module, self.source):
                yield f"the centering of {module}, which can have no bias"
            if own.recipe.is_calibrated and not own.stage(StaticScale):
                yield f"{module} without a scale for its input, which no batch reached"
            if smoothing := own.stage(Smoothing):
                reasons = self._why_unfolded(module, np.asarray(smoothing.factors))
                yield from (f"the smoothing of {module}: {why}" for why in reasons)

    def _why_unfolded(self, module: str, factors: np.ndarray) -> Iterator[str]:
        if not (feed := architectures.feed_of(module, self.source)):
            yield "nothing that makes its input is known to take the factors"
            return
        if self.cache and feed.is_cached:
            yield "its factors would change what the KV cache rounds"
        if not np.array_equal(_of_rows(feed.rows, factors)[feed.rows], factors):
            yield f"heads that share a row of {feed.maker} have different factors"
        for other in (name for name in feed.readers if name in self.quantized):
            theirs = self.quantized[other].stage(Smoothing)
            if not (theirs and np.array_equal(theirs.factors, factors)):
                yield f"{other} has the same input, and other factors"
        maker = self.quantized.get(feed.maker)
        is_coded = (
            maker and maker.recipe and not compressed.weight_grid(maker.recipe).has_free_scales
        )
        if is_coded and (np.frexp(factors)[0] != 0.5).any():
            yield f"the scales of {feed.maker} can be divided only by powers of two"

    @functools.cached_property
    def _folds(self) -> tuple[Tensors, Tensors]:
        """By module: what its rows are divided by, and what its columns are multiplied by."""
        divisors, multipliers = {}, {}
        for module, own in self.quantized.items():
            feed = architectures.feed_of(module, self.source)
            if feed and (smoothing := own.stage(Smoothing)):
                factors = np.asarray(smoothing.factors, np.float32)
                divisors[feed.maker] = _of_rows(feed.rows, factors)
                multipliers |= dict.fromkeys(feed.readers, factors)
        return divisors, multipliers

    @functools.cached_property
    def _switches(self) -> set[str]:
        """The config's keys that must be turned on, for centering to have its biases."""
        centred = (module for module, own in self.quantized.items() if own.stage(Centering))
        bare = (module for module in centred if f"{module}.bias" not in self.source.tensors)
        return {key for module in bare if (key := architectures.switch_of(module, self.source))}

    def _gets_bias(self, module: str) -> bool:
        """One that the source does not have, or not with these values."""
        if f"{module}.bias" not in self.source.tensors:
            return architectures.switch_of(module, self.source) in self._switches
        return module in self.quantized and bool(self.quantized[module].stage(Centering))

    @property
    def config(self) -> dict[str, object]:
        by_recipe = collections.defaultdict[AnyRecipe, list[str]](list)
        for module, own in self.quantized.items():
            assert own.recipe
            by_recipe[own.recipe].append(architectures.as_target(module))
        others = sorted({*self.source.matrices, HEAD} - self.quantized.keys())
        section = compressed.quantization_config(by_recipe, others, self.cache)
        biases = [f"{module}.bias" for module in self.source.matrices if self._gets_bias(module)]
        return {
            **self.source.config,
            **dict.fromkeys(sorted(self._switches), True),
            **({"tie_word_embeddings": False} if HEAD in self.quantized else {}),
            "quantization_config": section | ({FITTED_BIASES: biases} if biases else {}),
        }

    def in_place_of(self, tensor: Stored) -> Tensors:
        keys = tensor.name.removesuffix(".weight")
        attention = self.cache and architectures.attention_modules(self.source).get(keys)
        scales = compressed.cache_tensors(attention, self.cache) if attention else {}
        return self._of_layers(tensor) | scales

    def _of_layers(self, tensor: Stored) -> Tensors:
        module, _, part = tensor.name.rpartition(".")
        is_changed = module in self.quantized or any(module in fold for fold in self._folds)
        is_changed |= self._gets_bias(module)
        if HEAD in self.quantized and self.source.has_tied_head:
            if tensor is self.source.matrices[HEAD]:
                return {tensor.name: tensor.read(), **self._changed(HEAD, tensor)}
            if module == HEAD and part == "weight":  # Loaders take the table, and not this copy.
                return {}
        if not is_changed or part not in ("weight", "bias"):
            return {tensor.name: tensor.read()}
        return self._changed(module, tensor) if part == "weight" else {}

    def _changed(self, module: str, weight: Stored) -> Tensors:
        """A module's weight and bias. Vectors are small, so they keep all their digits."""
        (divisors, multipliers), dtype = self._folds, np.dtype(weight.dtype)
        w, name = weight.read().astype(np.float32), f"{module}.weight"
        factors, divisor = multipliers.get(module, 1), divisors.get(module, np.ones(len(w), "f"))
        bias = self.source.tensors.get(f"{module}.bias")
        bias = bias and bias.read().astype(np.float32)
        if bias is None and self._gets_bias(module):
            bias = np.zeros(len(w), np.float32)
        if not (own := self.quantized.get(module)):
            folded = ((w * factors).T / divisor).T
            found = {name: _fitting(name, folded, dtype).astype(dtype if w.ndim > 1 else "f")}
        else:
            assert own.recipe
            matrix, static = _rounded(w * factors, own), own.stage(StaticScale)
            if centering := own.stage(Centering):
                block = compressed.weight_grid(own.recipe).block
                rounded = grids.dequantize(matrix.codes, matrix.scales, matrix.zero_points, block)
                assert bias is not None
                bias = bias + (w - rounded / factors) @ np.asarray(centering.mean)
            matrix = matrix._replace(scales=matrix.scales / divisor[:, None])
            found = compressed.weight_tensors(name, matrix, own.recipe, dtype)
            found |= compressed.input_tensors(module, own.recipe, static and float(static.amax))
        if bias is not None:
            found[f"{module}.bias"] = _fitting(f"{module}.bias", bias / divisor, dtype)
        return found


def _of_rows(rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return factors[np.unique(rows, return_index=True)[1]]


def _fitting(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The same values, if a server that runs in `dtype` can hold them."""
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
    if (np.isfinite(narrow) != np.isfinite(values)).any():
        raise ValueError(f"With its remedies, {name} overflows {dtype}. Plan without smoothing.")
    return values


def _rounded(w: np.ndarray, own: FittedRecipe) -> CodedMatrix:
    """A smoothed `[out, in]` weight, as the plan's stages round it."""
    assert own.recipe
    if not (search := own.stage(ScaleSearch)):
        q = quantize(w, own.recipe, tensor="weight")
        parts = q.data, q.scale_inv, q.zero_point, q.tensor_scale
    else:
        matrices, gptq = jnp.asarray(w.T[None]), own.stage(Gptq)
        codes = search.codes(gptq.nudged(matrices) if gptq else matrices)
        turned = (x if x is None else x[0].T for x in (codes, search.scales, search.zero_points))
        parts = *turned, search.tensor_scale
    codes, scales, points, unit = (x if x is None else np.asarray(x, np.float32) for x in parts)
    assert codes is not None and scales is not None
    return CodedMatrix(codes, scales, points, unit if unit is None else unit.reshape(()))
