"""A plan as rules for qwix, which selects Flax modules where fp8debug selects weights."""

import collections
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fp8debug import compat
from fp8debug.numerics.grids import ROW
from fp8debug.numerics.recipes import UNROUNDED, AnyRecipe, Recipe
from fp8debug.planning.calls import Calls
from fp8debug.planning.layers import Layer
from fp8debug.program.ir.tracing import is_nnx_object
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.parameters import leaf_name, shared_prefix

if TYPE_CHECKING:
    import qwix

OTHERWISE = "Plan without that, or pass approximate=True and measure the result."
_FP8 = {"e4m3": jnp.float8_e4m3fn, "e5m2": jnp.float8_e5m2}
_INT = {"int8": jnp.int8, "int4": jnp.int4}
# For each recipe: qwix's type for each element format, and the only block length that it has.
_TYPES: dict[str, tuple[Mapping[str, DTypeLike], int | None]] = {
    "fp8_current_scaling": (_FP8, None),
    "fp8_block_scaling": (_FP8, None),
    "mxfp8": ({"e4m3": "mxfp8", "e2m1": "mxfp4"}, 32),
    "nvfp4": ({"e2m1": "nvfp4"}, 16),
    **dict.fromkeys(("nvfp4_serving", "nvfp4_weights"), ({"e2m1": "nvfp4"}, 16)),
    **dict.fromkeys(("mxfp4", "mxfp4_serving", "mxfp4_weights"), ({"e2m1": "mxfp4"}, 32)),
    **dict.fromkeys(("fp8_per_channel", "fp8_weights"), (_FP8, None)),
    **dict.fromkeys(("int8_per_channel", "int8_groups", "int8_weights"), (_INT, None)),
    **dict.fromkeys(("int4_groups", "int4_weights"), (_INT, None)),
}
_SCALE_ROUNDINGS = {"mxfp8": "up", "mxfp4": "even"}
# The functions of JAX that qwix replaces, each with the kind of product that it makes.
_PRODUCTS = {"dot_general": "dense", "einsum": "dense", "conv_general_dilated": "convolution"}
_UNHELD = {
    "unseen": "qwix sees lax.dot_general, einsum and convolutions, but not jnp.dot or @",
    "crowded": "its module may have other products, which the rule would quantize too",
}


def places(calls: Calls, params: object) -> list[tuple[str, str]]:
    """For each layer, the path of the module that holds its weight, and its kind of product."""
    modules, call = _modules_of(params), next(iter(calls.batches.values()))
    others = (gemm for gemm in call.matmuls.forward if gemm.path not in calls.layers.gemms)
    crowded = {_scopes(gemm.site.scope.names) for gemm in others}

    def place(gemm: Gemm) -> tuple[str, str]:
        leaf, scopes = gemm.id().path, _scopes(gemm.site.scope.names)
        path = modules.get(leaf, leaf).split("/")
        # Linen names a scope after each module, which tells the user's own keys from modules.
        first = next((i for i, part in enumerate(path) if part in scopes), 0)
        product = _PRODUCTS.get(compat.entry_of(gemm.site.eqn), "unseen")
        is_kernel = f"/{leaf}".endswith(f"/{modules.get(leaf)}")  # Such a layer has one product.
        is_crowded = scopes in crowded and product != "unseen" and not is_kernel
        return "/".join(path[first:]), "crowded" if is_crowded else product

    return [place(gemm) for gemm, _ in calls.layers.places]


def _scopes(names: Sequence[str]) -> tuple[str, ...]:
    """Without the methods of Linen's modules, and the scope that einsum opens."""
    return tuple(name.partition(".")[0] for name in names if "->" not in name)


def _modules_of(params: object) -> dict[str, str]:
    """By the weight's name. A name drops a last `kernel`, which leaves the module's path."""
    modules = {}
    for outer, node in jax.tree.leaves_with_path(params, is_leaf=is_nnx_object):
        if is_nnx_object(node):  # Its paths start anew.
            from flax import nnx

            paths = [(outer + k, k) for k, _ in jax.tree.leaves_with_path(nnx.state(node))]
        else:
            paths = [(outer, outer)]
        for whole, path in paths:
            name, keys = leaf_name(path), [jax.tree_util.keystr((k,), simple=True) for k in path]
            was_kernel = "kernel" in keys and not f"/{name}".endswith("/kernel")
            modules[leaf_name(whole)] = name if was_kernel else name.rpartition("/")[0]
    return modules


