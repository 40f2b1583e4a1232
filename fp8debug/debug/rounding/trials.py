"""Runs the reference with any set of the program's roundings switched on. It compiles once."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug.compat import Arrays
from fp8debug.debug.rounding import errors, limits
from fp8debug.debug.rounding.errors import Metric, Target
from fp8debug.debug.rounding.reference import Reference
from fp8debug.debug.rounding.reruns import Rerun, compiled, imitated
from fp8debug.debug.rounding.suspects import Suspect, Switch, find_suspects
from fp8debug.messages import percent
from fp8debug.program.call import Call
from fp8debug.program.ir import primitives, retype
from fp8debug.program.ir.containers import Lanes, Path
from fp8debug.program.ir.dtypes import canonical
from fp8debug.program.ir.precision import bind_on, is_coarse, spacings
from fp8debug.program.processes import in_step, on_host
from fp8debug.program.rewrite import Step, rewrite

Alter = Callable[[jax.Array], jax.Array]
Span = tuple[float, float]
_EVERY_SIZE = 0.0, math.inf


class _Settings(NamedTuple):
    """What differs between the runs of the one compiled program."""

    flags: np.ndarray  # for each switch
    sizes: np.ndarray  # a `Span`
    is_held: np.bool_  # to the choices in the lanes
    lean: np.int32  # as for `nudged`


class Trials:
    """`errors` has an entry for each target, then for each line that makes choices.

    The switch of an operand moves it by half a step, unless `alterations` has another change.
    `spared` operations have no switch, and nor have the `arguments` that are named None.
    """

    def __init__(
        self,
        call: Call,
        targets: Sequence[Target],
        spared: Collection[Path],
        arguments: Sequence[str | None],
        alterations: Mapping[Switch, Alter],
        on_run: Callable[[], None],
        metric: Metric | None = None,
    ) -> None:
        self.metric = metric
        self.call, self.targets, self.alterations, self.on_run = call, targets, alterations, on_run
        graph, avals, results = call.graph, call.jaxpr.out_avals, call.graph.results
        # What the targets are made from, and what steers the program.
        self.relevant = graph.upstream(s for target in targets for s in results[target.output])
        self.relevant |= graph.upstream(graph.sinks.difference(*results))
        self.reference = Reference.of(call, self.relevant)
        self.wide, choices = self.reference.dtype, self.reference.choices
        self._suspected, self._arguments = self.relevant.difference(spared), arguments
        self.suspects = self.suspects_but(())
        switches = [*(s for suspect in self.suspects for s in suspect.switches), *alterations]
        self.slots = {switch: i for i, switch in enumerate(dict.fromkeys(switches))}
        self.names = [*(target.name for target in targets), *choices.by_line]
        sources = [*(results[target.output] for target in targets), *choices.by_line.values()]
        spacing = spacings(graph)
        # For each name, that of the narrowest float that it went through.
        self.eps = np.array([max((spacing.get(p, 0.0) for p in s), default=0.0) for s in sources])
        own = list(map(errors.limit_of, targets, (avals[t.output] for t in targets), self.eps))
        # A gradient has met each choice twice.
        loose = [
            choices.ordinary_error(results[target.output]) * (2 if target.is_gradient else 1)
            for target in targets
        ]
        self.limits = np.append(
            np.maximum(own, loose), [limits.CHANGED_CHOICES] * len(choices.by_line)
        )
        if metric:
            self.limits[: len(targets)] = metric.limit
        self.known: dict[frozenset[Switch], np.ndarray] = {}
        self._inputs = [canonical(array) for array in self.call.inputs]
        self._run = compiled(self._switched, call.graph)
        self._changed = compiled(choices.changed, call.graph)
        # Layers are alike, so a program for each kind of target compiles only a few shapes.
        self._distance = functools.cache(
            lambda role, decay: compiled(
                functools.partial(errors.distance, role, decay), call.graph
            )
        )

    def suspects_but(self, paths: Collection[Path]) -> list[Suspect]:
        among = self._suspected.difference(paths)
        return find_suspects(self.call.graph, among, self.wide, self._arguments)

    @property
    def as_written(self) -> list[Switch]:
        """The switches of the roundings that the call itself does."""
        return [switch for s in self.suspects if s.sort != "stored" for switch in s.switches]

    def amount(self, error: float) -> str:
        return f"{error:.3g}" if self.metric else percent(error)

    def errors(self, on: Iterable[Switch]) -> np.ndarray:
        """What these roundings cost together, against a run with none."""
        if not (on := frozenset(on)):
            return np.zeros(len(self.names))
        if on not in self.known:
            self.known[on] = self.errors_within(on, _EVERY_SIZE)
        return self.known[on]

    def errors_leaning(self, on: Collection[Switch]) -> np.ndarray:
        """The worse of all operands moved up and all moved down: like values round alike."""
        return np.maximum(*(self.errors_within(on, _EVERY_SIZE, lean) for lean in (-1, 1)))

    def errors_within(self, on: Collection[Switch], sizes: Span, lean: int = 0) -> np.ndarray:
        """The same, but that float16 rounds only the values whose magnitudes are in `sizes`."""
        with self.reference.context():
            tested = self._outputs(on, sizes, self._exact[1], is_held=True, lean=lean)
            return self._errors(tested, self._exact)

    def errors_of(self, tested: Arrays, reference: Arrays) -> np.ndarray:
        """For each target, the error of another program's."""
        with self.reference.context():
            exact, lanes = self._exact
            alike = lambda xs: [retype.cast(x, y.dtype) for x, y in zip(xs, exact, strict=True)]
            found = self._errors((alike(tested), lanes), (alike(reference), lanes))
        return found[: len(self.targets)]

    def _errors(self, tested: tuple[Arrays, Lanes], reference: tuple[Arrays, Lanes]) -> np.ndarray:
        if self.metric:  # It has the last word, on the choices too.
            harm = np.full(len(self.targets), self.metric(tested[0], reference[0]))
            return np.pad(harm, (0, len(self.names) - len(harm)))

        def distance(target: Target, got: jax.Array, exact: jax.Array) -> jax.Array:
            old = None if target.old is None else self._inputs[target.old]
            return in_step([self._distance(target.role, target.decay)(got, exact, old)])[0]

        distances = on_host(list(map(distance, self.targets, tested[0], reference[0])))
        changed = on_host(self._changed(tested[1], reference[1])) if reference[1] else []
        return np.append(errors.relative(self.targets, distances), changed)

    def outputs(self, on: Collection[Switch]) -> tuple[Arrays, Arrays]:
        """The targets with these roundings, and in the reference."""
        with self.reference.context():
            reference, lanes = self._exact
            return self._outputs(on, _EVERY_SIZE, lanes, is_held=True)[0], reference

    @property
    def exact(self) -> Arrays:
        """The targets with no rounding."""
        with self.reference.context():
            return self._exact[0]

    @functools.cached_property
    def _exact(self) -> tuple[Arrays, Lanes]:
        lanes = jax.device_put(self.reference.choices.blank())
        return self._outputs((), _EVERY_SIZE, lanes, is_held=False)

    def _outputs(
        self, on: Collection[Switch], sizes: Span, lanes: Lanes, is_held: bool, lean: int = 0
    ) -> tuple[Arrays, Lanes]:
        self.on_run()
        flags = np.zeros(len(self.slots), bool)
        flags[[self.slots[switch] for switch in on]] = True
        settings = _Settings(flags, np.array(sizes, np.float32), np.bool_(is_held), np.int32(lean))
        return self._run(self.call.jaxpr.consts, self._inputs, settings, lanes)

    def _switched(
        self, consts: Arrays, inputs: Arrays, settings: _Settings, lanes: Lanes
    ) -> tuple[Arrays, Lanes]:
        flags, (least, most), is_held, lean = settings
        device = self.call.graph.device

        def either(switch: Switch, on: jax.Array, off: jax.Array) -> jax.Array:
            return jnp.where(flags[self.slots[switch]], on.astype(off.dtype), off)

        def apply(step: Step[jax.Array | None], inputs: Arrays) -> Arrays:
            inputs, path, eqn = list(inputs), step.path, step.eqn
            for i, atom in enumerate(eqn.invars):
                if (switch := Switch(path, i)) in self.slots:
                    nudge = functools.partial(nudged, dtype=atom.aval.dtype, lean=lean)
                    altered = self.alterations.get(switch, nudge)(inputs[i])
                    inputs[i] = either(switch, altered, inputs[i])
            outputs = self.reference.apply(step, inputs, is_held)
            if (switch := Switch(path)) not in self.slots:
                return outputs
            exact, dtype = outputs[0], eqn.outvars[0].aval.dtype
            accumulates = eqn.primitive.name in primitives.ACCUMULATIONS
            if accumulates or imitated(eqn) or is_coarse(eqn, device):
                rounded = bind_on(device, eqn, retype.as_traced(inputs, eqn.invars))[0]
            else:
                rounded = _rounded(exact, dtype)
            if dtype == jnp.float16:
                is_spared = (abs(exact) < least) | (abs(exact) > most)
                rounded = jnp.where(is_spared, exact, rounded.astype(exact.dtype))
            return [either(switch, rounded, exact)]

        call = self.call.with_values(inputs, consts)
        outputs, lanes = rewrite(call, Rerun(apply, self.wide), lanes)
        return [outputs[target.output] for target in self.targets], lanes


