"""Evaluates a jaxpr again, with something else in place of each site.

A container that holds a site is rebuilt, and every other equation is bound unchanged. Each site
has a *lane*: a pytree that the containers carry in to it and back out. Outside, its arrays have
one leading axis for each of the site's loops; the site itself sees one iteration's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax

from fp8debug import compat
from fp8debug.compat import Eqn, Jaxpr
from fp8debug.ir import walker
from fp8debug.ir.dataflow import Values
from fp8debug.ir.walker import Path

# (the site's path, its inputs, its lane) -> (its outputs, a lane of the same types)
OnSite = Callable[[Path, list[Any], Any], tuple[list[Any], Any]]


def evaluate(
    jaxpr: Jaxpr,
    inputs: Sequence[Any],
    lanes: Mapping[Path, Any],
    on_site: OnSite,
    known: Values | None = None,
    at: Path = (),
) -> tuple[list[Any], dict[Path, Any]]:
    """Runs the jaxpr, calling `on_site` for each equation that has a lane.

    `known`, if given, collects the inputs of every equation, for a site to look back on.
    """
    lanes, holders = dict(lanes), {path[len(at)] for path in lanes if path[: len(at)] == at}

    def visit(index: int, eqn: Eqn, inputs: list[Any]) -> list[Any]:
        here = (*at, index)
        if known is not None:
            atoms = zip(eqn.invars, inputs, strict=True)
            known.update({(at, a): x for a, x in atoms if not isinstance(a, compat.Literal)})
        if index not in holders:
            return compat.bind(eqn, inputs)
        if here in lanes:
            outputs, lanes[here] = on_site(here, inputs, lanes[here])
            return outputs

        def run(body: int, inputs: list[Any], lanes: Any) -> tuple[list[Any], Any]:
            return evaluate(walker.bodies(eqn)[body], inputs, lanes, on_site, known, (*here, body))

        rebuild = walker.CONTAINERS[eqn.primitive.name].rebuild
        assert rebuild is not None
        inside = {path: lane for path, lane in lanes.items() if path[: len(here)] == here}
        outputs, inside = rebuild(eqn, run, inputs, inside)
        lanes.update(inside)
        return outputs

    return walker.walk(jaxpr, inputs, visit), lanes


def varying(tree: Any) -> Any:
    """Types the arrays as varying over every enclosing `shard_map` axis, as lanes are."""

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(
            a for a in compat.manual_axes() if a not in compat.varying_axes(jax.typeof(x))
        )
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)
