"""A probe turns one tensor of one site into an int32 vector, and reads it back on the host."""

import abc
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.config.rules import HOOK_KEYWORDS
from fp8debug.config.schedule import Schedule
from fp8debug.matmuls.geometry import Tensor
from fp8debug.messages import nearest
from fp8debug.numerics import recipes, rounding, shards
from fp8debug.numerics.host_copy import HostCopy
from fp8debug.numerics.partials import Partial
from fp8debug.numerics.quantized import quantized
from fp8debug.numerics.recipes import OPERANDS, AnyRecipe, Method
from fp8debug.numerics.statistics import Request
from fp8debug.numerics.survey import Outcome, Survey
from pallas_kernels import floats


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Seen:
    """What a probe may need besides its own tensor."""

    step: Any
    settings: dict[str, jax.Array]  # for each operand: its delayed scale and the site's seed
    operands: tuple[Any, ...] = ()  # the activation, the weight and the primitive's other inputs
    outcome: Outcome | None = None  # what the program's own cast did to the tensor


@dataclasses.dataclass(frozen=True)
class Probe(abc.ABC):
    tensor: str
    geometry: Tensor
    schedule: Schedule

    needs_operands = False
    logs = True

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def measure(self, x: jax.Array, seen: Seen, multiply: Any) -> jax.Array:
        """`x` is this shard's part of the tensor. Every shard returns the same vector."""

    @abc.abstractmethod
    def read(self, vector: np.ndarray, layer: str, step: int | None) -> dict[str, Partial]: ...


@dataclasses.dataclass(frozen=True)
class Statistics(Probe):
    survey: Survey

    @property
    def size(self) -> int:
        return self.survey.size

    def measure(self, x: jax.Array, seen: Seen, multiply: Any) -> jax.Array:
        settings = seen.settings.get(self.tensor, np.zeros(2, np.int32))
        return self.survey.measure(x, settings, seen.outcome)

    def read(self, vector: np.ndarray, layer: str, step: int | None) -> dict[str, Partial]:
        return self.survey.read(vector)


@dataclasses.dataclass(frozen=True)
class Amax(Statistics):
    """Runs on every step for delayed scaling, whose history ignores NaN."""

    logs = False

    @classmethod
    def of(cls, tensor: str, geometry: Tensor) -> "Amax":
        survey = Survey(((Request("amax", "finite_amax"), None),), geometry.view, geometry.shape)
        return cls(tensor, geometry, Schedule(), survey)

    def read(self, vector: np.ndarray, layer: str, step: int | None) -> dict[str, Partial]:
        return {}


@dataclasses.dataclass(frozen=True)
class Harm(Probe):
    """The sum of (gradient x error)^2, the error being what a recipe adds to the site's output."""

    survey: Survey
    name: str
    casts: tuple[tuple[Method, Tensor], ...]  # of the activation and of the weight

    needs_operands = True

    @property
    def size(self) -> int:
        return self.survey.size

    def measure(self, x: jax.Array, seen: Seen, multiply: Any) -> jax.Array:
        rounded = [
            rounding.round_trip(operand, seen.settings[name], method, tensor.view)
            for name, operand, (method, tensor) in zip(
                OPERANDS, seen.operands, self.casts, strict=False
            )
        ]
        exact = multiply(*seen.operands).astype(jnp.float32)
        error = multiply(*rounded, *seen.operands[2:]).astype(jnp.float32) - exact
        if split := self.casts[0][1].view.column_mesh:
            error = lax.psum(error, split)
        return self.survey.measure(error * x.astype(jnp.float32), seen.settings["gradient"])

    def read(self, vector: np.ndarray, layer: str, step: int | None) -> dict[str, Partial]:
        (norm,) = self.survey.read(vector).values()
        return {self.name: Partial("sum", (norm.value() ** 2,))}


