"""Gives each matmul of a program, those of a backward pass included, the name of its site."""

import collections
import dataclasses
import itertools
import math
from typing import Any

from fp8debug.ir.graph import Graph
from fp8debug.ir.program import Program
from fp8debug.ir.walker import Path
from fp8debug.matmuls.finder import find_matmuls
from fp8debug.matmuls.sites import Matmul


def named_matmuls(
    program: Program, graph: Graph, params_argnum: int | None, params: Any
) -> dict[Path, Matmul]:
    """For each matmul that belongs to a site, a `Matmul` whose `layer` is its name."""
    if params_argnum == 0 and not program.layout[0]:
        params_argnum = None
    matmuls = [m for m in find_matmuls(program, params_argnum, params) if m.path in graph.nodes]
    named = {m.path: m for m in matmuls if m.weight and not m.is_attention}
    forward = [m for m in named.values() if m.path not in graph.transposed]
    backward = [m for m in matmuls if m.path in graph.transposed]
    # The backward pass meets the uses of a weight from the last to the first.
    uses = collections.defaultdict(list)
    for site in forward:
        uses[_weight(site)].append(site.use)
    for path in (m.path for m in backward if m.path in named):
        is_recomputed = graph.nodes[path].is_under("rematted_computation")
        if not is_recomputed and (left := uses[_weight(named[path])]):
            named[path] = dataclasses.replace(named[path], use=left.pop())
    # No weight reaches the product that gives a weight's gradient. It stands next to the one for
    # the input's gradient, and shares its cotangent.
    paired: set[Path] = set()
    for pair in itertools.pairwise(backward):
        for wgrad, dgrad in (pair, pair[::-1]):
            shared = set(map(id, wgrad.eqn.invars)) & set(map(id, dgrad.eqn.invars))
            is_free = wgrad.path not in named and dgrad.path not in paired
            if is_free and dgrad.weight and shared and _gives_gradient(wgrad, dgrad):
                named[wgrad.path] = named[dgrad.path]
                paired.add(dgrad.path)
    # A first layer has no such neighbour, but the backward pass meets the sites in reverse.
    seen = {named[m.path].layer() for m in backward if m.path in named}
    waiting = [m for m in reversed(forward) if m.layer() not in seen]
    for wgrad in (m for m in backward if m.path not in named):
        if site := next((m for m in waiting if _gives_gradient(wgrad, m, graph)), None):
            waiting = [m for m in waiting if m is not site]
            named[wgrad.path] = site
    return named


def _weight(matmul: Matmul) -> tuple[str, tuple[int, ...]]:
    return matmul.bare_name, tuple(i for i in matmul.stack if isinstance(i, int))


def _gives_gradient(product: Matmul, site: Matmul, graph: Graph | None = None) -> bool:
    size = lambda atom: math.prod(atom.aval.shape)
    same_line = not graph or graph.nodes[product.path].source == graph.nodes[site.path].source
    return same_line and size(product.eqn.outvars[0]) == size(site.eqn.invars[site.side])
