"""Says what float32 matmuls would lose on an accelerator, where they multiply fewer bits."""

import dataclasses
import functools
from collections.abc import Iterator

from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import Check, Diagnosis
from fp8debug.debug.diagnosis.readings import Readings
from fp8debug.debug.rounding.suspects import Switch
from fp8debug.program.ir.precision import is_coarse, operand_eps, with_eps


def check(call: DiagnosedCall) -> Check:
    graph = call.graph
    is_what_if = call.device is None and graph.device == "cpu"
    device = "tpu" if is_what_if else graph.device
    is_float32 = lambda node: all(aval.dtype == "float32" for aval in node.in_avals[:2])
    coarse = graph.where(lambda node: is_coarse(node.eqn, device) and is_float32(node))
    narrowed = {
        Switch(path, i): functools.partial(with_eps, operand_eps(graph.nodes[path].eqn, device))
        for path in sorted(coarse)
        for i in (0, 1)
        if is_what_if
    }

    def prepare(readings: Readings) -> Readings:
        return dataclasses.replace(readings, alterations={**readings.alterations, **narrowed})

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[str]:
        if not coarse or not earlier.is_finite or not (trials := readings.trials).names:
            return
        errors = trials.errors(narrowed or trials.slots.keys() & map(Switch, coarse))
        if errors[worst := int(errors.argmax())]:
            yield (
                f"A float32 matmul at default precision multiplies TF32 on a GPU, and bfloat16 on "
                f"a TPU. On a {device.upper()}, the {len(coarse)} here "
                f"{'would cost' if is_what_if else 'cost'} {trials.amount(errors[worst])}, in "
                f"{trials.names[worst]}." + " Pass device= to have that judged." * is_what_if
            )

    return Check(judge, order=95, prepare=prepare)