@dataclasses.dataclass(frozen=True)
class _Hook(Probe):
    hook: Callable[..., Any]
    merge: str | Mapping[str, str]
    recipe: AnyRecipe | None  # None for a tensor that is never quantized
    layer_name: str

    @cached_property
    def keywords(self) -> list[str]:
        parameters = inspect.signature(self.hook).parameters.values()
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return list(HOOK_KEYWORDS)
        for p in parameters:
            if p.name not in HOOK_KEYWORDS and p.default is p.empty and p.kind != p.VAR_POSITIONAL:
                raise TypeError(
                    f"The hook {self.hook!r} needs {p.name!r}, which Inspect does not pass. "
                    f"{nearest(p.name, HOOK_KEYWORDS)}"
                )
        return [p.name for p in parameters if p.name in HOOK_KEYWORDS]

    def arrays(self, whole: jax.Array, settings: jax.Array) -> dict[str, Any]:
        """The arrays that the hook names. A copy is of the `[rows, columns]` view."""
        found: dict[str, Any] = {"tensor": whole}
        for orientation in ("rowwise", "columnwise"):
            if (keyword := f"{orientation}_quantized_tensor") in self.keywords:
                found[keyword] = self.recipe and self._copy(whole, settings, orientation)
        return {keyword: array for keyword, array in found.items() if keyword in self.keywords}

    def _copy(self, whole: jax.Array, settings: jax.Array, orientation: str) -> Any:
        assert self.recipe is not None
        view, columnwise = self.geometry.view, orientation == "columnwise"
        method = recipes.method(self.recipe, self.tensor, columnwise)
        scale = floats.from_bits(settings[0]) if recipes.is_delayed(self.recipe) else None
        turned = whole.ndim == 2 and view.is_stored_transposed  # an [in, out] kernel
        if turned or view.columns != (whole.ndim - 1,):
            whole = view.matrices(whole).reshape(-1, self.geometry.shape[2])
        if method.rotated and (missing := -math.prod(whole.shape[:-1]) % 16):
            whole = jnp.pad(whole.reshape(-1, whole.shape[-1]), ((0, missing), (0, 0)))
        methods = [None, method] if columnwise else [method, None]
        copy = quantized(whole, self.recipe, methods, scale, None, "auto")
        return copy.T if turned else copy

    def call(self, arrays: Mapping[str, Any], layer: str, step: Any) -> dict[str, Any]:
        facts = {"layer_name": layer, "tensor_name": self.tensor, "iteration": step}
        offered = {**facts, "quantizer": self.recipe, **arrays}
        result = self.hook(**{keyword: offered[keyword] for keyword in self.keywords})
        if not isinstance(result, Mapping | None):
            raise TypeError(f"The hook {self.hook!r} must return None or a dictionary of scalars.")
        for name, value in (result or {}).items():
            shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(value)]
            if shapes != [()] * (2 if self._merge(name) == "ratio" else 1):
                raise TypeError(
                    f"{name!r} from {self.hook!r} must be a scalar, or two under merge='ratio'; "
                    f"got shapes {shapes}. Reduce it, as with .mean()."
                )
        return dict(result or {})

    def _merge(self, name: str) -> str:
        return self.merge if isinstance(self.merge, str) else self.merge.get(name, "mean")

    def partials(self, results: Mapping[str, Any]) -> dict[str, Partial]:
        def partial(kind: str, value: Any) -> Partial:
            weight = [float(self.geometry.size)] if kind == "mean" else []
            return Partial(kind, (*map(float, jax.tree.leaves(value)), *weight))

        return {name: partial(self._merge(name), value) for name, value in results.items()}

    @abc.abstractmethod
    def payload(self, whole: jax.Array, settings: Any, step: Any) -> Any:
        """The pytree of arrays that travels to the host."""

    @cached_property
    def _types(self) -> Any:
        integers = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.int32)
        return jax.eval_shape(self.payload, self.geometry.gathered_type, integers(2), integers())

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self._types))

    def measure(self, x: jax.Array, seen: Seen, multiply: Any) -> jax.Array:
        settings = seen.settings.get(self.tensor, np.zeros(2, np.int32))
        payload = self.payload(
            self.geometry.gathered(x), settings, jnp.int32(-1) if seen.step is None else seen.step
        )
        words = [_to_words(leaf).reshape(-1) for leaf in jax.tree.leaves(payload)]
        return jnp.concatenate([jnp.zeros(0, jnp.int32), *words])

    def received(self, vector: np.ndarray) -> Any:
        types, tree = jax.tree.flatten(self._types)
        parts = np.split(vector, np.cumsum([t.size for t in types]))
        unsigned = lambda t: f"uint{8 * t.dtype.itemsize}"
        return tree.unflatten(
            part.astype(unsigned(t)).view(t.dtype).reshape(t.shape)
            for part, t in zip(parts, types, strict=False)
        )


def _to_words(x: jax.Array) -> jax.Array:
    """One int32 for each element, holding its bits."""
    x = shards.replicated(x)
    return lax.bitcast_convert_type(x, f"uint{jax.dtypes.itemsize_bits(x.dtype)}").astype(jnp.int32)


class TracedHook(_Hook):
    @property
    def names(self) -> list[str]:
        return list(self._types)

    def payload(self, whole: jax.Array, settings: Any, step: Any) -> Any:
        results = self.call(self.arrays(whole, settings), self.layer_name, step)
        return jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), results)

    def read(self, vector: np.ndarray, layer: str, step: int | None) -> dict[str, Partial]:
        return self.partials(self.received(vector))


class HostHook(_Hook):
    def payload(self, whole: jax.Array, settings: Any, step: Any) -> Any:
        arrays = self.arrays(whole, settings).items()
        return {k: v if k == "tensor" or v is None else HostCopy.of(v) for k, v in arrays}

    def read(self, vector: np.ndarray, layer: str, step: int | None) -> dict[str, Partial]:
        return self.partials(self.call(self.received(vector), layer, step))
