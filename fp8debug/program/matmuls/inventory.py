"""Every GEMM of a program. Watching, emulation, sensitivity and the analyses all start here."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fp8debug import compat
from fp8debug.compat import Jaxpr
from fp8debug.config.kernels import Kernel
from fp8debug.program.ir.containers import BACKWARD_PASS, Control, Path
from fp8debug.program.ir.expressions import Expression, Expressions
from fp8debug.program.ir.flow import Scope
from fp8debug.program.ir.graph import Graph
from fp8debug.program.matmuls import finder, pairing, reasons
from fp8debug.program.matmuls.audit import Audit, audit_of
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.matmul import Matmul
from fp8debug.program.matmuls.pairing import Reading
from fp8debug.program.matmuls.parameters import Parameters
from fp8debug.program.matmuls.reasons import Reason
from fp8debug.program.matmuls.splits import SplitAxes


@dataclasses.dataclass(frozen=True)
class BackwardPass:
    """One that is a jaxpr of its own. Its first inputs are the forward jaxpr's last outputs."""

    jaxpr: Jaxpr
    residuals: int


@dataclasses.dataclass(frozen=True, eq=False)
class Matmuls:
    gemms: Sequence[Gemm]  # in the program's order, those of sites that are skipped included
    others: Sequence[Matmul]  # what cannot be read, and backward matmuls that have no site
    expressions: Expressions
    parameters: Parameters

    @classmethod
    def of(
        cls,
        jaxpr: Jaxpr,
        parameters: Parameters,
        attention: bool = False,
        kernels: Sequence[Kernel] = (),
        backward: BackwardPass | None = None,
    ) -> "Matmuls":
        expressions = Expressions()
        found = _matmuls(jaxpr, backward, finder.Finder(parameters, expressions, kernels))
        found = _without_zero_tangents(found, jaxpr, expressions)
        readable = [m for m in found if m.form]
        forward = finder.named([m for m in readable if not m.scope.is_transposed], attention)
        late = [m for m in readable if m.scope.is_transposed]
        usable = [m for m in forward if m.form and m.form.views(m.side)]
        gemms, others = [Gemm.of(site) for site in forward], [m for m in found if not m.form]
        for matmul, readings in pairing.readings(usable, late).items():
            loops = pairing.loops_of_site(matmul, readings[0].site) if len(readings) == 1 else None
            if loops is None:
                others.append(replace(matmul, reason=_why_unpaired(matmul, readings, usable)))
            else:
                gemms.append(Gemm(matmul, *readings[0], loops))
        gemms = _completed(sorted(gemms, key=lambda gemm: gemm.path), expressions)
        return cls(gemms, sorted(others, key=lambda matmul: matmul.path), expressions, parameters)

    @property
    def forward(self) -> list[Gemm]:
        return [gemm for gemm in self.gemms if gemm.matmul is gemm.site]

    @property
    def watchable(self) -> list[Gemm]:
        return [gemm for gemm in self.gemms if not gemm.site.reason]

    @property
    def sites(self) -> list[Gemm]:
        return [gemm for gemm in self.forward if not gemm.site.reason]

    @functools.cached_property
    def of_weights(self) -> dict[Path, Gemm]:
        """The GEMMs that a weight reaches, in either direction, watchable or not."""
        named = (gemm for gemm in self.gemms if gemm.site.weight and not gemm.site.is_attention)
        return {gemm.path: gemm for gemm in named if gemm.site.reason is not reasons.NOT_A_GEMM}

    @property
    def layers(self) -> list[str]:
        """The names of those."""
        gemms = self.of_weights.values()
        return list(dict.fromkeys(gemm.layer(i) for gemm in gemms for i in gemm.iterations()))

    def skipping(self, reason_for: Mapping[Matmul, Reason]) -> "Matmuls":
        """Without the forward GEMMs of these sites, and any of the backward pass."""
        sites = (
            replace(g.site, reason=reason_for.get(g.site, g.site.reason)) for g in self.forward
        )
        late = [g.matmul for g in self.watchable if g.matmul is not g.site]
        others = [*self.others, *(replace(m, reason=reasons.IN_DERIVATIVE) for m in late)]
        return replace(self, gemms=list(map(Gemm.of, sites)), others=others)


def _matmuls(jaxpr: Jaxpr, backward: BackwardPass | None, flow: finder.Finder) -> list[Matmul]:
    expressions, given = flow.expressions, flow.parameters
    values = expressions.run(jaxpr, list(map(expressions.argument, jaxpr.in_avals)))
    arguments = [
        flow.argument(aval, given.by_input.get(i), i) for i, aval in enumerate(jaxpr.in_avals)
    ]
    arguments = [replace(o, is_closed_over=i in given.closed_over) for i, o in enumerate(arguments)]
    origins = flow.run(jaxpr, arguments)
    if backward:
        first, cotangents = (
            len(values) - backward.residuals,
            backward.jaxpr.in_avals[backward.residuals :],
        )
        at = (BACKWARD_PASS,)
        expressions.run(
            backward.jaxpr, [*values[first:], *map(expressions.argument, cotangents)], at
        )
        flow.run(
            backward.jaxpr, [*origins[first:], *(flow.argument(c, None) for c in cotangents)], at
        )
    return _with_splits(sorted(flow.found.values(), key=lambda matmul: matmul.path), jaxpr)


