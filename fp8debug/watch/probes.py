"""A probe turns one tensor of one GEMM into an int32 vector, and reads it back on the host."""

import abc
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.config.schedule import Schedule
from fp8debug.names import LayerId
from fp8debug.numerics.partials import Partial
from fp8debug.numerics.recipes import MAX_BLOCK_SIDE, Method
from fp8debug.numerics.statistics import Request, TermName
from fp8debug.numerics.summarizer import PROGRAM, Outcome, Summarizer
from fp8debug.numerics.view import View
from fp8debug.program.matmuls.geometry import Tensor
from fp8debug.watch import experts, quantizing
from fp8debug.watch.stages import GemmCall
from pallas_kernels import floats
from pallas_kernels.pooling import recentre
from pallas_kernels.terms import Elementwise


@dataclasses.dataclass(frozen=True)
class Measurement:
    partials: dict[str, Partial]
    count: int  # of elements
    expert: int | None = None  # if it is of one expert alone
    tokens: int | None = None  # that expert's rows


@dataclasses.dataclass(frozen=True)
class Probe(abc.ABC):
    tensor: str
    geometry: Tensor
    schedule: Schedule

    logs = True

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    def sized(self, sizes: Mapping[Hashable, int]) -> Self:
        """For reading, with a run's values in place of its symbolic extents."""
        type = self.geometry.type.update(shape=[sizes.get(n, n) for n in self.geometry.shape])
        return dataclasses.replace(self, geometry=Tensor(type, View.of(3, batch=[0])))

    @abc.abstractmethod
    def measure(self, x: jax.Array, call: GemmCall, outcome: Outcome | None) -> jax.Array:
        """`x` is this shard's part of the tensor. Every shard returns the same vector."""

    @abc.abstractmethod
    def merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """The vector of two runs, on the device."""

    @abc.abstractmethod
    def read(
        self, vector: np.ndarray, runs: int, layer: LayerId, step: int | None
    ) -> list[Measurement]: ...


@dataclasses.dataclass(frozen=True)
class Statistics(Probe):
    summarizer: Summarizer
    # If the tensor is a transposition in this order, the summarizer is of what it was made from.
    order: tuple[int, ...] = dataclasses.field(default=(), kw_only=True)

    @property
    def size(self) -> int:
        return self.summarizer.size

    def sized(self, sizes: Mapping[Hashable, int]) -> Self:
        probe = super().sized(sizes)
        summarizer = dataclasses.replace(self.summarizer, shape=probe.geometry.shape)
        return dataclasses.replace(probe, summarizer=summarizer)

    def measure(self, x: jax.Array, call: GemmCall, outcome: Outcome | None) -> jax.Array:
        x = x if x.dtype.itemsize > 1 else x.astype(jnp.float32)
        x = x.transpose(np.argsort(self.order).tolist()) if self.order else x
        return self.summarizer.measure(x, call.state.settings(self.tensor), outcome)

    def merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self.summarizer.merge(a, b)

    def read(
        self, vector: np.ndarray, runs: int, layer: LayerId, step: int | None
    ) -> list[Measurement]:
        return [Measurement(self.summarizer.read(vector, runs=runs), runs * self.geometry.size)]


class Unavailable(Statistics):
    """Looks at nothing. The tensor still gets a record, which says what could not be measured."""

    size = 0  # pyright: ignore

    def merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return a

    def read(
        self, vector: np.ndarray, runs: int, layer: LayerId, step: int | None
    ) -> list[Measurement]:
        return [Measurement({}, runs * self.geometry.size)]


@dataclasses.dataclass(frozen=True)
class Amax(Statistics):
    """Runs on every step for delayed scaling, whose history ignores NaN."""

    logs = False

    @classmethod
    def of(cls, tensor: str, geometry: Tensor) -> "Amax":
        summarizer = Summarizer(
            ((Request("amax", "finite_amax"), None),), geometry.view, geometry.shape
        )
        return cls(tensor, geometry, Schedule(), summarizer)

    def measure(self, x: jax.Array, call: GemmCall, outcome: Outcome | None) -> jax.Array:
        return super().measure(only_grouped_rows(x, self.geometry, call), call, outcome)


