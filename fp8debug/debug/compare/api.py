"""`compare`: whether two programs differ by rounding or by a fault, and on which line."""

from collections.abc import Callable, Iterator

import numpy as np

from fp8debug.debug.compare import limits
from fp8debug.debug.compare.differences import Differences
from fp8debug.debug.compare.pair import Contest, Entrant
from fp8debug.debug.compare.roundings import Roundings
from fp8debug.display import progress_bar
from fp8debug.findings import Findings
from fp8debug.messages import at, percent
from fp8debug.program.ir.dtypes import is_inexact

_RUNS = 10  # about as many as both programs make


def compare(
    reference: Callable[[], object],
    candidate: Callable[[], object],
    *,
    tolerance: float = limits.AGREE,
    progress: bool = True,
) -> Findings:
    """Says whether two programs agree, differ by rounding, or differ; and on which line.

    Both run in float64, with every narrowing cast off. If they then differ, their intermediate
    values are matched by their numbers alone, so names, layouts, fusion and order do not matter.

    Args:
        reference: A callable without arguments, in JAX or PyTorch, that returns tensors in any
            container. It is called several times, and must give the same results each time. One
            in JAX must be one that `jax.jit` could trace.
        candidate: Likewise. Its outputs may have other names and layouts.
        tolerance: The relative L2 error up to which rounding needs no explanation. A difference
            in the mathematics is reported at any size that rounded constants cannot explain.
        progress: Whether to show a progress bar, if standard error is a terminal or a notebook.

    Returns:
        `Findings`, which are empty if the two agree. The `verdict` says which of the three holds.
        Each finding's `kind` is "differs" or "rounding". Differences come earliest first, with the
        candidate's line as `source` and the other's as `reference_source`. Roundings in JAX are
        those of `fd.diagnose`, and `fd.fix` takes them. The `notes` say what was not checked.

    Raises:
        ValueError: If the outputs cannot be paired, or a program is not repeatable.

    Example:
        >>> import jax, jax.numpy as jnp, fp8debug as fd
        >>> x = jnp.linspace(-2, 3, 8)
        >>> (found,) = fd.compare(lambda: jax.nn.silu(x), lambda: jax.nn.gelu(x))
        >>> found.kind
        'differs'
    """
    if not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise ValueError(f"tolerance is a relative error, such as 1e-3, not {tolerance!r}.")
    with progress_bar("Comparing", _RUNS, progress) as advance:
        sides = (
            Entrant("reference", reference, advance),
            Entrant("candidate", candidate, advance),
        )
        contest = Contest(*sides)
        if contest.wrong:
            differences = Differences(contest)
            found, picture = differences.findings(), differences.picture()
            gap = _gap(contest, np.where(contest.gaps > contest.noise, contest.gaps, 0))
            verdict = f"They differ: even in float64, {gap}. {contest.pairing}".strip()
            return Findings(tuple(found), tuple(_unchecked(contest)), verdict, picture)
        gap, doubts = _gap(contest, contest.written_gaps), tuple(_doubts(contest))
        notes = (*doubts, *_unchecked(contest))
        but = (
            f"{contest.pairing} {'Not all could be checked: see the notes.' * bool(notes)}".strip()
        )
        if contest.written_gaps.max() <= tolerance:
            return Findings((), notes, f"They agree: {gap}. {but}".strip())
        roundings = Roundings(contest)
        how = "are the same mathematics, and differ by rounding"
        how = "differ by no more than rounding can explain" if doubts else how
        verdict = f"They {how}: {gap}. {roundings.summary} {but}".strip()
        return Findings(tuple(roundings.findings()), notes, verdict, roundings.picture())


def _gap(contest: Contest, gaps: np.ndarray) -> str:
    name, gap = contest.pairs[gaps.argmax()].name, gaps.max()
    if np.isinf(gap):
        return f"{name} has a NaN or an Inf in only one of them"
    return f"{name} is off by {percent(gap) if gap >= 1e-4 else f'{gap:.1g}'}"


def _unchecked(contest: Contest) -> Iterator[str]:
    for side, tape in zip(contest.sides, contest.tapes, strict=True):
        if places := list(dict.fromkeys(maker.name + at(maker.source) for maker in tape.gaps)):
            more = f" and {len(places) - 1} more" * (len(places) > 1)
            yield (
                f"The {side.role}'s {places[0]}{more} cannot run in float64. It ran as written, "
                "and would hide a fault as small as its rounding. Compare what comes before it and "
                "after it apart, or call fd.compare and accept its `tolerance` as the bound."
            )
        if side.unread:
            yield f"The {side.role}'s {side.unread[0]} is no tensor. Return its arrays, or omit it."
    is_lost = lambda x: is_inexact(x) and (np.isnan(x) | (x.real == np.inf)).any()
    for pair in [p for p in contest.pairs if all(map(is_lost, p.arrays(*contest.written)))][:1]:
        yield f"{pair.name} has a NaN or an Inf in both. fd.find_nonfinite says why."


def _doubts(contest: Contest) -> Iterator[str]:
    """What is left in float64 may be from rounded constants, but a fault would look the same."""
    gaps = np.where(contest.is_zero, 0, contest.gaps)
    if gaps.max() > limits.AGREE:
        arrays = (x for side in contest.sides for x in side.constants.arrays.values())
        names = [x.name for x in arrays if x.is_in_doubt and x.is_narrow and x.name]
        such = f", such as {', '.join(names[:3])}," if names else ""
        yield (
            f"In float64, {_gap(contest, gaps)}. What cannot be widened{such} explains up to "
            f"{percent(contest.noise[gaps.argmax()])}, and would hide a fault of that size. To "
            "rule one out, compare the two in float32."
        )
