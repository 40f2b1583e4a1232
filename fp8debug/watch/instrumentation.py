"""What a config does to a program's GEMMs, as a rule. Every public transform builds on this."""

import collections
import dataclasses
import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.compat import Arrays
from fp8debug.config.rules import Config, phases_of
from fp8debug.config.schedule import Phases
from fp8debug.messages import plural
from fp8debug.numerics import shards
from fp8debug.numerics.recipes import TENSORS
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import BACKWARD_PASS, Path
from fp8debug.program.ir.dtypes import varying
from fp8debug.program.ir.expressions import Known
from fp8debug.program.matmuls import sites
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.inventory import Matmuls
from fp8debug.program.matmuls.sites import Warn
from fp8debug.program.rewrite import Replacing, Step, rewrite
from fp8debug.watch import scaling
from fp8debug.watch.scaling import Scaling
from fp8debug.watch.snapshot import DISAGREE, Entry, Part, SnapshotLayout
from fp8debug.watch.stages import GemmCall, State, Words
from fp8debug.watch.steps import Gates, low_bits
from fp8debug.watch.treatment import Treated, Treatment, treat
from pallas_kernels import floats
from pallas_kernels.compat import usual_promotion

T = TypeVar("T")
# For each GEMM, an array for each of its tensors, with a leading axis for each loop.
Measured = Mapping[Path, Words]
Figures = Mapping[Path, dict[str, jax.Array]]  # likewise, for each statistic that is relayed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lane:
    """What the containers carry to one GEMM, and back."""

    words: Words
    scales: dict[str, jax.Array]  # the delayed ones
    choice: np.ndarray | jax.Array | None  # which treatment this iteration has
    position: np.ndarray | None  # a number for the iteration, which seeds its stochastic rounding
    fitted_index: np.ndarray | None  # the iteration's place among a treatment's fitted recipes
    figures: dict[str, jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Instrumentation:
    matmuls: Matmuls
    config: Config
    treated: Sequence[Treated]

    @classmethod
    def of(cls, matmuls: Matmuls, config: Config, warn: Warn) -> "Instrumentation":
        sites.check(matmuls, warn, config.strict)
        watched = cls(matmuls, config, treat(matmuls.watchable, config, warn))
        if missing := [entry for entry in watched.layout.entries if entry.facts.unavailable]:
            first, others = missing[0], len(missing) - 1
            more = f", and statistics of {others} other {plural('tensor', others)}" * bool(others)
            warn(
                f"Cannot give {', '.join(first.facts.unavailable)} of the {first.facts.tensor} of "
                f"{str(first.layer)!r}{more}: the program never holds the values, or quantizes "
                "them in a way that cannot be followed. Each record lists its own as .unavailable."
            )
        return watched

    @property
    def treatments(self) -> list[Treatment]:
        return [treatment for each in self.treated for treatment in each.treatments]

    @functools.cached_property
    def phases(self) -> Phases:
        return phases_of(self.config)

    def phase(self, step: jax.Array | None) -> int | jax.Array:
        return self.phases.at(None if step is None else jnp.asarray(step))

    def of_pass(self, at: Path) -> list[Treated]:
        """The GEMMs of the jaxpr that holds `at`: a backward pass may be one of its own."""
        is_late = lambda path: path[:1] == (BACKWARD_PASS,)
        return [each for each in self.treated if is_late(each.gemm.path) == is_late(at)]

    @usual_promotion()
    def run(
        self,
        call: Call,
        step: jax.Array | None,
        gates: Gates,
        state: Scaling | None = None,
        figures: Figures | None = None,
    ) -> tuple[Arrays, Measured]:
        """The outputs and the words of the program, or of a part of it."""
        is_logged = any(gate is not False for gate in gates.values())

        def is_active(treatment: Treatment) -> bool:
            probes = (probe for probe in treatment.measuring.probes if is_logged or not probe.logs)
            return bool(treatment.quantizing.methods) or any(probes)

        own = self.of_pass(call.at)
        active = {each.gemm.path: each for each in own if any(map(is_active, each.treatments))}
        phase, figures = self.phase(step), figures or {}
        lanes = {
            at: lane_of(t, state, step, phase, figures.get(at, {})) for at, t in active.items()
        }

        def replace(at: Step[Lane], inputs: Arrays) -> Arrays:
            outputs, at.lane = treated(active[at.path], inputs, at.lane, step, gates, at.known)
            return outputs

        gemms = [each.gemm for each in active.values()]
        looks_back = any(
            g.audit or g.forward_inputs or (g.site.weight and g.site.weight.picks) for g in gemms
        )
        rule = Replacing(replace, active, self.matmuls.expressions if looks_back else None)
        outputs, lanes = rewrite(call, rule, lanes)
        return outputs, {path: lane.words for path, lane in lanes.items()}

    def completed(self, measured: Measured) -> Measured:
        """Every GEMM's words, equal on all shards of an enclosing `shard_map`."""
        if axes := compat.manual_axes():
            measured = jax.tree.map_with_path(functools.partial(_of_all_shards, axes), measured)
        return {
            each.gemm.path: measured.get(each.gemm.path) or _blank(each) for each in self.treated
        }

    def pack(self, measured: Measured, members: jax.Array) -> jax.Array:
        """One vector, in the order of `layout`. Shards agree, so a maximum picks one's words."""
        parts = [
            shards.replicated(measured[each.gemm.path][tensor].max(_agreeing_loops(each))).reshape(
                -1
            )
            for each in self.treated
            for tensor in each.widths
        ]
        extents = [jnp.asarray(extent, jnp.int32)[None] for extent in self.layout.extents]
        return jnp.concatenate([members, *parts, *extents])

    @functools.cached_property
    def weight_inputs(self) -> list[int]:
        weights = (each.gemm.site.weight for each in self.treated if "weight" in each.widths)
        return sorted({index for weight in weights if weight for index in weight.inputs})

    @functools.cached_property
    def layout(self) -> SnapshotLayout:
        parts = collections.defaultdict(list)
        members = {index: place for place, index in enumerate(self.weight_inputs, 1)}
        start = 1 + len(members)
        for each in self.treated:
            gemm, merged = each.gemm, _agreeing_loops(each)
            runs = [i for i in gemm.iterations() if not any(i[axis] for axis in merged)]
            inputs = gemm.site.weight.inputs if gemm.site.weight else ()
            own_members = tuple(members[i] for i in sorted(inputs) if i in members)
            for tensor, width in each.widths.items():
                for iteration in runs:
                    matrix = tuple(gemm.at(iteration).get(p) for p in sorted(gemm.site.stack_loops))
                    for phase, choice in enumerate(each.choice):
                        treatment = each.treatments[choice[iteration]]
                        facts = next((f for f in treatment.facts if f.tensor == tensor), None)
                        if facts and gemm.is_first_shard(iteration):
                            own = tuple(treatment.measuring.of(tensor))
                            part = Part(start, own, matrix, own_members)
                            parts[gemm.site.path, gemm.id(iteration), facts, phase].append(part)
                    start += width
        layers = {key: i for i, key in enumerate(dict.fromkeys(key[:2] for key in parts))}
        order = sorted(parts, key=lambda k: (k[0], layers[k[:2]], TENSORS.index(k[2].tensor)))
        entries = tuple(Entry(key[1], key[2], tuple(parts[key]), key[3]) for key in order)
        probes = (probe for each in self.treatments for probe in each.measuring.probes)
        sizes = (n for probe in probes for n in probe.geometry.shape)
        extents = tuple(dict.fromkeys(filter(jax.export.is_symbolic_dim, sizes)))
        size, is_mapped = start + len(extents), bool(compat.manual_axes())
        return SnapshotLayout(entries, size, extents, self._context(), is_mapped, self.phases)

    def _context(self) -> dict[str, object]:
        found = sites.describe(self.matmuls)
        described = [dataclasses.asdict(site) for site in found]
        return {
            "config": repr(self.config),
            "sites": jax.tree.map(lambda v: str(v) if isinstance(v, np.dtype) else v, described),
            "skipped": [dataclasses.asdict(matmul) for matmul in found.skipped],
            "coverage": found.coverage,
        }


def _of_all_shards(
    axes: tuple[str, ...], path: jax.tree_util.KeyPath, words: jax.Array
) -> jax.Array:
    """`pmap` is taken to copy the weights. If they differ, the host is told that it did not."""
    largest = lax.pmax(words, axes)
    if path[-1] != jax.tree_util.DictKey("weight") or not compat.pmap_axes():
        return largest
    return jnp.where((largest == lax.pmin(words, axes)).all(), largest, DISAGREE)


def _blank(each: Treated) -> Words:
    return {t: jnp.zeros((*each.shape, n), jnp.int32) for t, n in each.widths.items()}


def treated(
    each: Treated, inputs: Arrays, lane: Lane, step: jax.Array | None, gates: Gates, known: Known
) -> tuple[Arrays, Lane]:
    """One run of a GEMM, under the treatment that its lane chooses."""
    traced = None if step is None else jnp.asarray(step)

    def under(treatment: Treatment, inputs: Arrays, lane: Lane) -> tuple[Arrays, Lane]:
        step, opened, own = _here((traced, list(gates.values()), lane))
        seed = _seed(treatment, own.position, step, each.gemm, inputs)
        now = dict(zip(gates, opened, strict=True))
        state = State(step, now, seed, own.scales, own.words, own.fitted_index, own.figures)
        product = treatment.run(GemmCall(each.gemm, inputs, state, known))
        return product.outputs, dataclasses.replace(lane, words=_like(product.words, lane.words))

    branches = [functools.partial(under, treatment) for treatment in each.treatments]
    chosen = functools.partial(lax.switch, lane.choice, branches)
    return (chosen if branches[1:] else branches[0])(inputs, lane)


def lane_of(
    each: Treated,
    state: Scaling | None,
    step: jax.Array | None,
    phase: int | jax.Array,
    figures: dict[str, jax.Array],
) -> Lane:
    choice = each.chosen(phase) if len(each.treatments) > 1 else None
    places = np.arange(math.prod(each.shape), dtype=np.int32).reshape(each.shape)
    index = places if any(treatment.fitted for treatment in each.treatments) else None
    scales = scaling.in_use(each, state, low_bits(step))
    return Lane(varying(_blank(each)), scales, choice, _positions(each), index, figures)


def _here(tree: T) -> T:
    """Small arrays from outside, typed for the current mesh, whose axes `auto_axes` may change."""
    mesh = jax.sharding.get_abstract_mesh()

    def retyped(x: jax.Array) -> jax.Array:
        own = jax.typeof(x).sharding.mesh
        is_foreign = not (own.empty or mesh.empty or own == mesh or mesh.manual_axes)
        return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P())) if is_foreign else x

    return jax.tree.map(lambda x: retyped(x) if isinstance(x, jax.Array) else x, tree)


