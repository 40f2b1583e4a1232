"""Says what the call hides from every check."""

from collections.abc import Iterator

from fp8debug import compat
from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import Check
from fp8debug.messages import at
from fp8debug.program.ir import retype
from fp8debug.program.ir.graph import Node
from fp8debug.program.ir.primitives import Nature, nature_of


def check(call: DiagnosedCall) -> Check:
    return Check(lambda readings, earlier: _notes(call), order=100)


def _notes(call: DiagnosedCall) -> Iterator[str]:
    graph = call.graph
    for node in graph.nodes.values():
        if node.name == "bitcast_convert_type" and len({"fnuz" in d.name for d in node.floats}) > 1:
            yield (
                f"At {node.source}, FP8 bytes are read in another format. A byte is worth half as "
                "much in FNUZ as in FN; whether the scale makes up for that cannot be checked."
            )
            break
    if closed := [node for node in graph.nodes.values() if _is_closed(node)]:
        names = ", ".join(dict.fromkeys(node.name for node in closed))
        yield f"Not checked: what happens inside {names}{at(closed[0].source)}."
    if not graph.transposed:
        yield "Not checked: gradients. Pass a loss or the whole train step for those."
    elif not call.states:
        yield "Not checked: the optimizer and its state. Pass the whole train step for those."
    yield (
        "Only this call was checked, with these values. For what a narrower dtype would do, use "
        "fd.check_range or fd.sensitivity; for what the compiler changes, fd.check_accuracy."
    )


def _is_closed(node: Node) -> bool:
    """Whether it computes floats with code that cannot be opened."""
    holds_code = retype.is_fixed(node.eqn) and compat.inner_jaxprs(node.eqn)
    is_foreign = nature_of(node.eqn) is Nature.FOREIGN
    return bool((holds_code or is_foreign) and node.floats and node.eqn.outvars)