@dataclasses.dataclass(frozen=True)
class ExpertStatistics(Statistics):
    """Those of a grouped product's tensor. The summarizer is of one expert's part."""

    fill: experts.Fill
    per_expert: bool

    @property
    def size(self) -> int:
        return experts.count(self.geometry) * (2 + self.summarizer.size)

    def measure(self, x: jax.Array, call: GemmCall, outcome: Outcome | None) -> jax.Array:
        is_audit = any(method == PROGRAM for _, method in self.summarizer.items)
        if outcome and is_audit:  # It is cut into experts side by side with the tensor.
            parts = [jnp.broadcast_to(part, x.shape).astype(x.dtype) for part in (x, *outcome)]  # pyright: ignore
            x = jnp.concatenate(parts, self.geometry.view.columns[0])

        def of_one(part: jax.Array) -> jax.Array:
            part, *rest = jnp.split(part, 4, axis=1) if is_audit else [part]
            return Statistics.measure(self, part, call, Outcome(*rest) if rest else None)

        offsets = call.gemm.offsets(call.inputs)
        assert offsets is not None
        return experts.measured(of_one, x, self.geometry, offsets, self.fill).reshape(-1)

    def merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        def of_one(a: jax.Array, b: jax.Array) -> jax.Array:
            both = jnp.concatenate([a[:2] + b[:2], self.summarizer.merge(a[2:], b[2:])])
            return jnp.where(a[0] == 0, b, jnp.where(b[0] == 0, a, both))

        shape = -1, 2 + self.summarizer.size
        return jax.vmap(of_one)(a.reshape(shape), b.reshape(shape)).reshape(-1)

    def read(
        self, vector: np.ndarray, runs: int, layer: LayerId, step: int | None
    ) -> list[Measurement]:
        found, columns = [], self.summarizer.shape[2]
        for expert, row in enumerate(vector.reshape(-1, 2 + self.summarizer.size)):
            rows, partials = int(row[0]), self._partials(int(row[0]), int(row[1]), row[2:])
            found.append(Measurement(partials, rows * columns))
            if self.per_expert:
                tokens = None if self.geometry.view.batch else rows
                found.append(Measurement(partials, rows * columns, expert, tokens))
        return found

    def _partials(self, rows: int, buffered: int, summary: np.ndarray) -> dict[str, Partial]:
        """With the buffer's spare rows taken out."""
        if not rows:
            return {request.name: Partial("empty") for request, _ in self.summarizer.items}
        columns = self.summarizer.shape[2]
        shape = 1, buffered if self.fill == "mean" else rows, columns
        partials = dataclasses.replace(self.summarizer, shape=shape).read(summary)
        for name, (kind, values) in partials.items():
            if kind == "histogram":
                values[0][0] -= (buffered - rows) * columns
            elif self.fill == "mean":  # About the mean, the spare rows add nothing to any sum.
                centre, unit, *sums = values
                shift = sums[1] / sums[0]
                about_mean = recentre(sums, -shift)[1:]
                partials[name] = Partial(
                    kind, (centre + shift * unit, unit, rows * columns, *about_mean)
                )
        return partials


def fill_for(request: Request, method: Method | str | None) -> experts.Fill:
    """What a buffer's spare rows must hold, to leave this statistic as it is."""
    if request.base in ("scale_inv_min", "scale_inv_max"):
        block = method.block if isinstance(method, Method) else None
        return 1 if not block or block[0] > MAX_BLOCK_SIDE else block[0]  # That is a whole column.
    kind, terms = request.definition.kind, request.definition.terms
    if request.base in ("min", "max") or any(_is_extreme(term) for term in terms):
        return 1
    return "mean" if kind in ("std", "kurtosis") else "zeros"


def _is_extreme(term: TermName) -> bool:
    return isinstance(term, Elementwise) and term.how in ("min", "max")


@dataclasses.dataclass(frozen=True)
class Harm(Statistics):
    """The sum of (gradient x error)^2, the error being what a recipe adds to the site's output."""

    name: str
    methods: tuple[tuple[str, Method], ...]  # of the activation and of the weight

    def measure(self, x: jax.Array, call: GemmCall, outcome: Outcome | None) -> jax.Array:
        forward = forward_call(call)
        operands = forward.gemm.operands(forward.inputs)
        rounded = {k: quantizing.rounded(forward, k, operands[k], m) for k, m in self.methods}
        exact, changed = (
            forward.gemm.multiply(
                {k: v.astype(jnp.float32) for k, v in each.items()}, forward.inputs
            )[0]
            for each in (operands, rounded)
        )
        error = forward.gemm.tensors["output"].completed(changed - exact)
        weighed = only_grouped_rows(error * x.astype(jnp.float32), self.geometry, call)
        return super().measure(weighed, call, None)

    def read(
        self, vector: np.ndarray, runs: int, layer: LayerId, step: int | None
    ) -> list[Measurement]:
        (norm,) = self.summarizer.read(vector).values()
        count = 0 if self.geometry.experts else runs * self.geometry.size
        return [Measurement({self.name: Partial("sum", (norm.value() ** 2,))}, count)]


@dataclasses.dataclass(frozen=True)
class Relay(Probe):
    """Passes on one of the state's `figures`. A negative one stands for none."""

    name: str

    size = 1  # pyright: ignore

    def measure(self, x: jax.Array, call: GemmCall, outcome: Outcome | None) -> jax.Array:
        return floats.bits(call.state.figures[self.name].astype(jnp.float32))[None]

    def merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return b

    def read(
        self, vector: np.ndarray, runs: int, layer: LayerId, step: int | None
    ) -> list[Measurement]:
        value = float(vector.view(np.float32)[0])
        return [] if value < 0 else [self._found(Partial("mean", (value, 1.0)), runs)]

    def _found(self, partial: Partial, runs: int) -> Measurement:
        """How many rows the experts got is not known here, so another probe's count prevails."""
        count = 1 if self.geometry.experts else runs * self.geometry.size
        return Measurement({self.name: partial}, count)


class Fallbacks(Relay):
    """Counts the runs of a GEMM that fell back. A step without any gets no record."""

    def measure(self, x: jax.Array, call: GemmCall, outcome: Outcome | None) -> jax.Array:
        return jnp.minimum(call.state.figures[self.name], 1)[None]

    def merge(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return a + b

    def read(
        self, vector: np.ndarray, runs: int, layer: LayerId, step: int | None
    ) -> list[Measurement]:
        return [self._found(Partial("sum", (float(vector[0]),)), runs)] if vector[0] else []


def forward_call(call: GemmCall) -> GemmCall:
    """The site's forward product, as it can be run again from one of its backward GEMMs."""
    inputs = lax.stop_gradient([x.value(call.known) for x in call.gemm.forward_inputs])
    return dataclasses.replace(call, gemm=call.gemm.forward(), inputs=inputs)


def only_grouped_rows(x: jax.Array, tensor: Tensor, call: GemmCall) -> jax.Array:
    offsets = call.gemm.offsets(call.inputs)
    return x if offsets is None else experts.without_spare_rows(x, tensor, offsets)
