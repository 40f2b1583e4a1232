"""A user's feature, with Transformer Engine's methods, as the hook of an `Inspect` rule."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping

from fp8debug.config.rules import HOOK_KEYWORDS, hook_signature, keywords_of

# Hooks see the whole logical tensor, so there is no process group to reduce over.
_UNSHARDED = {"tp_group": None, "tp_size": 1}
_KEYWORDS = {
    "inspect_tensor": ("config", *HOOK_KEYWORDS, *_UNSHARDED),
    "inspect_tensor_enabled": ("config", "layer_name", "tensor_name", "iteration"),
}
_ONLY_INSPECTS = (
    "but a feature can only inspect. To change what a GEMM computes, give fd.Quantize a recipe, "
    "None or an fd.Scheme."
)
_DEPRECATED = (
    "which Transformer Engine has deprecated. Define inspect_tensor: that one hook gets tensor, "
    "rowwise_quantized_tensor and columnwise_quantized_tensor."
)
_REFUSED = {
    "modify_tensor": _ONLY_INSPECTS,
    "fp8_gemm_enabled": _ONLY_INSPECTS,
    "inspect_tensor_postquantize": _DEPRECATED,
    "inspect_tensor_postquantize_enabled": _DEPRECATED,
}


@dataclasses.dataclass(frozen=True, repr=False)
class FeatureHook:
    name: str
    methods: Mapping[str, Callable[..., object]] = dataclasses.field(hash=False)
    merge: object = dataclasses.field(hash=False)
    on_host: bool
    # The feature's entry for this tensor.
    config: Mapping[str, object] = dataclasses.field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, name: str, feature: object) -> "FeatureHook":
        """Refuses a feature that is not usable. A class is instantiated, once for a file."""
        feature = feature() if isinstance(feature, type) else feature
        for method, reason in _REFUSED.items():
            if hasattr(feature, method):
                raise TypeError(f"The feature {name!r} defines {method}, {reason}")
        methods = {key: getattr(feature, key) for key in _KEYWORDS if hasattr(feature, key)}
        methods = methods or {"inspect_tensor": feature}
        if not callable(methods.get("inspect_tensor")):
            raise TypeError(f"The feature {name!r} must be a function, or define inspect_tensor.")
        for method, function in methods.items():
            keywords_of(function, _KEYWORDS[method])
        # An `_enabled` method decides in Python, so it needs the step as a concrete number.
        on_host = "inspect_tensor_enabled" in methods or getattr(feature, "on_host", False)
        return cls(name, methods, getattr(feature, "merge", "mean"), on_host)

    @property
    def __signature__(self) -> inspect.Signature:
        """Only what the feature names, since each quantized copy costs a pass over the tensor."""
        named = keywords_of(self.methods["inspect_tensor"], _KEYWORDS["inspect_tensor"])
        return hook_signature(*(keyword for keyword in named if keyword in HOOK_KEYWORDS))

    def __call__(self, **given: object) -> Mapping[str, object] | None:
        given |= {"config": dict(self.config), **_UNSHARDED}

        def call(name: str) -> object:
            method = self.methods[name]
            return method(**{key: given[key] for key in keywords_of(method, _KEYWORDS[name])})

        if "inspect_tensor_enabled" in self.methods and given["iteration"] is not None:
            answer = call("inspect_tensor_enabled")
            if not (answer[0] if isinstance(answer, tuple) else answer):
                return None
        if not isinstance(values := call("inspect_tensor"), Mapping | None):
            raise TypeError(
                f"{self.name}.inspect_tensor must return None or a dictionary of scalars, "
                f"not {type(values).__name__}."
            )
        return values

    def __repr__(self) -> str:
        return self.name
