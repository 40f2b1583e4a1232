"""A quantizer that is wrong, not only coarse: it leans one way, or is not undone as it was done."""

import collections
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from fp8debug.debug.chains import AFFINE, Seen
from fp8debug.debug.cures.edits import Restore, RoundToNearest, Unquantize
from fp8debug.debug.cures.ladders import Candidate
from fp8debug.debug.cures.positions import positions_of
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, Explained, Verdict, worst_of
from fp8debug.debug.diagnosis.proposals import Curable
from fp8debug.debug.diagnosis.readings import ChainGauge, Readings
from fp8debug.debug.quantizers import ROUNDS, RoundTrip, find_quantizers
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.numerics.measures import finite, relative_error
from fp8debug.program.call import Call
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.primitives import CLIPS

_CURES = {
    "truncation": (RoundToNearest, "Round to the nearest code."),
    "scale_mismatch": (Restore, "Undo the scale and the zero point as they were applied."),
}


def check(call: Call) -> Check:
    found = list(find_quantizers(call))
    gauge = lambda read, quantizer: ChainGauge(quantizer.chain, functools.partial(read, quantizer))
    leaning = {each: gauge(_read_lean, each) for each in found if _may_lean(each)}
    returning = {each: gauge(_read_return, each) for each in found if each.undoing}

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Verdict]:
        alike = collections.defaultdict[tuple[str, str | None], dict[RoundTrip, Finding]](dict)
        for gauges, judged in (leaning, _truncation), (returning, _mismatch):
            for each, gauge in gauges.items() if earlier.is_finite else ():
                faults = filter(None, (judged(call, each, *map(float, r)) for r in readings[gauge]))
                fault = max(faults, key=lambda finding: finding.size or 0, default=None)
                if fault and earlier.explained.isdisjoint(node.path for node in each.chain):
                    alike[fault.kind, fault.source][each] = fault
                    yield Explained({node.path for node in each.chain})
        for (kind, _), faults in alike.items():
            at = positions_of(call.graph, (each.rounding.path for each in faults))
            edit, change = _CURES[kind]
            ideal = (Unquantize(at), Restore(at)) if edit is Restore else (Unquantize(at),)
            yield Curable(worst_of(faults.values()), [Candidate(change, (edit(at),))], ideal)

    return Check(judge, [*leaning.values(), *returning.values()], order=38)


def _may_lean(quantizer: RoundTrip) -> bool:
    """A cast to a float rounds to nearest. A floor is fair if half a step is added back later."""
    rounding, way_out = quantizer.rounding, quantizer.way_out
    is_directed = rounding.name in ROUNDS - {"round"} or (
        rounding.name not in ROUNDS and not is_float(rounding.aval)
    )
    is_centred = any(
        x.node.name in ("add", "sub") and abs(x.number or 0) % 1 == 0.5 for x in way_out
    )
    is_tensor = quantizer.is_dynamic or any(is_float(link.node.aval) for link in way_out)
    graph = quantizer.graph  # The floor of a logarithm is a scale's exponent, and is meant.
    before = graph.upstream(rounding.sources, graph.named(AFFINE | CLIPS | {"log"}))
    is_exponent = not before.isdisjoint(graph.named({"log"}))
    return is_directed and is_tensor and not is_centred and not is_exponent


def _read_lean(quantizer: RoundTrip, seen: Seen) -> jax.Array:
    """How many values lie between codes; how far they move up, and outward; and the errors."""
    original, unrounded, codes, right = quantizer.coded(seen)
    moved = finite(codes - unrounded)
    is_between = (abs(moved) <= 1) & (abs(unrounded - jnp.round(unrounded)) > 1e-3)
    count = is_between.sum(dtype=jnp.float32)
    mean = lambda x: jnp.where(is_between, x, 0).sum() / jnp.maximum(count, 1)
    nearest = jnp.where(
        is_between,
        (right - original) * (jnp.round(unrounded) - unrounded) / moved,
        right - original,
    )
    errors = (
        relative_error(finite(error), finite(original)) for error in (right - original, nearest)
    )
    return jnp.stack([count, mean(moved), mean(moved * jnp.sign(unrounded)), *errors])


def _truncation(
    call: Call,
    quantizer: RoundTrip,
    count: float,
    up: float,
    outward: float,
    error: float,
    due: float,
) -> Finding | None:
    lean = max(abs(up), -outward)
    if count < limits.FEWEST_CODES or lean < limits.BIAS or error < limits.WORSE * due:
        return None
    way = "toward zero" if -outward >= abs(up) else "up" if up > 0 else "down"
    node = quantizer.rounding
    return Finding(
        kind="truncation",
        title=f"A quantizer always rounds {way}",
        detail=f"Its values move {way} by {lean:.2f} of a step on average. That puts the tensor "
        f"off by {percent(error)} in relative L2, where the nearest codes give {percent(due)}, and "
        "the errors add up in a sum.",
        remedy="Use jnp.round. A floor, or a cast to an integer, only drops the fraction.",
        source=node.source,
        argument=call.argument_behind(node.path),
        layer=call.layer(node.path),
        stat="relative error",
        size=error,
        size_without=due,
    )


def _read_return(quantizer: RoundTrip, seen: Seen) -> jax.Array:
    """The error of what comes back, that of the codes, the best factor, and the step at fault."""
    coded = quantizer.coded(seen)
    true, right = (finite(quantizer.restored(seen, x)) for x in (coded.original, coded.right))
    numbers = jnp.array(
        [1, *(n**power for n in quantizer.numbers for power in (1, -1))], jnp.float32
    )

    def fit(back: jax.Array) -> jax.Array:
        ratio = (back * right).sum() / (right * right).sum()
        own = numbers[abs(numbers / ratio - 1).argmin()]
        own = jnp.where(abs(own / ratio - 1) < limits.MISMATCH, own, 1)
        return jnp.stack(
            [relative_error(back / own - true, true), relative_error(right - true, true), ratio]
        )

    fits = jnp.stack(
        [fit(finite(_float(seen[link.node.path].outputs[0]))) for link in quantizer.ends]
    )
    changes = (
        abs(_float(seen[n.path].outputs[0]) / _float(seen[n.path].inputs[0]) - 1)
        for n in quantizer.detour
    )
    is_changed = jnp.array([*((change > limits.MISMATCH).any() for change in changes), True])
    return jnp.append(fits[fits[:, 0].argmin()], is_changed.argmax())


def _float(array: jax.Array) -> jax.Array:
    return jnp.asarray(array).astype(jnp.float32)


def _mismatch(
    call: Call, quantizer: RoundTrip, error: float, due: float, ratio: float, step: float
) -> Finding | None:
    if not error > max(limits.WORSE * due, due + limits.MISMATCH):
        return None
    node = [*quantizer.detour, quantizer.undoing[-1].node][int(step)]
    larger = f", and is {ratio:.3g} times as large" if abs(ratio - 1) > limits.LOST else ""
    return Finding(
        kind="scale_mismatch",
        title="A tensor is not restored as it was quantized",
        detail=f"What comes back is off by {percent(error)} in relative L2{larger}. With the scale "
        f"and the zero point that made the codes at {quantizer.rounding.source}, it is off by "
        f"{percent(due)}.",
        remedy="Undo them with the same values, along the same axes, as they were applied with.",
        source=node.source,
        argument=call.argument_behind(quantizer.codes.path),
        layer=call.layer(node.path),
        stat="relative error",
        size=error,
        size_without=due,
    )