def _like(words: Words, earlier: Words) -> Words:
    """The inverse of `_here`."""

    def retyped(x: jax.Array, like: jax.Array) -> jax.Array:
        own, sharding = jax.typeof(x).sharding, jax.typeof(like).sharding
        is_same = own.mesh == sharding.mesh or sharding.mesh.empty or own.mesh.manual_axes
        return x if is_same else jax.sharding.reshard(x, sharding)

    return jax.tree.map(retyped, words, earlier)


def _agreeing_loops(each: Treated) -> tuple[int, ...]:
    """The `shard_map`s whose shards all hold the words of one whole tensor."""
    stages = each.gemm.site.stage_axes
    return tuple(
        i
        for i, loop in enumerate(each.gemm.loops)
        if loop.mesh and not stages & dict(loop.mesh).keys()
    )


def _positions(each: Treated) -> np.ndarray | None:
    """Differs by site and scan iteration, but not by shard: replicas must round alike."""
    if not any(treatment.is_stochastic for treatment in each.treatments):
        return None
    scans = [1 if loop.mesh else loop.length for loop in each.gemm.loops]
    first = zlib.crc32(each.gemm.site.key.encode())
    numbers = (first + np.arange(math.prod(scans))).astype(np.uint32).view(np.int32)
    return np.broadcast_to(numbers.reshape(scans), each.shape)


def _seed(
    treatment: Treatment,
    position: np.ndarray | None,
    step: jax.Array | None,
    gemm: Gemm,
    inputs: Arrays,
) -> jax.Array | None:
    """Only a gradient is rounded at random. Without a step, its own values tell calls apart."""
    if not treatment.is_stochastic or "gradient" not in gemm.sides:
        return None
    own = np.uint32(treatment.seed * 0x9E3779B1 % 2**32).view(np.int32)
    call = _digest(gemm, gemm.operands(inputs)["gradient"]) if step is None else low_bits(step)
    return floats.mix(floats.mix(jnp.asarray(position) + own) + jnp.asarray(call))


def _digest(gemm: Gemm, gradient: jax.Array) -> jax.Array:
    """The same in any layout and on every shard, so that both backward GEMMs round alike."""
    tensor = gemm.tensors["gradient"]
    values = tensor.completed(lax.stop_gradient(gradient)).astype(jnp.float32)
    total = floats.mix(floats.bits(values)).sum(dtype=jnp.int32)
    return lax.psum(total, axes) if (axes := sum(tensor.view.meshes, ())) else total
