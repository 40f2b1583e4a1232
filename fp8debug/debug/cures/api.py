"""`fix`: the function with the cures of its findings."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from fp8debug import compat
from fp8debug.debug.cures.curing import Curing
from fp8debug.debug.cures.edits import Edit, Widen
from fp8debug.debug.cures.positions import paths_at
from fp8debug.findings import Finding
from fp8debug.messages import printable
from fp8debug.program.call import Call

T = TypeVar("T")


def fix(fn: Callable[..., T], findings: Finding | Iterable[Finding]) -> Callable[..., T]:
    """Applies the cures that `fd.diagnose` has tried, with no edit to the model.

    A cure is tied to expressions of the source, so it holds for other arguments and shapes, in
    every layer that runs those lines, and in the backward pass. Diagnose again after an edit.

    Args:
        fn: The function that was diagnosed, or another that runs the same lines.
        findings: All of its findings, some of them, or one.

    Returns:
        A function like `fn`, which works under `jit`, `grad`, `vmap` and shardings. It traces `fn`
        at each call, so put `jax.jit` around it, or `nnx.jit` for NNX, with any donation. Its
        results keep their dtypes, unless a cure says that it returns one in float32.

    Raises:
        ValueError: If there are findings, and it can cure none. If it can cure some, it warns of
            the rest. Either message has the changes that are left for you to make.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> waves, positions = lambda t: jnp.sin(t.astype(jnp.bfloat16)), jnp.arange(8001, 8065)
        >>> fixed = fd.fix(waves, fd.diagnose(waves, positions))
        >>> print(waves(positions)[0], fixed(positions)[0], f"{jnp.sin(8001.0):.2f}")
        0.996094 0.59375 0.59
    """
    listed = [*findings] if isinstance(findings, Iterable) else [findings]
    if not all(isinstance(finding, Finding) for finding in listed):
        raise TypeError(f"fix takes what fd.diagnose returned, or a part of it, not {findings!r}.")
    cures = {finding: _edits(finding) for finding in listed}
    if left := [_left_to_do(finding) for finding, edits in cures.items() if not edits]:
        if not any(cures.values()):
            raise ValueError("\n".join(["No rewrite cures these findings:", *left]))
        warnings.warn("\n".join(["No rewrite cures these, so they remain:", *left]), stacklevel=2)

    @functools.wraps(fn, updated=())
    def fixed(*args: object, **kwargs: object) -> T:
        with compat.numbers_as_written():
            call = Call.of(fn, args, kwargs).without_refs()
        curing = Curing(call, (edit for edits in cures.values() for edit in edits))
        is_wide = lambda edit: isinstance(edit, Widen) and paths_at(call.graph, edit.positions)
        is_lost = lambda edit: edit in curing.unmatched and not is_wide(edit)
        for finding, edits in cures.items():
            if edits and all(map(is_lost, edits)):
                raise ValueError(
                    f"This call does not run what the cure for {finding.where} changes. Diagnose "
                    "it, if the code has changed, or leave that finding out."
                )
        return cast(T, call.signature.finish(curing.run(call)))

    return fixed


def _edits(finding: Finding) -> list[Edit]:
    return [edit for edit in finding.cure.edits if isinstance(edit, Edit)] if finding.cure else []


def _left_to_do(finding: Finding) -> str:
    change = finding.cure.change if finding.cure else finding.remedy
    return printable(f"- {': '.join(filter(None, [finding.title, finding.where]))}. {change}")