def _rounded(array: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == jnp.bfloat16:  # The same as the cast, and twice as quick to compile.
        return lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7)
    return array.astype(dtype)


def nudged(array: jax.Array, dtype: np.dtype, lean: np.int32) -> jax.Array:
    """Float32 values of a 16-bit `dtype`, each moved up or down by the most that its cast could.

    They go up if `lean` is 1, down if it is -1, and either way at random if it is 0.
    What was evidently exact stays: zeros, powers of two, masks, and tables of small counts.
    """
    array = jnp.asarray(array, jnp.float32)
    eps, size = float(jnp.finfo(dtype).eps), abs(array)
    pattern = lax.bitcast_convert_type(array, jnp.uint32)
    binade = lax.bitcast_convert_type(pattern & np.uint32(0x7F800000), jnp.float32)
    counts = ((array == jnp.round(array)) & (size <= 2 / eps)).all()
    counts &= (array.size == 1) | (size <= 1).any()
    is_exact = counts | (size == binade) | (array <= -limits.MASK)
    # A hash of each element's place, so that every use of the array sees the same one.
    noise = lax.iota(jnp.uint32, math.prod(array.shape)).reshape(array.shape) + (pattern >> 13)
    for multiplier in (0x9E3779B1, 0x85EBCA6B):
        noise = (noise ^ (noise >> 15)) * np.uint32(multiplier)
    step = jnp.where(jnp.where(lean == 0, noise >> 31 == 0, lean > 0), binade, -binade) * (eps / 2)
    return jnp.where(is_exact, array, array + step)
