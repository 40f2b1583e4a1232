"""What a recipe does to a tensor: clipping, underflow and noise."""

import dataclasses
from collections.abc import Generator

import numpy as np

from fp8debug.config.rules import GEMMS
from fp8debug.findings import Finding
from fp8debug.numerics.statistics import FALLBACKS
from fp8debug.report import limits, remedies
from fp8debug.report.checks.signs import Excuse, Sign, Signs, number, placed, stretches, top_channel
from fp8debug.report.limits import Use
from fp8debug.report.timeline import Series, Timeline, Track, attention_product
from pallas_kernels.formats import FORMATS

_SETTLING = "A delayed scale starts at 1, and took the run's first steps to fit its tensor."
_BLIP = "A limit was passed mildly, and at one or two steps."
_NEGLIGIBLE = "Many values of a gradient underflow, but they are billions of times below its amax."
_SOFTMAX = "Many values underflow beside a softmax, which makes all but a few of them tiny."


@dataclasses.dataclass(frozen=True)
class StatReading(Track):
    """One statistic of one tensor under one recipe. Arrays have an entry for each record."""

    use: Use

    def sibling(self, base: str) -> np.ndarray:
        """Another statistic of the same recipe and copy."""
        name = self.stat.replace(self.timeline.known[self.stat].base, base)
        return self.timeline.at(name, self.rows)

    def span(self, bad: np.ndarray) -> str:
        first, last = map(self.when, np.flatnonzero(bad)[[0, -1]])
        if first == last:
            return f"at {first}"
        if bad[bad.argmax() :].all():
            return f"ever since {first}"
        return f"at {bad.sum():,} of {len(bad):,} logged steps, from {first} to {last}"

    def sign(self, bad: np.ndarray, finding: Finding, figure: str, severity: float) -> Sign:
        detail = finding.detail + self._spared(bad) * self.use.is_real
        finding = dataclasses.replace(finding, detail=detail, is_what_if=not self.use.is_real)
        return placed(self, int(bad.argmax()), finding, figure, severity)

    def _spared(self, bad: np.ndarray) -> str:
        """A record is of the usual recipe, even at a step at which a GEMM fell back from it."""
        timeline, counts = self.timeline, []
        for series in timeline.series if FALLBACKS in timeline.stats else ():
            gemm = "fprop" if series.tensor == "output" else series.tensor
            if series.layer == self.series.layer and self.series.tensor in GEMMS.get(gemm, ()):
                fell = timeline.moment[timeline.track(series, FALLBACKS).rows]
                count = np.isin(timeline.moment[self.rows[bad]], fell).sum()
                counts += [f"its {gemm} at {count:,}"] * bool(count)
        of_all = f"Of those {bad.sum():,} logged steps, a fallback spared {' and '.join(counts)}."
        return f" {of_all}" * bool(counts)


def readings(timeline: Timeline, spell: Series, base: str) -> list[StatReading]:
    """Each statistic of this base that the tensor has."""
    tracks = ((timeline.track(spell, r.name), r.prefix) for r in timeline.requests(base))
    return [
        StatReading(**vars(track), use=limits.use_of(spell, prefix))
        for track, prefix in tracks
        if len(track.rows)
    ]


def check(timeline: Timeline) -> Signs:
    for series in timeline.series:
        *earlier, latest = timeline.spells(series)
        yield from _of_spell(timeline, latest)
        for sign in (sign for spell in earlier for sign in _of_spell(timeline, spell)):
            if isinstance(sign, Sign):
                remedy = remedies.for_a_past_recipe(latest, timeline.when(latest.rows[0]))
                finding = dataclasses.replace(sign.finding, remedy=remedy)
                sign = sign._replace(finding=finding, is_past=True)
            yield sign


def _of_spell(timeline: Timeline, spell: Series) -> Signs:
    has_sign = False
    for base, judge in (("overflows%", _clipping), ("underflows%", underflow), ("sqnr_db", _noise)):
        if judge is _noise and has_sign:
            return
        found = readings(timeline, spell, base)
        # Where a tensor's own recipe was measured, the faults of other recipes are no news.
        for reading in [each for each in found if each.use.is_real] or found:
            signs = list(judge(reading))
            yield from signs
            if any(isinstance(sign, Sign) for sign in signs):
                has_sign = True
                break


