"""A few operations in a row, computed again on other values beside the program's own run."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.compat import Arrays, Eqn
from fp8debug.program.ir import retype
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.graph import Graph, Node
from fp8debug.program.ir.precision import unrounded
from fp8debug.program.ir.primitives import MATMULS, PARTS, Nature, named

FLOAT32 = np.dtype(np.float32)
CASTS, AFFINE = named(Nature.CAST), named(Nature.ADD, Nature.SCALE) - {"neg"}
# They mean the same for whole numbers as for real ones.
ARITHMETIC = PARTS | MATMULS | named(Nature.ADD, Nature.SUM, Nature.POWER) | {"mul", "cumsum"}


class Passed(NamedTuple):
    inputs: Arrays
    outputs: Arrays


Seen = dict[Path, Passed]  # the operations that have run so far
Chain = Sequence[Node]  # in the order of running, and all of one `trace_of`


def trace_of(node: Node) -> Hashable:
    """Operations can share values only if the same loops, branches and shards are around them."""
    is_traced_apart = lambda frame: (
        frame.control not in (Control.CALL, Control.CUSTOM) or frame.eqn.primitive.name == "remat2"
    )
    return tuple((frame.path, frame.index) for frame in node.frames if is_traced_apart(frame))


def beside(graph: Graph, first: Node, test: Callable[[Node], object]) -> Callable[[Path], bool]:
    """For a walk among the operations that pass a test, and that can be in a chain with `first`."""

    def may_pass(path: Path) -> bool:
        node = graph.nodes[path]
        return bool(len(node.eqn.outvars) == 1 and test(node)) and trace_of(node) == trace_of(first)

    return may_pass


def chain_of(graph: Graph, paths: Collection[Path]) -> Chain:
    return [graph.nodes[path] for path in sorted(paths)]


def source_of(node: Node, operand: int) -> Path | None:
    """What makes an operand, if it is always the same thing."""
    return next(iter(sources)) if len(sources := node.operands[operand]) == 1 else None


def rerun(
    chain: Chain,
    seen: Seen,
    given: Mapping[Path, jax.Array],
    apply: Callable[[Eqn, Arrays], Arrays],
) -> dict[Path, jax.Array]:
    """The chain's results with some values `given`. Operands from outside stay as they were."""
    values = dict(given)
    for node in chain:
        if node.path not in values:
            own = enumerate(seen[node.path].inputs)
            values[node.path] = apply(
                node.eqn, [values.get(source_of(node, i) or (), x) for i, x in own]
            )[0]
    return values


def in_float32(eqn: Eqn, inputs: Arrays) -> Arrays:
    return unrounded(eqn, inputs, FLOAT32)


def as_numbers(eqn: Eqn, inputs: Arrays, dtype: np.dtype = FLOAT32) -> Arrays:
    """An operation of `ARITHMETIC` in `dtype`, whether it was traced for floats or for integers."""
    name = eqn.primitive.name
    count = (
        1 if name in PARTS else 3 if name == "clamp" else 2
    )  # The rest are indices, or the sizes of groups.
    inputs = [*(lax.convert_element_type(x, dtype) for x in inputs[:count]), *inputs[count:]]
    if name in CASTS:
        return inputs
    if name in MATMULS:
        eqn = eqn.replace(params={**eqn.params, "preferred_element_type": dtype})
    return compat.bind(eqn, inputs)


def is_arithmetic(node: Node) -> bool:
    return node.name in ARITHMETIC and not retype.is_fixed(node.eqn)
