"""What to call a harmful rounding, and what to try against it."""

from collections.abc import Sequence

import jax
import numpy as np

from fp8debug.debug.rounding.search import Culprit
from fp8debug.messages import typed
from fp8debug.program.ir.graph import Node
from fp8debug.program.ir.precision import is_coarse
from fp8debug.program.ir.primitives import ACCUMULATIONS, MATMULS, Nature, named

_ADDS = named(Nature.ADD)


def advice(culprit: Culprit, nodes: Sequence[Node], wide: np.dtype) -> tuple[str, str]:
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


def _for_more_digits(nodes: Sequence[Node], wide: np.dtype) -> str:
    names, is_backward = {node.name for node in nodes}, nodes[0].is_transposed
    if is_coarse(nodes[0].eqn):
        return "It multiplies fewer bits than its operands have. Give it precision='highest'."
    if wide == np.float64:
        return "Rearrange it so that large numbers do not cancel or wrap, or use float64."
    if any(node.name in _ADDS and node.scope.path in node.sources for node in nodes):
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
