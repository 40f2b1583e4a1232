"""The roundings that cost an output its accuracy, among those that no earlier check explains."""

import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from fp8debug.debug.cures.ladders import everything, widenings
from fp8debug.debug.diagnosis.checks import Check, Diagnosis, Verdict
from fp8debug.debug.diagnosis.limits import WORSE
from fp8debug.debug.diagnosis.proposals import Curable
from fp8debug.debug.diagnosis.readings import Readings
from fp8debug.debug.rounding.limits import ERROR
from fp8debug.debug.rounding.search import (
    Culprit,
    Search,
    affordable_runs,
    allowed_together,
    together,
)
from fp8debug.debug.rounding.suspects import Suspect, Switch
from fp8debug.debug.rounding.trials import Trials
from fp8debug.findings import Finding, Occurrence
from fp8debug.messages import at, percent, plural, typed
from fp8debug.program.call import Call
from fp8debug.program.ir.graph import Node
from fp8debug.program.ir.precision import is_coarse, operand_eps
from fp8debug.program.ir.primitives import ACCUMULATIONS, MATMULS, Nature, named

_ADDS = named(Nature.ADD)


def check(call: Call) -> Check:
    return Check(_judge, order=90)


def _judge(readings: Readings, earlier: Diagnosis) -> Iterator[Verdict]:
    if not earlier.is_finite:
        yield "Not checked until all is finite: roundings, and lost updates."
        return
    trials, explained = readings.trials, set(earlier.explained)
    for suspect in trials.suspects:  # The cure for one of a line's casts is that for all of them.
        if suspect.sort == "byte" and not earlier.explained.isdisjoint(suspect.paths):
            explained.update(suspect.paths)
    left, runs = trials.suspects_but(explained), readings.runs or affordable_runs(trials)
    sorts = dict.fromkeys(suspect.sort for suspect in left)
    searches = [Search(trials, [s for s in left if s.sort == sort], runs) for sort in sorts]
    searches.sort(key=lambda search: -search.excess)
    culprits = [culprit for search in searches for culprit in search.culprits()]
    left_over = None
    for search in (search for search in searches if search.suspects[0].sort == "result"):
        blamed = (s for c in culprits for s in (c.suspect, *c.heirs))
        off = frozenset(switch for suspect in blamed for switch in suspect.switches)
        if (trials.errors(search.everything - off) > allowed_together(trials)).any():
            few = search.few(off, allowed_together(trials))
            culprits += [few] if few else []
            left_over = (
                None if few or (culprits and search.is_cut_short) else search.everything - off
            )
    is_cut_short = any(search.is_cut_short for search in searches)
    yield from culprits
    yield from (_with_cures(trials, culprit) for culprit in culprits)
    if left_over or not (culprits or earlier.findings):
        yield from _unexplained(trials, left_over or trials.as_written, is_cut_short)
    for search in searches:
        if search.suspects[0].sort == "result":
            yield _total(search, is_explained=bool(culprits) or search.is_cut_short)
    if is_cut_short:
        remedy = "Cure these first, or raise runs=." if culprits else "Raise runs=."
        yield (
            f"The search for roundings stopped after {runs} {plural('run', runs)}, so there may "
            f"be more to find. {remedy}"
        )
    yield from _not_checked(trials)


def _unexplained(trials: Trials, on: Iterable[Switch], is_cut_short: bool) -> Iterator[Curable]:
    """An error that is too large is a finding, even if no line can be named for it."""
    errors, (_, doubts, limits) = trials.errors(on), together(trials, ())
    is_estimate = not (errors > limits).any()
    sizes = doubts if is_estimate else errors
    if not (sizes > limits).any():
        return
    worst = int((sizes / limits).argmax())
    why, remedy = "No one line is to blame.", f"Compute more of the function in {trials.wide}."
    if is_cut_short:
        why, remedy = "The search stopped before it could name a line.", "Raise runs=."
    what = "The roundings of its constants" if is_estimate else "Its roundings"
    finding = Finding(
        kind="rounding",
        title=f"{what} together cost the function its accuracy",
        detail=f"Against {trials.wide}, {_harm(trials, worst, sizes[worst], is_estimate)}. {why}",
        remedy=remedy,
        stat=_stat(trials, worst),
        size=float(sizes[worst]),
        is_estimate=is_estimate,
        limit=float(limits[worst]),
    )
    yield Curable(finding, [] if is_estimate else [everything(trials.call.graph)])


