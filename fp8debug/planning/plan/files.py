"""The parts of a plan's file. With calibrated state it is safetensors, and holds its JSON too."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fp8debug.numerics.recipes import AnyRecipe, Recipe
from fp8debug.watch.remedies.fitted import STAGES, FittedRecipe

Arrays = dict[str, np.ndarray]
_TEXT = "plan"


def stored_recipe(definition: AnyRecipe) -> dict[str, Any]:
    if not isinstance(definition, Recipe):
        raise ValueError(
            f"A plan's file holds no code, so it cannot hold the scheme {definition.name}. "
            "Store plan.recipes yourself."
        )
    return {"name": definition.name, **definition.options}


def stored_cures(cures: Mapping[str, FittedRecipe]) -> tuple[dict[str, Any], Arrays]:
    entries, arrays = {}, {}
    for layer, cure in cures.items():
        stages = [stage.name for stage in cure.stages]
        entries[layer] = {"stages": stages, "remedies": cure.remedies, "shape": cure.shape}
        for stage in cure.stages:
            state = {field: value for field, value in vars(stage).items() if field != "recipe"}
            arrays |= {
                f"{layer}:{stage.name}:{k}": np.asarray(v, order="C") for k, v in state.items()
            }
    return entries, arrays


def cures_of(
    entries: Mapping[str, Any], arrays: Arrays, recipes: Mapping[str, AnyRecipe]
) -> dict[str, FittedRecipe]:
    def stage(layer: str, name: str) -> Any:
        kind: Any = STAGES[name]
        return kind(
            *(
                recipes[layer] if field.name == "recipe" else arrays[f"{layer}:{name}:{field.name}"]
                for field in dataclasses.fields(kind)
            )
        )

    return {
        layer: FittedRecipe(
            recipes[layer],
            tuple(stage(layer, name) for name in entry["stages"]),
            tuple(entry["remedies"]),
            tuple(entry["shape"]),
        )
        for layer, entry in entries.items()
    }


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
