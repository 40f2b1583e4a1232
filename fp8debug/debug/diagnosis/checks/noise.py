"""Noise that is drawn or compared in 16 bits, and so has the wrong distribution."""

import collections
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from fp8debug.compat import Arrays, Eqn
from fp8debug.debug import chains
from fp8debug.debug.chains import Seen
from fp8debug.debug.cures.edits import Refine, with_exact_bounds
from fp8debug.debug.cures.ladders import Candidate
from fp8debug.debug.cures.positions import positions_of
from fp8debug.debug.diagnosis import limits
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, Explained, Verdict
from fp8debug.debug.diagnosis.proposals import Curable
from fp8debug.debug.diagnosis.readings import ChainGauge, Readings
from fp8debug.debug.draws import Draw, find_draws
from fp8debug.debug.rounding.limits import CHANGED_CHOICES
from fp8debug.debug.rounding.reruns import as_written, bits
from fp8debug.findings import Finding
from fp8debug.messages import percent
from fp8debug.numerics.measures import finite, relative_error
from fp8debug.program.call import Call
from fp8debug.program.ir.primitives import COMPARISONS


def check(call: Call) -> Check:
    gauges = {
        draw: ChainGauge(draw.chain, functools.partial(_read, draw))
        for draw in find_draws(call.graph)
    }

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[Verdict]:
        by_line = collections.defaultdict[str, list[tuple[Draw, Finding]]](list)
        for draw, gauge in gauges.items() if earlier.is_finite else ():
            faults = filter(None, (_finding(call, draw, *reading) for reading in readings[gauge]))
            if fault := max(faults, key=lambda finding: finding.size or 0, default=None):
                by_line[draw.chain[0].source].append((draw, fault))
                yield Explained({node.path for node in draw.chain})
        for faults in by_line.values():
            _, worst = max(faults, key=lambda pair: (pair[0].decides, pair[1].size))
            edits = (Refine(positions_of(call.graph, (draw.chain[0].path for draw, _ in faults))),)
            yield Curable(worst, [Candidate("Draw and use the noise in float32.", edits)], edits)

    return Check(judge, list(gauges.values()), order=45)


def _repeats(draw: Draw) -> int:
    return max(limits.DRAWS // max(node.aval.size for node in draw.chain), 1)


def _read(draw: Draw, seen: Seen) -> jax.Array:
    """Draws again, many times, with the same leading bits in float32 and as the program does."""
    first, last = draw.chain[0], draw.chain[-1]
    own, eps = seen[first.path].outputs[0], float(jnp.finfo(first.aval.dtype).eps)

    def exactly(eqn: Eqn, inputs: Arrays) -> Arrays:
        return chains.in_float32(eqn, with_exact_bounds(eqn, inputs))[-1:]

    def once(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        fine = jax.random.uniform(key, own.shape, jnp.float32) + jnp.zeros_like(own, jnp.float32)
        coarse = (1 + jnp.floor(fine / eps) * eps).astype(own.dtype)
        got = chains.rerun(
            draw.chain, seen, {first.path: coarse}, lambda *args: as_written(*args)[-1:]
        )
        return got[last.path], chains.rerun(draw.chain, seen, {first.path: 1 + fine}, exactly)[
            last.path
        ]

    got, exact = jax.vmap(once)(jax.random.split(jax.random.key(0), _repeats(draw)))
    if not draw.decides:
        got, exact = finite(got), finite(exact)
        return jnp.stack([relative_error(got - exact, exact), abs(got).max(), abs(exact).max()])
    rates = [x.mean(dtype=jnp.float32) for x in (got, exact)]
    return jnp.stack([(got != exact).mean(dtype=jnp.float32), *rates])


def _finding(call: Call, draw: Draw, error: float, got: float, exact: float) -> Finding | None:
    last = draw.chain[-1]
    narrow = next(node for node in draw.chain if bits(node.aval) == 16)
    if last.name in COMPARISONS:
        got, exact = (1 - got, 1 - exact) if exact > 0.5 else (got, exact)
        chance = math.sqrt(error / (_repeats(draw) * last.aval.size))
        if abs(got - exact) <= max(limits.RATE_ERROR * exact, limits.SIGMAS * chance):
            return None
        stat, size, limit = "error of a rate", abs(got - exact) / max(got, exact), limits.RATE_ERROR
        detail = (
            f"An event that should have a chance of {percent(exact)} has one of {percent(got)}."
        )
    elif draw.decides:
        stat, size, limit = "share of choices", error, CHANGED_CHOICES
        detail = (
            f"{percent(error)} of the draws come out otherwise than with exact noise, so up to "
            "that share of the probability is misplaced."
        )
    else:
        stat, size, limit = "relative error", error, limits.NOISE_ERROR
        detail = (
            f"It is off by {percent(error)} in relative L2, and reaches {got:.3g} where exact "
            f"noise reaches {exact:.3g}."
        )
    if not size > limit and last.name not in COMPARISONS:
        return None
    levels = f"It has {2 ** jnp.finfo(narrow.aval.dtype).nmant:,} values. " * (
        narrow is draw.chain[0]
    )
    return Finding(
        kind="noise",
        title=f"Noise in {narrow.aval.dtype} has the wrong distribution",
        detail=levels + detail,
        remedy="Draw it in float32, by dtype= or by casting the logits or the chance first.",
        source=narrow.source,
        layer=call.layer(last.path),
        stat=stat,
        size=float(size),
        limit=limit,
        is_bound=stat == "share of choices",
    )