def _stat(trials: Trials, target: int) -> str:
    if trials.metric:
        return "your metric"
    return "relative error" if target < len(trials.targets) else "share of choices"


def _harm(trials: Trials, target: int, error: float, is_estimate: bool) -> str:
    name, size = trials.names[target], "an estimated " * is_estimate + trials.amount(error)
    if math.isinf(error):
        return f"{name} is not finite"
    if trials.metric:
        return f"{name} is {size}"
    if target >= len(trials.targets):
        return f"{size} of {name} change"
    return f"{name} is off by {size} in relative L2"


def _total(search: Search, is_explained: bool) -> str:
    trials, errors = search.trials, search.trials.errors(search.everything)
    worst, bits = int((errors / search.limits).argmax()), 4 * trials.wide.itemsize
    total = (
        f"Against {trials.wide}, the operations that round to {bits} bits together cost "
        f"{trials.amount(errors[worst])}, in {trials.names[worst]}."
    )
    if is_explained or search.excess < 1:
        return total
    return f"{total} That is more than ordinary, but no one line is to blame."


def _not_checked(trials: Trials) -> Iterator[str]:
    graph = trials.call.graph
    if graph.transposed and not trials.metric and not any(t.is_gradient for t in trials.targets):
        yield (
            "Not checked: what roundings cost the gradient, since no output shows its size. Pass "
            "the loss for that."
        )
    for node in (graph.nodes[path] for path in trials.reference.choices.loose[:1]):
        yield (
            f"Any rounding can tip a near tie of {node.name}{at(node.source)}, so what follows "
            "from it is checked only for large errors."
        )


def _with_cures(trials: Trials, culprit: Culprit) -> Curable:
    graph, suspect = trials.call.graph, culprit.suspect
    paths = [path for each in (suspect, *culprit.partners) for path in each.paths]
    # What was rounded before the call is gone, and float64 is no cure on an accelerator.
    is_beyond = suspect.sort == "stored" or (
        suspect.dtype.itemsize >= 4 and not _is_coarse(trials, suspect)
    )
    target = culprit.target if culprit.target < len(trials.targets) else None
    ladder = [] if is_beyond else widenings(graph, paths)
    if _is_coarse(trials, suspect) and ladder:
        ladder[0] = ladder[0]._replace(change="Multiply with precision='highest'.")
    return Curable(_finding(trials, culprit), ladder, target=target)


def _is_coarse(trials: Trials, suspect: Suspect) -> bool:
    graph = trials.call.graph
    return is_coarse(graph.nodes[suspect.paths[0]].eqn, graph.device)


def _in_the_whole_update(trials: Trials, culprit: Culprit) -> str:
    """Adam gives each element a step of the same size, so each counts alike."""
    gradients = [i for i, target in enumerate(trials.targets) if target.is_gradient]
    if culprit.target not in gradients or len(gradients) < 2 or math.isinf(culprit.error):
        return ""
    errors = trials.errors(
        s for each in (culprit.suspect, *culprit.partners) for s in each.switches
    )
    sizes = [trials.call.jaxpr.out_avals[trials.targets[i].output].size for i in gradients]
    whole = math.sqrt(np.average(errors[gradients] ** 2, weights=sizes))
    verdict = "which matters" if whole >= ERROR["gradient"] else "so it matters only to that array"
    return f" It moves the update as a whole by {percent(whole)}, {verdict}."


