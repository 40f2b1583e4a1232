"""Probes that call the user's code: traced on the device, or as plain Python on the host."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.config.rules import keywords_of
from fp8debug.names import LayerId
from fp8debug.numerics import recipes, shards
from fp8debug.numerics.partials import Partial
from fp8debug.numerics.quantized import QuantizedArray, for_host, quantized
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.numerics.summarizer import Outcome
from fp8debug.watch.probes import Measurement, Probe, only_grouped_rows
from fp8debug.watch.stages import GemmCall
from pallas_kernels import floats

# How two runs in a while loop combine. A mean is a sum until it is read.
_COMBINE = {"min": jnp.minimum, "max": jnp.maximum, "norm": jnp.hypot}


@dataclasses.dataclass(frozen=True)
class _Hook(Probe):
    hook: Callable[..., object]
    merges: str | Mapping[str, str]
    recipe: AnyRecipe | None  # None for a tensor that is never quantized
    layer_name: str

    @cached_property
    def keywords(self) -> list[str]:
        return keywords_of(self.hook)

    def arrays(self, whole: jax.Array, settings: jax.Array) -> dict[str, object]:
        """The arrays that the hook names. A copy is of the `[rows, columns]` view."""
        found: dict[str, object] = {"tensor": whole}
        for orientation in ("rowwise", "columnwise"):
            if (keyword := f"{orientation}_quantized_tensor") in self.keywords:
                found[keyword] = self.recipe and self._copy(whole, settings, orientation)
        return {keyword: array for keyword, array in found.items() if keyword in self.keywords}

    def _copy(self, whole: jax.Array, settings: jax.Array, orientation: str) -> QuantizedArray:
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

    def call(
        self, arrays: Mapping[str, object], layer: str, step: jax.Array | int | None
    ) -> dict[str, object]:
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
        return self.merges if isinstance(self.merges, str) else self.merges.get(name, "mean")

    def measurements(self, results: Mapping[str, object], runs: int) -> list[Measurement]:
        count = runs * self.geometry.size

        def partial(kind: str, value: object) -> Partial:
            numbers = [float(number) for number in jax.tree.leaves(value)]
            return Partial(
                kind, (numbers[0] / runs, float(count)) if kind == "mean" else (*numbers,)
            )

        partials = {name: partial(self._merge(name), value) for name, value in results.items()}
        return [Measurement(partials, 0 if self.geometry.experts else count)]

    @abc.abstractmethod
    def payload(
        self, whole: jax.Array, settings: jax.Array, step: jax.Array
    ) -> Mapping[str, object]:
        """The pytree of arrays that travels to the host."""

    @cached_property
    def _types(self) -> Mapping[str, object]:
        integers = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.int32)
        return jax.eval_shape(self.payload, self.geometry.gathered_type, integers(2), integers())

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self._types))

    def measure(self, x: jax.Array, call: GemmCall, outcome: Outcome | None) -> jax.Array:
        x = only_grouped_rows(x, self.geometry, call).astype(self.geometry.type.dtype)
        step = jnp.int32(-1) if call.state.step is None else call.state.step
        payload = self.payload(self.geometry.gathered(x), call.state.settings(self.tensor), step)
        words = [_to_words(leaf).reshape(-1) for leaf in jax.tree.leaves(payload)]
        return jnp.concatenate([jnp.zeros(0, jnp.int32), *words])

    def received(self, vector: np.ndarray) -> Mapping[str, object]:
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

    def payload(
        self, whole: jax.Array, settings: jax.Array, step: jax.Array
    ) -> Mapping[str, object]:
        results = self.call(self.arrays(whole, settings), self.layer_name, step)
        return jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), results)

    def merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        kinds = [
            self._merge(name) for name, value in self._types.items() for _ in jax.tree.leaves(value)
        ]
        pairs = zip(kinds, floats.from_bits(a), floats.from_bits(b), strict=True)
        return floats.bits(
            jnp.array([_COMBINE.get(kind, jnp.add)(x, y) for kind, x, y in pairs], jnp.float32)
        )

    def read(
        self, vector: np.ndarray, runs: int, layer: LayerId, step: int | None
    ) -> list[Measurement]:
        return self.measurements(self.received(vector), runs)


class HostHook(_Hook):
    def payload(
        self, whole: jax.Array, settings: jax.Array, step: jax.Array
    ) -> Mapping[str, object]:
        arrays = self.arrays(whole, settings).items()
        return {k: for_host(v) if isinstance(v, QuantizedArray) else v for k, v in arrays}

    def merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        raise ValueError(
            f"A hook with on_host=True cannot see the {self.tensor} of {self.layer_name!r}: "
            "that is in a while loop, which has no room for each run's tensor. Narrow its layers, "
            "or trace it."
        )

    def read(
        self, vector: np.ndarray, runs: int, layer: LayerId, step: int | None
    ) -> list[Measurement]:
        return self.measurements(self.call(self.received(vector), str(layer), step), runs)
