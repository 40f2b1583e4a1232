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
        if contest.wrong and not (differences := Differences(contest)).is_rounding():
            found, picture = differences.findings(), differences.picture()
            gap = _gap(contest, np.where(contest.gaps > contest.noise, contest.gaps, 0))
            verdict = f"They differ: even in float64, {gap}."
            return Findings(tuple(found), (*contest.notes, *_gaps(contest)), verdict, picture)
        gap, notes = _gap(contest, contest.written_gaps), (*contest.notes, *_gaps(contest))
        notes += tuple(_blind_spots(contest))
        but = " Not all could be checked: see the notes." * any(t.gaps for t in contest.tapes)
        if contest.written_gaps.max() <= tolerance:
            return Findings((), notes, f"They agree: {gap}.{but}")
        roundings = Roundings(contest)
        verdict = f"They are the same mathematics, and differ by rounding: {gap}."
        verdict += f" {roundings.summary}{but}"
        return Findings(tuple(roundings.findings()), notes, verdict, roundings.picture())


def _gap(contest: Contest, gaps: np.ndarray) -> str:
    name, gap = contest.pairs[gaps.argmax()].name, gaps.max()
    if np.isinf(gap):
        return f"{name} has a NaN or an Inf in only one of them"
    return f"{name} is off by {percent(gap) if gap >= 1e-4 else f'{gap:.1g}'}"


def _gaps(contest: Contest) -> Iterator[str]:
    for side, tape in zip(contest.sides, contest.tapes, strict=True):
        if places := list(dict.fromkeys(maker.name + at(maker.source) for maker in tape.gaps)):
            more = f" and {len(places) - 1} more" * (len(places) > 1)
            yield (
                f"The {side.role}'s {places[0]}{more} cannot run in float64. It ran as written, "
                "and a difference as small as its rounding cannot be seen."
            )


def _blind_spots(contest: Contest) -> Iterator[str]:
    if (noise := float(np.median(contest.noise))) > 10 * limits.AGREE:
        yield (
            f"A difference under {percent(noise)} cannot be told from what was rounded "
            "beforehand. To see one, compare the two in float32."
        )