def _with_splits(found: list[Matmul], jaxpr: Jaxpr) -> list[Matmul]:
    if not (compat.manual_axes() or any(m.scope.within(Control.SHARDS) for m in found)):
        return found
    flow = SplitAxes()
    flow.run(jaxpr, [{}] * len(jaxpr.in_avals))
    return [
        replace(m, splits=tuple(flow.operands[m.path][i] for i in m.form.operands))
        if m.form and m.path in flow.operands
        else m
        for m in found
    ]


def _without_zero_tangents(
    found: list[Matmul], jaxpr: Jaxpr, expressions: Expressions
) -> list[Matmul]:
    """A custom JVP multiplies even a tangent that is zero, beside the product that it derives.

    That lands in the forward pass, where it looks like another use of the layer, but nothing
    depends on it.
    """
    early = [m for m in found if m.form and m.scope.is_differentiated and not m.scope.is_transposed]
    keys = lambda m: [(m.path[:-1], side, m.operand(side).number) for side in (0, 1)]
    counts = collections.Counter(key for m in early for key in keys(m))
    shared = lambda m: [keys(m)[m.side]] if m.weight else keys(m)
    twins = {m for m in early if any(counts[key] > 1 for key in shared(m))}
    if not twins:
        return found
    graph = Graph(jaxpr)
    return [m for m in found if m not in twins or _is_live(m.scope, graph, expressions)]


def _is_live(scope: Scope, graph: Graph, expressions: Expressions) -> bool:
    """Branches share the places of their residuals, so only the same branch counts as a user."""

    def branches(scope: Scope) -> dict[int, int]:
        frames = scope.within(Control.BRANCH)
        return {expressions.equations[f.path].inputs[0].number: f.index for f in frames}

    def may_follow(path: Path) -> bool:
        return all(own.get(key, i) == i for key, i in branches(graph.nodes[path]).items())

    own = branches(scope)
    if not own:
        return scope.path in graph.live
    return not graph.ends.isdisjoint(graph.downstream([scope.path], may_follow))


def _why_unpaired(matmul: Matmul, readings: Sequence[Reading], sites: Sequence[Matmul]) -> Reason:
    if not readings:
        watched = (site for site in sites if not site.reason and not site.is_attention)
        shaped = (Reading(site, "wgrad", side) for site in watched for side in (0, 1))
        has_weight = bool(matmul.weight and matmul.weight.rank >= 2)
        matters = has_weight or any(pairing.fits(matmul, reading) for reading in shaped)
    else:
        matters = any(not reading.site.reason for reading in readings)
    return reasons.UNPAIRED if matters else reasons.DERIVATIVE


def _completed(gemms: Sequence[Gemm], expressions: Expressions) -> list[Gemm]:
    """Audits the GEMMs, and says where each backward tensor is measured."""
    of_site = collections.defaultdict(list)
    for gemm in gemms:
        of_site[gemm.site].append(gemm)
    audits: dict[Matmul, Audit | None] = {}

    def complete(gemm: Gemm) -> Gemm:
        if gemm.site.reason:
            return gemm
        audit = audit_of(gemm.matmul, gemm.sides, gemm.result, audits.get(gemm.site), expressions)
        audits.setdefault(gemm.site, audit)
        family = of_site[gemm.site]
        roles = {other.role for other in family}
        if gemm.role == "fprop":
            return replace(gemm, audit=audit)
        if gemm.role == "wgrad" and "dgrad" in roles:
            return replace(gemm, audit=audit, reports=("wgrad",))
        inputs = () if audit or audits[gemm.site] else _forward_inputs(gemm, family, expressions)
        # A first layer has no dgrad and a frozen one no wgrad, but these may follow from the rest.
        absent = [role for role in ("dgrad", "wgrad") if role not in roles]
        reports = ("gradient", gemm.result, *absent)
        return replace(gemm, audit=audit, reports=reports, forward_inputs=inputs)

    return list(map(complete, gemms))


def _forward_inputs(
    gemm: Gemm, family: Sequence[Gemm], expressions: Expressions
) -> tuple[Expression, ...]:
    """The site's inputs within reach of one of its backward GEMMs, or nothing.

    Only a derivative that JAX made is sure to have them in the forward product's layout.
    """
    site, held = gemm.site, expressions.in_reach(gemm.path)
    relatives = [g for g in reversed(family) if {*site.scope.code} <= {*g.matmul.scope.code}]
    gradient = gemm.matmul.operand(gemm.sides["gradient"])
    is_alike = gradient.aval.shape == site.eqn.outvars[0].aval.shape
    if gemm.is_kernel or gemm not in relatives or not is_alike:
        return ()
    inputs = []
    for position, wanted in enumerate(site.inputs):
        if position < 2:
            name = "weight" if position == site.side else "activation"
            offered = [g.matmul.operand(g.sides[name]) for g in relatives if name in g.sides]
        else:
            offered = [g.matmul.inputs[position] for g in relatives]
        # A convolution's dgrad takes the kernel reversed.
        offered = [
            x.inputs[0] if x.primitive == "rev" and x.number != wanted.number else x
            for x in offered
        ]
        usable = (x for x in offered if x.aval.shape == wanted.aval.shape and x.follows_from(held))
        if not (found := next(usable, None)):
            return ()
        inputs.append(found)
    return tuple(inputs)
