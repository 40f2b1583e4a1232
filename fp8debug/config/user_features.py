"""A user's feature, with Transformer Engine's methods, as the hook of an `Inspect` rule."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fp8debug.config.rules import GEMMS, HOOK_KEYWORDS
from fp8debug.messages import nearest

_CURRENT, _OLD = "inspect_tensor", "inspect_tensor_postquantize"
_COPIES = ("rowwise_quantized_tensor", "columnwise_quantized_tensor")
_IDENTITY = ("layer_name", "tensor_name", "iteration")
# Hooks see the whole logical tensor, so there is no process group to reduce over.
_UNSHARDED = {"tp_group": None, "tp_size": 1}
_KEYWORDS = {
    _CURRENT: ("config", *HOOK_KEYWORDS, *_UNSHARDED),
    _OLD: ("config", *_IDENTITY, "tensor", "rowwise", "gemm", *_UNSHARDED),
    f"{_CURRENT}_enabled": ("config", *_IDENTITY),
    f"{_OLD}_enabled": ("config", *_IDENTITY, "gemm"),
}


def prepared(name: str, feature: Any) -> Any:
    """A feature that is known to be usable. A class is instantiated, once for a file."""
    feature = feature() if isinstance(feature, type) else feature
    for method in ("modify_tensor", "fp8_gemm_enabled"):
        if hasattr(feature, method):
            raise TypeError(
                f"The feature {name!r} defines {method}, but a feature can only inspect. To change "
                "what a GEMM computes, give fd.Quantize a recipe, None or an fd.Scheme."
            )
    methods = _methods(feature)
    if not methods.keys() & {_CURRENT, _OLD}:
        raise TypeError(f"The feature {name!r} must be a function, or define {_CURRENT}.")
    for method, function in methods.items():
        for p in inspect.signature(function).parameters.values():
            optional = p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if not optional and p.name not in _KEYWORDS[method]:
                raise TypeError(
                    f"{name}.{method} asks for {p.name!r}, which no hook is given. "
                    + nearest(p.name, _KEYWORDS[method])
                )
    return feature


def _methods(feature: Any) -> dict[str, Callable[..., Any]]:
    methods = {name: getattr(feature, name) for name in _KEYWORDS if hasattr(feature, name)}
    return methods or ({_CURRENT: feature} if callable(feature) else {})


def _named(function: Callable[..., Any], keywords: Iterable[str]) -> list[str]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    return [keyword for keyword in keywords if takes_all or keyword in parameters]


@dataclasses.dataclass(frozen=True, repr=False)
class FeatureHook:
    name: str
    feature: Any = dataclasses.field(hash=False)
    config: Mapping[str, Any] = dataclasses.field(hash=False)  # the entry for this tensor

    @property
    def is_deprecated(self) -> bool:
        return _OLD in _methods(self.feature)

    @property
    def merge(self) -> Any:
        return getattr(self.feature, "merge", "mean")

    @property
    def on_host(self) -> bool:
        """An `_enabled` method decides in Python, so it needs the step as a concrete number."""
        decides = any(name.endswith("_enabled") for name in _methods(self.feature))
        return decides or getattr(self.feature, "on_host", False)

    @property
    def __signature__(self) -> inspect.Signature:
        """Only what the feature names, since each quantized copy costs a pass over the tensor."""
        methods = _methods(self.feature)
        wanted = _named(methods[_CURRENT], HOOK_KEYWORDS) if _CURRENT in methods else []
        wanted = dict.fromkeys([*_IDENTITY, *wanted, *(_COPIES if _OLD in methods else ())])
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature([inspect.Parameter(name, keyword_only) for name in wanted])

    def __call__(self, **given: Any) -> dict[str, Any]:
        given |= {"config": dict(self.config), **_UNSHARDED}
        found = self._run(_CURRENT, given)
        for gemm, operands in GEMMS.items():
            columnwise = operands.get(given["tensor_name"])
            if columnwise is not None and (copy := given.get(_COPIES[columnwise])) is not None:
                values = self._run(
                    _OLD, given | {"tensor": copy, "rowwise": not columnwise, "gemm": gemm}
                )
                found |= {name + "_columnwise" * columnwise: v for name, v in values.items()}
        return found

    def _run(self, method: str, given: Mapping[str, Any]) -> dict[str, Any]:
        methods = _methods(self.feature)
        call = lambda name: methods[name](
            **{keyword: given[keyword] for keyword in _named(methods[name], _KEYWORDS[name])}
        )
        if method not in methods:
            return {}
        if f"{method}_enabled" in methods and given["iteration"] is not None:
            answer = call(f"{method}_enabled")
            if not (answer[0] if isinstance(answer, tuple) else answer):
                return {}
        values = call(method)
        if values is not None and not isinstance(values, Mapping):
            raise TypeError(
                f"{self.name}.{method} must return None or a dictionary of scalars, "
                f"not {type(values).__name__}."
            )
        return dict(values or {})

    def __repr__(self) -> str:
        return self.name