def of(
    layers: Sequence[Layer], definitions: Mapping[str, AnyRecipe], approximate: bool
) -> list["qwix.QtRule"]:
    try:
        import qwix
    except ImportError:
        raise ImportError("Exporting to qwix needs it installed: pip install qwix.") from None
    by_module = collections.defaultdict(list)
    for layer in layers:
        by_module[layer.module].append(layer)
    # Keys that all the paths start with may be the user's own, and no modules.
    keys = shared_prefix([*by_module]).split("/")[:-1]
    start, skipped = functools.reduce(lambda a, b: f"(?:{a}{re.escape(b)}/)?", keys, ""), len(keys)
    rules = []
    for module, held in by_module.items():
        name = max(held, key=lambda layer: (layer.recipe is None, layer.bits)).recipe
        if not approximate and len({layer.recipe for layer in held}) > 1:
            raise ValueError(
                f"qwix gives one rule to a whole module or scanned stack, and the layers of "
                f"{module!r} have several formats. {OTHERWISE}"
            )
        if not name:
            continue
        pattern = start + re.escape(module.split("/", skipped)[-1])
        rules.append(rule := _rule(qwix.QtRule, pattern, recipe := definitions[name]))
        assert isinstance(recipe, Recipe)
        for layer in () if approximate else held:
            if why := next(_differences(layer, recipe, rule), None):
                raise ValueError(f"qwix cannot give {layer.name!r} its {name}: {why}. {OTHERWISE}")
    return rules


def _differences(layer: Layer, recipe: Recipe, rule: "qwix.QtRule") -> Iterator[str]:
    """Of the forward product."""
    if layer.product in _UNHELD:
        yield _UNHELD[layer.product]
    if not layer.product and layer.id.path != layer.module:  # An earlier format does not say.
        yield f"{_UNHELD['unseen']}, and this weight is no kernel"
    if layer.product == "convolution" and recipe.blocks[1]:
        yield "on a convolution it has only the same scale for the whole tensor"
    if rule.tile_size and layer.shape and layer.shape[2] % rule.tile_size:
        yield f"blocks of {rule.tile_size} do not divide its {layer.shape[2]} inputs"
    if rule.weight_qtype == "nvfp4":
        yield "its NVFP4 has no scale for the tensor, so it coarsens small values or zeroes them"
    if any(block and block[0] > 1 for block in recipe.blocks[:2]):
        yield "its blocks lie within a row"
    if recipe.power_2_scale or recipe.amax_epsilon or recipe.narrow_range:
        yield "it has no power_2_scale, amax_epsilon or narrow_range"
    for qtype in (qtype for qtype in (rule.act_qtype, rule.weight_qtype) if isinstance(qtype, str)):
        if (rounding := _SCALE_ROUNDINGS.get(qtype)) and rounding != recipe.scale_rounding:
            yield f"its scales are those of scale_rounding={rounding!r}"


def _rule(kind: type["qwix.QtRule"], pattern: str, recipe: AnyRecipe) -> "qwix.QtRule":
    types, only_tile = _TYPES.get(recipe.name, ({}, None))
    if not isinstance(recipe, Recipe) or not set(recipe.formats) <= {*types, UNROUNDED}:
        raise ValueError(f"qwix has no counterpart of {recipe!r}. Plan with another recipe.")
    if recipe.asymmetric:
        raise ValueError(f"The export to qwix has no zero points. Plan without them: {recipe!r}.")
    tiles = {block and block[1] for block in recipe.blocks}
    if len(tiles) > 1 or (only_tile and tiles != {only_tile}):
        raise ValueError(f"qwix cannot make the blocks of {recipe!r}. Use the default blocks.")
    (tile,), (activation, weight, gradient) = tiles, map(types.get, recipe.formats)
    ranges = [f"fixed,{-top},{top}" if top else "absmax" for top in recipe.fixed_ranges]
    return kind(
        module_path=pattern,
        act_qtype=activation,
        weight_qtype=weight,
        bwd_qtype=gradient,
        act_calibration_method=ranges[0],
        weight_calibration_method=ranges[1],
        bwd_calibration_method=ranges[2],
        tile_size=None if tile == ROW[1] else tile,
        disable_channelwise_axes=tile is None,
    )
