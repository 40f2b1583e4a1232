"""What a config's `model_type` says of where a factor or a bias can go, in transformers and vLLM.

Loaders rename and fuse the tensors of many models, and then read codes as if they were weights. So
only layers that are listed here are written.
"""

import re
from typing import NamedTuple

import numpy as np

from fp8debug.checkpoints.source import HEAD, SourceFolder

_ATTENTION = tuple(f"self_attn.{name}_proj" for name in "qkvo")
_MLP = tuple(f"mlp.{name}_proj" for name in ("gate", "up", "down"))
# In a block: each module whose output is linear in its rows, and all that read that output.
_LINEARS = {_ATTENTION[2]: _ATTENTION[3:], _MLP[1]: _MLP[2:]}
_NORMS = {"input_layernorm": _ATTENTION[:3], "post_attention_layernorm": _MLP[:2]}
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "granite")
_FEEDS = dict.fromkeys(_LIKE_LLAMA, _LINEARS | _NORMS)
# Gemma's gains are stored less one, so a small one would lose its digits.
_FEEDS |= dict.fromkeys(("gemma", "gemma2", "gemma3_text"), _LINEARS)
_SWITCHES = dict.fromkeys(
    ("llama", "granite"), (("attention_bias", _ATTENTION), ("mlp_bias", _MLP))
)
_OTHERS = "phi3", "olmo2", "cohere", "smollm3", "mixtral", "qwen2_moe", "qwen3_moe", "gemma3"
MODEL_TYPES = *_FEEDS, *_OTHERS
_FUSED = "self_attn.qkv_proj", "mlp.gate_up_proj"
_BESIDE_VISION = "language_model.model."  # transformers calls it model.language_model.
_BLOCK = re.compile(rf"((?:model\.|{re.escape(_BESIDE_VISION)})layers\.\d+\.)(.+)")


class Feed(NamedTuple):
    """A module whose rows, or gains, can be divided if its readers' columns are multiplied."""

    maker: str
    readers: tuple[str, ...]
    rows: np.ndarray  # for each of a reader's columns. Grouped queries read a row several times.

    @property
    def is_cached(self) -> bool:
        """A KV cache would then round other values than the model's own."""
        return self.maker.endswith(_ATTENTION[2])


def is_linear(module: str, source: SourceFolder) -> bool:
    """Whether loaders are known to have it as a linear layer. A router is none, nor an expert."""
    place = _BLOCK.fullmatch(module)
    is_named = module == HEAD or (place and place[2] in (*_ATTENTION, *_MLP, *_FUSED))
    return bool(is_named) and source.config.get("model_type") in MODEL_TYPES


def as_target(module: str) -> str:
    """What selects it in every loader."""
    if (rest := module.removeprefix(_BESIDE_VISION)) == module:
        return module
    return rf"re:(model\.)?language_model\.(model\.)?{re.escape(rest)}$"


def feed_of(module: str, source: SourceFolder) -> Feed | None:
    kind, found = source.config.get("model_type", ""), None
    if module == HEAD and kind in _LIKE_LLAMA:
        found = "model.norm", (HEAD,)
    elif place := _BLOCK.fullmatch(module):
        for maker, readers in _FEEDS.get(kind, {}).items():
            if place[2] in readers:
                found = place[1] + maker, tuple(place[1] + reader for reader in readers)
    if not found or not (stored := source.tensors.get(f"{found[0]}.weight")):
        return None
    rows, columns = np.arange(stored.shape[0]), source.matrices[module].shape[1]
    heads = source.config["num_key_value_heads"] if columns != len(rows) else 1
    return Feed(*found, rows.reshape(heads, 1, -1).repeat(columns // len(rows), 1).ravel())


def switch_of(module: str, source: SourceFolder) -> str | None:
    """The config's key that gives a bias to this module, and to all the others of that key."""
    place, switches = _BLOCK.fullmatch(module), _SWITCHES.get(source.config.get("model_type", ""))
    return next((key for key, own in switches or () if place and place[2] in own), None)


def can_have_bias(module: str, source: SourceFolder) -> bool:
    return f"{module}.bias" in source.tensors or bool(switch_of(module, source))


def attention_modules(source: SourceFolder) -> dict[str, str]:
    """Those that a loader gives a KV cache's scales to, by their module of the keys."""
    keys = (module for module in source.matrices if module.endswith(_ATTENTION[1]))
    known = (module for module in keys if is_linear(module, source) and as_target(module) == module)
    return {module: module.rpartition(".")[0] for module in known}


def can_untie(source: SourceFolder) -> bool:
    """Whether its head can be stored apart from the embedding table."""
    return source.config.get("model_type") in _LIKE_LLAMA
