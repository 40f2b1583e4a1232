"""What stands in place of a site: its own product, or an emulated one, with probes around it.

Forward probes leave as values. A backward probe sits in the derivative of an identity, and leaves
as the cotangent of a zero *slot*, so JAX stacks it over layers and never repeats or loses it, as
it would a callback inside a rematerialized or scanned layer.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.config.schedule import Schedule
from fp8debug.ir.dataflow import Values
from fp8debug.matmuls.audit import Audit, BackwardCast
from fp8debug.matmuls.geometry import COTANGENT, FORWARD
from fp8debug.numerics import rounding
from fp8debug.numerics.recipes import OPERANDS
from fp8debug.numerics.survey import Outcome
from fp8debug.transform import emulate
from fp8debug.transform.probes import Probe, Seen
from fp8debug.transform.rewrite import varying
from fp8debug.transform.treatment import Treated, Treatment
from pallas_kernels import floats

# Whether each schedule is active: a bool where that is known while tracing.
Gates = Mapping[Schedule, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lane:
    words: dict[str, jax.Array]  # the forward tensors' probes
    slots: dict[str, jax.Array]  # zeros, whose cotangents are the backward tensors' probes
    scales: dict[str, jax.Array]  # the delayed scales
    choice: Any  # which treatment this iteration has
    position: Any  # a number for the iteration, which seeds its stochastic rounding


def to_slot(words: jax.Array) -> jax.Array:
    """Cotangents are floats, and get added to zeros. Halves of words come through that intact."""
    return jnp.concatenate([words >> 16, words & 0xFFFF], axis=-1).astype(jnp.float32)


def from_slot(slot: jax.Array) -> jax.Array:
    high, low = jnp.split(slot.astype(jnp.int32), 2, axis=-1)
    return (high << 16) | low


def run_site(
    site: Treated, step: Any, gates: Gates, known: Values | None, inputs: list[Any], lane: Lane
) -> tuple[list[Any], Lane]:
    def run(treatment: Treatment, inputs: list[Any], lane: Lane) -> tuple[list[Any], Lane]:
        taps = _Taps(site, treatment, step, gates, lane)
        audit = site.matmul.audit
        y, words = (
            _audited(taps, audit, inputs, dict(known or {})) if audit else _plain(taps, inputs)
        )
        return [y], dataclasses.replace(lane, words=lane.words | words)

    branches = [functools.partial(run, treatment) for treatment in site.treatments]
    return (
        lax.switch(lane.choice, branches, inputs, lane)
        if branches[1:]
        else branches[0](inputs, lane)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Probing:
    """The probes of one tensor. `gates` holds those that are known; the rest arrive traced."""

    probes: tuple[Probe, ...]
    gates: tuple[bool | None, ...]
    width: int
    multiply: Any
    backward_cast: BackwardCast | None

    def words(self, x: jax.Array, seen: Seen, traced_gates: Any) -> jax.Array:
        x, seen = lax.stop_gradient((x, seen))
        if self.backward_cast:
            seen = dataclasses.replace(seen, outcome=self.backward_cast.outcome(seen.operands, x))
        parts = []
        for probe, known, traced in zip(self.probes, self.gates, traced_gates, strict=True):

            def measure(probe: Probe = probe) -> jax.Array:
                vector = probe.measure(probe.geometry.completed(x), seen, self.multiply)
                return varying(jnp.pad(vector, (1, 0), constant_values=1))

            skip = lambda probe=probe: varying(jnp.zeros(1 + probe.size, jnp.int32))
            parts.append(
                lax.cond(traced, measure, skip) if known is None else (skip, measure)[known]()
            )
        spare = self.width - sum(part.size for part in parts)
        return jnp.concatenate([*parts, varying(jnp.zeros(spare, jnp.int32))])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(probing: _Probing, x: jax.Array, slot: jax.Array, seen: Seen, gates: Any) -> jax.Array:
    return x


_tap.defvjp(
    lambda probing, x, slot, seen, gates: (x, (seen, gates)),
    lambda probing, saved, g: (g, to_slot(probing.words(g, *saved)), None, None),
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Taps:
    """The probes of one layer, for one call."""

    site: Treated
    treatment: Treatment
    step: Any
    gates: Gates
    lane: Lane

    def multiply(self, x: jax.Array, w: jax.Array, *others: Any) -> jax.Array:
        matmul = self.site.matmul
        return compat.bind(matmul.eqn, [*((x, w) if matmul.side else (w, x)), *others])[0]

    @functools.cached_property
    def settings(self) -> dict[str, jax.Array]:
        seed = _seed(self.treatment.seed, self.lane.position, self.step)
        return {name: rounding.settings(self.lane.scales.get(name), seed) for name in OPERANDS}

    def _probing(self, tensor: str, cast: Any = None) -> tuple[_Probing, list[Any]]:
        probes = self.treatment.probes_of(tensor)
        on = [self.gates[probe.schedule] if probe.logs else True for probe in probes]
        known = tuple(gate if isinstance(gate, bool) else None for gate in on)
        probing = _Probing(tuple(probes), known, self.site.width(tensor), self.multiply, cast)
        return probing, [None if isinstance(gate, bool) else gate for gate in on]

    def words(self, tensor: str, value: jax.Array, outcome: Outcome | None = None) -> jax.Array:
        probing, gates = self._probing(tensor)
        return probing.words(value, Seen(self.step, self.settings, (), outcome), gates)

    def tapped(self, tensor: str, value: Any, operands: Any = (), cast: Any = None) -> jax.Array:
        """`value` as it is, with the probes of its cotangent in its derivative."""
        cotangent = COTANGENT[tensor]
        if cotangent not in self.lane.slots or not jnp.issubdtype(value.dtype, jnp.floating):
            return value
        probing, gates = self._probing(cotangent, cast)
        if all(gate is False for gate in probing.gates):
            return value
        if not (cast or any(probe.needs_operands for probe in probing.probes)):
            operands = ()
        seen = Seen(self.step, self.settings, lax.stop_gradient(tuple(operands)))
        return _tap(probing, value, self.lane.slots[cotangent], seen, gates)


def _plain(taps: _Taps, inputs: list[Any]) -> tuple[jax.Array, dict[str, jax.Array]]:
    matmul, methods = taps.site.matmul, dict(taps.treatment.methods)
    x, w, others = inputs[1 - matmul.side], inputs[matmul.side], tuple(inputs[2:])
    operands = taps.tapped("activation", x), taps.tapped("weight", w)
    if methods:
        is_dot = matmul.eqn.primitive.name == "dot_general"
        emulation = emulate.Emulation(taps.multiply, methods, taps.site.tensors, is_dot)
        y = emulate.product(emulation, *operands, others, taps.settings)
    else:
        y = taps.multiply(*operands, *others)
    values: dict[str, Any] = dict(zip(FORWARD, (x, w, y), strict=True))
    words = {tensor: taps.words(tensor, values[tensor]) for tensor in taps.lane.words}
    return taps.tapped("output", y, (x, w, *others)), words


def _audited(
    taps: _Taps, audit: Audit, inputs: list[Any], known: Values
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The program's own equation runs untouched, and its casts are looked up beside it."""
    tapped = list(inputs)
    for tensor, position in audit.originals.items():
        tapped[position] = taps.tapped(tensor, tapped[position])
    (y,) = compat.bind(audit.eqn, tapped)
    seen = {tensor: audit.seen(tensor, known) for tensor in ("activation", "weight")}
    if (
        "output" in taps.lane.words
        and "output" not in audit.unavailable
        and audit.others is not None
    ):
        restored = [outcome.restored if outcome else x for x, outcome in seen.values()]
        wide = [x.astype(jnp.float32) for x in restored]
        others = [node.value(known) for node in audit.others]
        seen["output"] = taps.multiply(*wide, *others), None
    seen.setdefault("output", (y, None))
    words = {tensor: taps.words(tensor, *seen[tensor]) for tensor in taps.lane.words}
    return taps.tapped("output", y, inputs, audit.gradient), words


def _seed(seed: int, position: Any, step: Any) -> Any:
    if position is None:
        return None
    base = floats.mix(jnp.asarray(position) + np.uint32(seed * 0x9E3779B1 % 2**32).view(np.int32))
    return base if step is None else floats.mix(base + step)
