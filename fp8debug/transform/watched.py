"""A traced call together with what a config does to it. Every public transform builds on this."""

import collections
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.config.rules import Config
from fp8debug.config.schedule import LAST_STEP
from fp8debug.ir.program import Program
from fp8debug.matmuls import finder, sites
from fp8debug.matmuls.geometry import COTANGENT, FORWARD
from fp8debug.matmuls.sites import Matmul
from fp8debug.numerics import shards
from fp8debug.numerics.recipes import TENSORS
from fp8debug.transform import rewrite, scaling, tap
from fp8debug.transform.snapshot import Entry, Layout
from fp8debug.transform.tap import Gates, Lane
from fp8debug.transform.treatment import Treated, Warn, treat

# For each site, an array for each of its tensors, with a leading axis for each loop.
PerSite = list[dict[str, jax.Array]]


def check_sites(matmuls: Sequence[Matmul], warn: Warn) -> None:
    """Refuses a function that has no site, and says which matmuls go unwatched."""
    skipped = sites.describe(matmuls).skipped
    if all(matmul.why_skipped for matmul in matmuls):
        raise ValueError(
            "Found no matmul of a weight. The parameters are looked for in argument params_argnum "
            "(the first, by default); pass closed-over ones as params=."
            + "".join(f"\n  skipped {matmul}" for matmul in skipped[:10])
        )
    for matmul in skipped:
        if matmul.reason not in finder.NEED_NO_WARNING:
            warn(f"Not watching or quantizing {matmul}.")


def checked_step(step: Any) -> Any:
    """None, a Python integer where the step is known, or a traced int32."""
    if step is None:
        return None
    if jnp.shape(step) or not jnp.issubdtype(jnp.result_type(step), jnp.integer):
        raise TypeError(f"step must be one integer, traced or not; got {step!r}.")
    if isinstance(step, jax.core.Tracer):
        return step.astype(jnp.int32)
    if not 0 <= int(step) <= LAST_STEP:
        raise ValueError(f"step must be from 0 to {LAST_STEP}, not {step}.")
    return int(step)


