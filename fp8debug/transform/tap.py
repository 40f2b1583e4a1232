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
from fp8debug.numerics import rounding
from fp8debug.numerics.recipes import OPERANDS
from fp8debug.transform import emulate
from fp8debug.transform.geometry import COTANGENT, FORWARD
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


def run_site(site: Treated, step: Any, gates: Gates, inputs: list[Any], lane: Lane):
    branches = [functools.partial(_run, site, t, step, gates) for t in site.treatments]
    if len(branches) == 1:
        return branches[0](inputs, lane)
    return lax.switch(lane.choice, branches, inputs, lane)


@dataclasses.dataclass(frozen=True, eq=False)
class _Probing:
    """The probes of one tensor. `gates` holds those that are known; the rest arrive traced."""

    probes: tuple[Probe, ...]
    gates: tuple[bool | None, ...]
    width: int
    multiply: Any

    def words(self, x: jax.Array, seen: Seen, traced_gates: Any) -> jax.Array:
        x, seen = lax.stop_gradient((x, seen))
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


def _run(
    site: Treated, treatment: Treatment, step: Any, gates: Gates, inputs: list[Any], lane: Lane
):
    matmul = site.matmul

    def multiply(x: jax.Array, w: jax.Array, *others: Any) -> jax.Array:
        return compat.bind(matmul.eqn, [*((x, w) if matmul.side else (w, x)), *others])[0]

    x, w, others = inputs[1 - matmul.side], inputs[matmul.side], tuple(inputs[2:])
    seed = _seed(treatment.seed, lane.position, step)
    settings = {name: rounding.settings(lane.scales.get(name), seed) for name in OPERANDS}

    def probing(tensor: str) -> tuple[_Probing, Seen, list[Any]]:
        probes = treatment.probes_of(tensor)
        on = [gates[probe.schedule] if probe.logs else True for probe in probes]
        known = tuple(gate if isinstance(gate, bool) else None for gate in on)
        operands = (x, w, *others) if any(probe.needs_operands for probe in probes) else ()
        return (
            _Probing(tuple(probes), known, site.width(tensor), multiply),
            Seen(step, settings, lax.stop_gradient(operands)),
            [gate if k is None else None for gate, k in zip(on, known, strict=True)],
        )

    def tapped(tensor: str, value: jax.Array) -> jax.Array:
        cotangent = COTANGENT[tensor]
        if cotangent not in lane.slots or not jnp.issubdtype(value.dtype, jnp.floating):
            return value
        probes, seen, traced = probing(cotangent)
        if all(gate is False for gate in probes.gates):
            return value
        return _tap(probes, value, lane.slots[cotangent], seen, traced)

    operands = tapped("activation", x), tapped("weight", w)
    if treatment.methods:
        is_dot = matmul.eqn.primitive.name == "dot_general"
        emulation = emulate.Emulation(multiply, dict(treatment.methods), site.tensors, is_dot)
        y = emulate.product(emulation, *operands, others, settings)
    else:
        y = multiply(*operands, *others)
    words = {}
    for tensor, value in zip(FORWARD, (x, w, y), strict=True):
        if tensor in lane.words:
            probes, seen, traced = probing(tensor)
            words[tensor] = probes.words(value, seen, traced)
    return [tapped("output", y)], dataclasses.replace(lane, words=words)


def _seed(seed: int, position: Any, step: Any) -> Any:
    if position is None:
        return None
    base = floats.mix(position + np.uint32(seed * 0x9E3779B1 % 2**32).view(np.int32))
    return base if step is None else floats.mix(base + step)