def _lasting(
    reading: StatReading, bad: np.ndarray, grave: np.ndarray
) -> Generator[Excuse, None, np.ndarray]:
    """Returns `bad`, less a new scale's first steps; or nowhere, if the rest is only a blip."""
    if settled := bad.any() and reading.use.may_lag and _settling(reading, bad):
        yield Excuse(_SETTLING, reading.series, reading.rows[bad.argmax()])
        bad = bad & (np.arange(len(bad)) >= settled)
    if not bad.any():
        return bad
    for start, end in stretches(bad):
        if end - start >= limits.LASTING or grave[start:end].any():
            # Blips long before the fault must not date it.
            is_habit = bad[:start].sum() >= limits.LASTING
            return bad if is_habit else bad & (np.arange(len(bad)) >= start)
    if bad.sum() >= min(limits.LASTING, len(bad)):
        return bad
    yield Excuse(_BLIP, reading.series, reading.rows[bad.argmax()])
    return np.zeros_like(bad)


def _settling(reading: StatReading, bad: np.ndarray) -> int:
    """How many records it took a delayed scale to fit at the start of training, if it did.

    A flushed gradient is zero for the layers before it, whose scales then begin a step later each.
    A tensor that warms up from zero outruns its scale for a while.
    """
    timeline, rows = reading.timeline, reading.rows
    amax = timeline.at("cur_amax", rows)
    end = born = int((amax != 0).argmax())
    for start, stop in stretches(bad):
        record = amax[:start].max(initial=0)
        is_warming = record < amax[start] < limits.WARMING_RISE * record
        if start - end >= (limits.WARMING_STEPS if is_warming else limits.LASTING):
            break
        end = stop
    is_early = timeline.time(rows[end - 1]) < limits.SETTLING_STEPS + len(timeline.sites)
    has_fitted = end < len(bad) or born == len(bad) - 1 > 0  # or has had no time to
    return end if end > born and is_early and has_fitted else 0


def _clipping(reading: StatReading) -> Signs:
    use, share, sqnr = reading.use, reading.values, reading.sibling("sqnr_db")
    limit = use.overflow_limit
    # A delayed scale clips a little whenever the amax sets a record. Ask what it cost.
    grave = (share > 0) & ((sqnr < limits.RUINED_DB) | (share > limits.FAR_CLIPPED * limit))
    costly = (share > limit) & ~(sqnr > use.ordinary_sqnr - limits.COSTLY_DB)
    poor = (share > 0) & (sqnr < limits.POOR_DB)
    bad = yield from _lasting(reading, grave | costly | poor, grave)
    if not bad.any():
        return
    first, worst = bad.argmax(), np.where(bad, share, -1).argmax()
    size, verb = float(share[worst]), "are clipped" if limit else "overflow to Inf"
    verb = verb if use.is_real else f"would {verb.replace('are', 'be')}"
    detail = f"Up to {number(size)}% of its values {verb} under {use}, {reading.span(bad)}."
    if limit and np.isfinite(sqnr[worst]) and use.format:
        detail += (
            f" That leaves a signal-to-noise ratio of {sqnr[worst]:.1f} dB, where "
            f"{use.ordinary_sqnr:.0f} is ordinary."
        )
    before, after = reading.timeline.at("cur_amax", reading.rows[[max(first - 1, 0), first]])
    if use.may_lag and after > before:
        detail += f" Its amax rose from {number(before)} to {number(after)}"
        detail += ", and the scale was still made for the old one."
    finding = Finding(
        kind="stale_scale" if use.may_lag else "overflow",
        title="A stale scale clips values" if use.may_lag else "Values beyond the format's range",
        detail=detail,
        remedy=remedies.for_clipping(reading.series, use),
        size=size,
        limit=limit,
    )
    yield reading.sign(bad, finding, f"{number(size)}% overflow", size / max(limit, 1))


def _is_beside_a_softmax(reading: StatReading) -> bool:
    """Attention's probabilities, or the gradient of its scores or of the model's last layer."""
    timeline, series = reading.timeline, reading.series
    product = attention_product(series.layer)
    if series.tensor != "gradient":  # The probabilities may be either operand.
        amax = timeline.at("cur_amax", reading.rows)
        return product == "values" and not (amax > limits.PROBABILITY).any()
    layers = timeline.sites or timeline.layers
    return product == "scores" or (len(layers) > 1 and series.layer == layers[-1])


def _harmless(reading: StatReading) -> tuple[str, np.ndarray, np.ndarray]:
    """The reason why a tensor may hold many tiny values, each record's limit, and which pass.

    Tiny values are lost at no cost, so long as the scale fits the large ones.
    """
    use, share, sqnr = reading.use, reading.values, reading.sibling("sqnr_db")
    least = use.ordinary_sqnr - limits.COSTLY_DB
    if _is_beside_a_softmax(reading):
        limit = np.where(sqnr < least, use.underflow_limit, limits.UNDERFLOW_SOFTMAX)
        has_crept = np.logical_or.accumulate((share > limits.SOFTMAX_CREEP) & (share <= limit))
        return _SOFTMAX, limit, (share <= limit) | (has_crept & ~(sqnr < least))
    is_wide = use.tensor == "gradient" and use.format.startswith("e5m2")
    limit = np.where(is_wide & (sqnr >= least), limits.UNDERFLOW_FITTED_E5M2, use.underflow_limit)
    return _NEGLIGIBLE, limit, share <= limit