def _finding(trials: Trials, culprit: Culprit) -> Finding:
    call, suspect, is_stored = trials.call, culprit.suspect, culprit.suspect.sort == "stored"
    nodes = [call.graph.nodes[path] for path in suspect.paths]
    harm = _harm(trials, culprit.target, culprit.error, is_stored)
    without = trials.amount(culprit.error_without)
    detail = f"With this rounding, {harm}; without it, {without}."
    partners = dict.fromkeys(call.graph.nodes[each.paths[0]].source for each in culprit.partners)
    if culprit.partners:
        lines = ", ".join(partners)
        detail = f"With this rounding and those at {lines}, {harm}; without them, {without}."
    detail += _in_the_whole_update(trials, culprit)
    if culprit.rivals:
        detail += " Both figures leave out the other findings that cost as much."
    if is_stored:
        at_random = trials.errors(suspect.switches)[culprit.target]
        detail = (
            "Its original is gone, so each element was moved by half a step. At random, "
            f"{_harm(trials, culprit.target, at_random, True)}"
        )
        if culprit.error > WORSE * at_random:
            detail += f"; all one way, as like values round, by {trials.amount(culprit.error)}"
        detail += ". The line is that of its first use."
    lines = dict.fromkeys(call.graph.nodes[heir.paths[0]].source for heir in culprit.heirs)
    if lines := [line for line in lines if line != nodes[0].source]:
        more = f" and {len(lines) - 1} more" if len(lines) > 1 else ""
        detail += f" That includes what it makes narrow at {lines[0]}{more}."
    title, remedy = _advice(culprit, nodes, trials.wide)
    if _is_coarse(trials, suspect):
        title, remedy = _for_a_coarse_matmul(nodes[0], call.graph.device)
    behind = set(map(call.argument_behind, suspect.paths))
    cast_argument = behind.pop() if len(behind) == 1 and not is_stored else None
    return Finding(
        kind="rounding",
        title=title,
        detail=detail,
        remedy=remedy,
        source=nodes[0].source,
        argument=next(iter(suspect.arguments), cast_argument),
        layer=culprit.layer,
        stat=_stat(trials, culprit.target),
        size=culprit.error,
        size_without=culprit.error_without,
        is_estimate=is_stored,
        limit=float(trials.limits[culprit.target]),
        others=tuple(Occurrence(argument=a, size=culprit.error) for a in suspect.arguments[1:]),
    )


def _advice(culprit: Culprit, nodes: Sequence[Node], wide: np.dtype) -> tuple[str, str]:
    """The title and the remedy. `nodes` are the culprit's operations."""
    suspect = culprit.suspect
    kind = typed(suspect.dtype, suspect.shape)
    if suspect.sort == "stored":
        what = "an argument" if suspect.arguments else "a constant"
        return (
            f"The rounding of {what} to {kind} may cost accuracy",
            f"Keep it in {wide} from where it is made or loaded. No later cast restores it.",
        )
    names = dict.fromkeys("a cast" if n.name == "convert_element_type" else n.name for n in nodes)
    is_backward = nodes[0].is_transposed
    by = ", ".join([*names][:3]) + (" in the backward pass" if is_backward else "")
    if culprit.lack == "large values":
        return (
            f"Rounding to {kind} by {by} overflows",
            "Values beyond 65504 become Inf, which a later operation absorbs. Compute this in "
            f"{wide} or bfloat16, or scale it down as fd.check_range shows.",
        )
    if culprit.lack == "small values":
        scale = "Scale the loss, as fd.check_range shows" if is_backward else "Scale the values up"
        return (
            f"Rounding to {kind} by {by} loses small values",
            f"{scale}, or compute this in {wide} or bfloat16.",
        )
    return f"Rounding to {kind} by {by} costs accuracy", _for_more_digits(nodes, wide)


def _for_a_coarse_matmul(node: Node, device: str) -> tuple[str, str]:
    kept = round(-math.log2(operand_eps(node.eqn, device)))
    name = {10: "TF32", 7: "bfloat16"}.get(kept, f"{kept} bits")
    return (
        f"A {node.in_avals[0].dtype} matmul multiplies {name} on a {device.upper()}",
        "It multiplies fewer bits than its operands have. Give it precision='highest'.",
    )


def _for_more_digits(nodes: Sequence[Node], wide: np.dtype) -> str:
    names, is_backward = {node.name for node in nodes}, nodes[0].is_transposed
    if wide == np.float64:
        return "Rearrange it so that large numbers do not cancel or wrap, or use float64."
    if any(node.name in _ADDS and node.path in node.sources for node in nodes):
        return f"Carry the loop's sum in {wide}, and cast it after the loop."
    if is_backward and "scatter-add" in names:
        return f"Look the rows up in {wide}, and cast them afterwards."
    if is_backward and "reduce_sum" in names:
        return (
            f"This sum is the gradient of something broadcast, such as a bias. Apply that in "
            f"{wide}. How a sum rounds is up to the backend, here {jax.default_backend()}."
        )
    if nodes[0].name in MATMULS and not is_backward:
        return f"Give it preferred_element_type=jnp.{wide}, and keep the result in {wide}."
    if names & ACCUMULATIONS or is_backward:
        return f"Cast its operands to {wide} first, so that it sums in {wide}."
    return f"Compute this value in {wide}, and cast only what is made from it."
