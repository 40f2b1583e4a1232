"""What `check_accuracy` returns."""

import dataclasses

from fp8debug.display import Displayed, Parts, Table, spaced
from fp8debug.findings import Finding
from fp8debug.program.stepping import Operation

_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class OutputError:
    """How far one output is from the reference's."""

    output: str
    dtype: str
    error: float  # the L2 norm of the difference over that of the reference
    max_abs_error: float
    tolerance: float
    # How far roundings to 16 bits before the call may have moved the reference itself.
    doubt: float = 0.0

    @property
    def ok(self) -> bool:
        """Whether both the error and the doubt are within the tolerance."""
        return self.error <= self.tolerance and self.doubt <= self.tolerance


@dataclasses.dataclass(frozen=True)
class Divergence(Operation):
    """The operation at which two runs part, with its result's relative L2 error."""

    error: float
    tolerance: float


@dataclasses.dataclass(frozen=True, repr=False)
class Agreement(Displayed):
    """One comparison of two runs."""

    title: str
    outputs: tuple[OutputError, ...]
    first: Divergence | None  # the first operation whose error lasts until an output

    @property
    def ok(self) -> bool:
        """Whether every output is known to be within its tolerance."""
        return all(output.ok for output in self.outputs)

    def _parts(self) -> Parts:
        failed = sum(not output.error <= output.tolerance for output in self.outputs)
        doubted = [output for output in self.outputs if output.doubt > output.tolerance]
        verdict = "cannot tell" if doubted else "they agree"
        if failed:
            verdict = f"{failed} of {len(self.outputs)} outputs differ"
        yield f"{self.title}: {verdict}"
        for output in sorted(doubted, key=lambda output: -output.doubt)[:1]:
            yield (
                f"An array was rounded to 16 bits before either run, which may have moved "
                f"{output.output} by up to {output.doubt:.3g}."
            )
        if self.first:
            yield f"First to diverge, by {self.first.error:.3g}: {self.first.place}"
        elif failed:
            yield "No one operation diverges when their results are compared one by one."
        worst = sorted(self.outputs, key=lambda o: (o.ok, -o.error))[:_SHOWN]
        rows = [(o.output, o.dtype, o.error, o.tolerance, o.max_abs_error) for o in worst]
        yield Table(("output", "dtype", "error", "tolerance", "max abs error"), rows, 2)
        if len(self.outputs) > _SHOWN:
            yield f"... and {len(self.outputs) - _SHOWN} with smaller errors"


@dataclasses.dataclass(frozen=True, repr=False)
class Accuracy(Displayed):
    """The two comparisons of `check_accuracy`.

    Each has `ok`, `outputs` with every output's `error` and `tolerance`, and `first`, the first
    operation whose error lasts until an output.

    Attributes:
        compiled: The jitted function against its operations, run one by one.
        precision: Those operations against the reference of `diagnose`: the same in float32, or
            in float64 if none is narrower. None if the function is in float64 already.
        nonfinite: The outputs that hold a NaN or an Inf in the eager run.
        findings: Those of `diagnose`. There are none if a `tolerance` was given.
    """

    compiled: Agreement
    precision: Agreement | None
    nonfinite: tuple[str, ...]
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether both comparisons agree, and there is no finding."""
        is_precise = self.precision is None or self.precision.ok
        return self.compiled.ok and is_precise and not self.findings

    @property
    def _verdict(self) -> str:
        if self.findings:
            return f"Not accurate. {self.findings[0].title}: {self.findings[0].where}"
        for each in filter(None, (self.compiled, self.precision)):
            if not all(output.error <= output.tolerance for output in each.outputs):
                return f"Not accurate. {each.title}: the outputs differ."
        if not self.ok:
            return "Cannot tell, since an array was rounded before the call."
        return (
            "Every output is within its tolerance"
            + ", but some are not finite" * bool(self.nonfinite)
            + "."
        )

    def _parts(self) -> Parts:
        nothing_higher = ["There is no precision above float64 to compare."]
        precision = self.precision._parts() if self.precision else nothing_higher
        bad = [f"{output} is not finite; see fd.find_nonfinite." for output in self.nonfinite[:1]]
        found = (str(finding).splitlines() for finding in self.findings)
        return spaced([[self._verdict], self.compiled._parts(), precision, bad, *found])
