"""A plan as rules for qwix, which selects Flax modules where fp8debug selects weights."""

import collections
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fp8debug.numerics.grids import ROW
from fp8debug.numerics.recipes import UNROUNDED, AnyRecipe, Recipe
from fp8debug.planning.layers import Layer
from fp8debug.program.ir.tracing import is_nnx_object
from fp8debug.program.matmuls.parameters import leaf_name

if TYPE_CHECKING:
    import qwix

_FP8 = {"e4m3": jnp.float8_e4m3fn, "e5m2": jnp.float8_e5m2}
_INT = {"int8": jnp.int8, "int4": jnp.int4}
# For each recipe: qwix's type for each element format, and the only block length that it has.
_TYPES: dict[str, tuple[Mapping[str, DTypeLike], int | None]] = {
    "fp8_current_scaling": (_FP8, None),
    "fp8_block_scaling": (_FP8, None),
    "mxfp8": ({"e4m3": "mxfp8", "e2m1": "mxfp4"}, 32),
    "nvfp4": ({"e2m1": "nvfp4"}, 16),
    **dict.fromkeys(("nvfp4_serving", "nvfp4_weights"), ({"e2m1": "nvfp4"}, 16)),
    **dict.fromkeys(("mxfp4", "mxfp4_weights"), ({"e2m1": "mxfp4"}, 32)),
    **dict.fromkeys(("fp8_per_channel", "fp8_weights"), (_FP8, None)),
    **dict.fromkeys(("int8_per_channel", "int8_groups", "int8_weights"), (_INT, None)),
    **dict.fromkeys(("int4_groups", "int4_weights"), (_INT, None)),
}


def modules_of(params: object) -> dict[str, str]:
    """The path of the module that holds each weight, by the weight's name."""
    if is_nnx_object(params):
        from flax import nnx

        params = nnx.state(params)
    # A name drops a last `kernel`, which leaves the module's path. Other names keep their leaf.
    modules = {}
    for path, _ in jax.tree.leaves_with_path(params):
        name, keys = leaf_name(path), [jax.tree_util.keystr((k,), simple=True) for k in path]
        was_kernel = "kernel" in keys and not f"/{name}".endswith("/kernel")
        modules[name] = name if was_kernel else name.rpartition("/")[0]
    return modules


def of(layers: Sequence[Layer], definitions: Mapping[str, AnyRecipe]) -> list["qwix.QtRule"]:
    try:
        import qwix
    except ImportError:
        raise ImportError("Exporting to qwix needs it installed: pip install qwix.") from None
    by_module = collections.defaultdict(list)
    for layer in layers:
        by_module[layer.module].append(layer)
    widest = {
        module: max(held, key=lambda layer: (layer.recipe is None, layer.bits)).recipe
        for module, held in by_module.items()
    }
    rules = [
        _rule(qwix.QtRule, module, definitions[name]) for module, name in widest.items() if name
    ]
    if changed := [layer.name for layer in layers if layer.recipe != widest[layer.module]]:
        warnings.warn(
            "qwix gives one rule to a whole module or scanned stack, so these layers get the "
            f"widest format of theirs: {', '.join(map(repr, changed))}.",
            stacklevel=3,
        )
    is_kernel = lambda layer: layer.id.path == layer.module
    if odd := [layer.name for layer in layers if widest[layer.module] and not is_kernel(layer)]:
        warnings.warn(
            f"qwix may leave {', '.join(map(repr, odd))} unquantized: it sees lax.dot_general and "
            "jnp.einsum, but not jnp.dot, which Embed.attend uses, or @. Check the provider's "
            "get_unused_rules().",
            stacklevel=3,
        )
    return rules


def _rule(kind: type["qwix.QtRule"], module: str, recipe: AnyRecipe) -> "qwix.QtRule":
    types, only_tile = _TYPES.get(recipe.name, ({}, None))
    if not isinstance(recipe, Recipe) or not set(recipe.formats) <= {*types, UNROUNDED}:
        raise ValueError(f"qwix has no counterpart of {recipe!r}. Plan with another recipe.")
    if recipe.asymmetric:
        raise ValueError(f"The export to qwix has no zero points. Plan without them: {recipe!r}.")
    tiles = {block and block[1] for block in recipe.blocks}
    if len(tiles) > 1 or (only_tile and tiles != {only_tile}):
        raise ValueError(f"qwix cannot make the blocks of {recipe!r}. Use the default blocks.")
    (tile,), (activation, weight, gradient) = tiles, map(types.get, recipe.formats)
    return kind(
        module_path=re.escape(module),
        act_qtype=activation,
        weight_qtype=weight,
        bwd_qtype=gradient,
        tile_size=None if tile == ROW[1] else tile,
        disable_channelwise_axes=tile is None,
    )
