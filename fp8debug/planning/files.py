"""The parts of a plan's file. With calibrated state it is safetensors, and holds its JSON too."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

import jax
import numpy as np

from fp8debug.numerics.recipes import AnyRecipe, Recipe
from fp8debug.watch.remedies.fitted import STAGES, FittedRecipe
from fp8debug.watch.remedies.remedy import Remedy
from pallas_kernels.tile import Shape

Arrays = dict[str, np.ndarray]
FITTED = "cures"  # the key of `Plan.fitted`
_TEXT = "plan"


class _Entry(TypedDict):
    stages: Sequence[str]
    remedies: Sequence[str]
    shape: Shape


def stored_recipe(definition: AnyRecipe) -> dict[str, object]:
    if not isinstance(definition, Recipe):
        raise ValueError(
            f"A plan's file holds no code, so it cannot hold the scheme {definition.name}. "
            "Store plan.recipes yourself."
        )
    return {"name": definition.name, **definition.options}


def stored_fitted(fitted: Mapping[str, FittedRecipe]) -> tuple[dict[str, object], Arrays]:
    entries, arrays = {}, {}
    for layer, own in fitted.items():
        stages = [stage.name for stage in own.stages]
        entries[layer] = {"stages": stages, "remedies": own.remedies, "shape": own.shape}
        for stage in own.stages:
            for (field,), array in jax.tree.leaves_with_path(stage):
                arrays[f"{layer}:{stage.name}:{field.name}"] = np.asarray(array, order="C")
    return entries, arrays


def read_fitted(
    entries: Mapping[str, _Entry], arrays: Arrays, recipes: Mapping[str, AnyRecipe]
) -> dict[str, FittedRecipe]:
    def stage(layer: str, name: str, make: Callable[..., Remedy]) -> Remedy:
        def read(field: dataclasses.Field[object]) -> object:
            if field.name == "recipe":
                return recipes[layer]
            key = f"{layer}:{name}:{field.name}"
            return arrays.get(key) if field.default is None else arrays[key]

        return make(*map(read, dataclasses.fields(STAGES[name])))

    def fitted(layer: str, entry: _Entry) -> FittedRecipe:
        stages = tuple(stage(layer, name, STAGES[name]) for name in entry["stages"])
        remedies, (batch, rows, columns) = tuple(entry["remedies"]), entry["shape"]
        return FittedRecipe(recipes[layer], stages, remedies, (batch, rows, columns))

    return {layer: fitted(layer, entry) for layer, entry in entries.items()}


def joined(text: bytes, arrays: Arrays) -> bytes:
    from safetensors.numpy import save

    return save(arrays | {_TEXT: np.frombuffer(text, np.uint8)}) if arrays else text


def split(content: bytes) -> tuple[bytes, Arrays]:
    """The inverse of `joined`. Safetensors starts with the length of its header, in 8 bytes."""
    from safetensors import SafetensorError
    from safetensors.numpy import load

    if content[4:9] != b"\0\0\0\0{":
        return content, {}
    try:
        arrays = load(content)
        return arrays.pop(_TEXT).tobytes(), arrays
    except (SafetensorError, KeyError) as error:
        raise ValueError(repr(error)) from None