@dataclasses.dataclass(frozen=True, eq=False)
class Watched:
    program: Program
    matmuls: Sequence[Matmul]
    config: Config
    sites: Sequence[Treated]

    @classmethod
    def of(
        cls, program: Program, argnum: finder.Argnums, params: Any, config: Config, warn: Warn
    ) -> "Watched":
        matmuls = finder.find_matmuls(program, argnum, params, config.attention, audit=True)
        check_sites(matmuls, warn)
        watched = cls(program, matmuls, config, treat(matmuls, config, warn))
        for entry in watched.layout.entries:
            if names := dict(dict(entry.treatment.facts)[entry.tensor])["unavailable"]:
                warn(
                    f"{', '.join(names)} of the {entry.tensor} of {entry.layer!r} are unavailable: "
                    "the model quantizes it itself, or stores it without its original values."
                )
        return watched

    @property
    def inputs(self) -> list[Any]:
        """Closed-over values come first. They are inputs too, because they may be tracers."""
        return [*self.program.jaxpr.consts, *self.program.inputs]

    def gates(self, step: Any) -> Gates:
        probes = (p for site in self.sites for t in site.treatments for p in t.probes if p.logs)
        return {
            schedule: schedule.is_active(step)
            for schedule in dict.fromkeys(p.schedule for p in probes)
        }

    def _zeros(self, tensors: Any, dtype: Any, copies: int = 1) -> PerSite:
        zeros = lambda site, width: jnp.zeros((*site.choice.shape, copies * width), dtype)
        return rewrite.varying(
            [{t: zeros(site, w) for t in tensors if (w := site.width(t))} for site in self.sites]
        )

    def slots(self) -> PerSite:
        return self._zeros(COTANGENT.values(), jnp.float32, copies=2)

    def run(
        self,
        inputs: Sequence[Any],
        slots: PerSite | None,
        step: Any,
        gates: Gates,
        state: Any = None,
    ) -> tuple[list[Any], PerSite]:
        """The program's outputs and its forward words. With no slots there are no backward taps."""
        words = self._zeros(FORWARD, jnp.int32)
        lanes = {
            site.matmul.tap_path: Lane(
                words[i],
                slots[i] if slots else {},
                scaling.in_use(site, state, step),
                site.choice if len(site.treatments) > 1 else None,
                _positions(site),
            )
            for i, site in enumerate(self.sites)
            if any(t.methods or t.delayed for t in site.treatments)
            or any(gate is not False for gate in gates.values())
        }
        by_path = {site.matmul.tap_path: site for site in self.sites}
        step = None if step is None else jnp.asarray(step, jnp.int32)
        known = {} if any(site.matmul.audit for site in self.sites) else None
        on_site = lambda path, *rest: tap.run_site(by_path[path], step, gates, known, *rest)
        held = len(self.program.jaxpr.consts)
        jaxpr = compat.closed(self.program.jaxpr, list(inputs[:held]))
        outputs, lanes = rewrite.evaluate(jaxpr, inputs[held:], lanes, on_site, known)
        paths = zip(by_path, words, strict=True)
        return outputs, [lanes[path].words if path in lanes else blank for path, blank in paths]

    def words(self, forward: PerSite, cotangents: PerSite | None) -> PerSite:
        """All six tensors' words, equal on every shard of an enclosing `shard_map`."""
        backward = self._zeros(COTANGENT.values(), jnp.int32)
        if cotangents is not None:
            backward = jax.tree.map(tap.from_slot, cotangents)
        words = [a | b for a, b in zip(forward, backward, strict=True)]
        return lax.pmax(words, axes) if (axes := compat.manual_axes()) else words

    def pack(self, words: PerSite) -> jax.Array:
        """One vector, in the order of `layout`. Shards agree, so a maximum picks one's words."""
        parts = [
            shards.replicated(found[tensor].max(_shard_axes(site))).reshape(-1)
            for site, found in zip(self.sites, words, strict=True)
            for tensor in TENSORS
            if tensor in found
        ]
        return jnp.concatenate([jnp.zeros(1, jnp.int32), *parts])

    @cached_property
    def layout(self) -> Layout:
        entries, start = [], 1
        for site in self.sites:
            split = _shard_axes(site)
            runs = [i for i in site.matmul.iterations() if not any(i[axis] for axis in split)]
            starts = collections.defaultdict(lambda: collections.defaultdict(list))
            for tensor in TENSORS:
                width = site.width(tensor)
                for iteration in runs if width else ():
                    layer = site.matmul.layer(iteration), int(site.choice[iteration])
                    starts[layer][tensor].append(start)
                    start += width
            entries += [
                Entry(layer, tensor, site.treatments[choice], tuple(places))
                for (layer, choice), tensors in starts.items()
                for tensor, places in tensors.items()
                if tensor in dict(site.treatments[choice].facts)
            ]
        described = [dataclasses.asdict(site) for site in sites.describe(self.matmuls)]
        plain = jax.tree.map(lambda v: str(v) if isinstance(v, np.dtype) else v, described)
        return Layout(
            tuple(entries),
            {"config": repr(self.config), "sites": plain},
            bool(compat.manual_axes()),
        )


def any_open(gates: Gates) -> Any:
    if any(gate is True for gate in gates.values()):
        return True
    return functools.reduce(lambda a, b: a | b, gates.values(), False)


def _shard_axes(site: Treated) -> tuple[int, ...]:
    return tuple(axis for axis, loop in enumerate(site.matmul.loops) if loop.mesh_axes)


def _positions(site: Treated) -> np.ndarray | None:
    """Differs by site and scan iteration, but not by shard: replicas must round alike."""
    quantizers: Callable[[Any], Any] = lambda t: (method.quantizer for _, method in t.methods)
    if not any(getattr(q, "stochastic", False) for t in site.treatments for q in quantizers(t)):
        return None
    scans = [1 if loop.mesh_axes else loop.length for loop in site.matmul.loops]
    first = zlib.crc32(site.matmul.key.encode())
    numbers = (first + np.arange(math.prod(scans))).astype(np.uint32).view(np.int32)
    return np.broadcast_to(numbers.reshape(scans), site.choice.shape)