def underflow(reading: StatReading) -> Signs:
    timeline, series, use, share = reading.timeline, reading.series, reading.use, reading.values
    lost = share / 100 * timeline.counts[reading.rows]
    if not (bad := (share > use.underflow_limit) & (lost >= limits.FEWEST_LOST)).any():
        return
    reason, ordinary, is_harmless = _harmless(reading)
    if (excused := bad & is_harmless).any():
        yield Excuse(reason, series, reading.rows[excused.argmax()])
    bad &= ~is_harmless
    bad = yield from _lasting(reading, bad, share > limits.FAR_UNDERFLOW * use.underflow_limit)
    if not bad.any():
        return
    worst = np.where(bad, share, -1).argmax()
    row, size, limit = reading.rows[worst], float(share[worst]), float(ordinary[worst])
    detail = (
        f"Up to {number(size)}% of its values {'are' if use.is_real else 'would be'} rounded to "
        f"zero under {use}, {reading.span(bad)}. Under {limit:g}% is ordinary there."
    )
    kind, title = "underflow", f"{series.tensor.capitalize()}s underflow"
    remedy = remedies.for_underflow(series, use)
    if better := _better(reading, row):
        detail += f" {better[1]} loses {better[0]:.2g}% of the same values."
    if use.may_lag and (slack := _slack(reading, row)):
        kind, title = "stale_scale", "A stale scale flushes values to zero"
        detail, remedy = f"{detail} {slack}", remedies.for_slack(series, use)
    elif timeline.at("top_channel_ratio", row) >= limits.CHANNEL_RATIO:
        detail += f" {top_channel(timeline, row)}."
    finding = Finding(kind=kind, title=title, detail=detail, remedy=remedy, size=size, limit=limit)
    yield reading.sign(bad, finding, f"{number(size)}% underflow", size / use.underflow_limit)


def _better(reading: StatReading, row: int) -> tuple[float, Use] | None:
    """The other recipe that loses least of this record, if one does well, and what it loses."""
    timeline = reading.timeline
    others = (
        (float(timeline.at(other.stat, row)), other.use)
        for other in readings(timeline, reading.series, "underflows%")
        if other.use.recipe != reading.use.recipe
    )
    half = timeline.at(reading.stat, row) / 2
    good = [(share, use) for share, use in others if share <= min(use.underflow_limit, half)]
    return min(good, key=lambda each: each[0], default=None)


def _slack(reading: StatReading, row: int) -> str:
    """A sentence, if the scale is known to be made for far larger values than these."""
    timeline, use = reading.timeline, reading.use
    if not use.format:
        return ""
    amax, track = timeline.at("cur_amax", row), timeline.track(reading.series, "cur_amax")
    made_for = timeline.at("scale_inv_max", row) * FORMATS[use.format].max
    if made_for > limits.SLACK * amax:
        return f"The scale is made for an amax of {number(made_for)}, not {number(amax)}."
    earlier = track.values[track.rows < row]
    if np.isnan(made_for) and len(earlier) and earlier.max() > limits.SLACK * amax:
        return (
            f"Its amax is {number(amax)}, but the scale can still remember the "
            f"{number(earlier.max())} of {track.when(int(earlier.argmax()))}."
        )
    # A scale that fits always keeps the largest values, and with them the SQNR.
    if (sqnr := timeline.at("sqnr_db", row)) < use.ordinary_sqnr - limits.COSTLY_DB:
        return f"Even its largest values suffer ({sqnr:.1f} dB), so the scale does not fit."
    return ""


def _noise(reading: StatReading) -> Signs:
    use, limit = reading.use, reading.use.ordinary_sqnr - limits.NOISY_DB
    bad = yield from _lasting(reading, reading.values < limit, np.zeros(len(reading.rows), bool))
    if not bad.any():
        return
    worst = float(reading.values[bad].min())
    ends = ("underflows%", "overflows%")
    unwatched = [base for base in ends if np.isnan(reading.sibling(base)).all()]
    finding = Finding(
        kind="noise",
        title="Rounding error is large",
        detail=(
            f"Its signal-to-noise ratio {'falls' if use.is_real else 'would fall'} to "
            f"{worst:.1f} dB under {use}, {reading.span(bad)}. About {use.ordinary_sqnr:.0f} dB "
            "is ordinary there."
        ),
        remedy=remedies.for_noise(use, unwatched),
        size=worst,
        limit=limit,
    )
    yield reading.sign(bad, finding, f"{worst:.1f} dB", limit - worst)
