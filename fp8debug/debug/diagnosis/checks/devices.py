"""Says what float32 matmuls would lose on an accelerator, where they multiply fewer bits."""

import dataclasses
import functools
from collections.abc import Iterator

from fp8debug.debug.diagnosis.call import DiagnosedCall
from fp8debug.debug.diagnosis.checks import Check, Diagnosis
from fp8debug.debug.diagnosis.readings import Readings
from fp8debug.debug.rounding.suspects import Switch
from fp8debug.messages import plural
from fp8debug.program.ir.precision import is_coarse, operand_eps, with_eps


def check(call: DiagnosedCall) -> Check:
    graph = call.graph
    is_open = call.device is None and graph.device == "cpu"
    coarse = graph.where(
        lambda n: is_open and is_coarse(n.eqn, "tpu") and n.in_avals[0].dtype == "float32"
    )
    on_a_tpu = {
        Switch(path, i): functools.partial(with_eps, operand_eps(graph.nodes[path].eqn, "tpu"))
        for path in sorted(coarse)
        for i in (0, 1)
        if graph.nodes[path].in_avals[i].dtype == "float32"
    }

    def prepare(readings: Readings) -> Readings:
        return dataclasses.replace(readings, alterations={**readings.alterations, **on_a_tpu})

    def judge(readings: Readings, earlier: Diagnosis) -> Iterator[str]:
        if not coarse or not earlier.is_finite or not (trials := readings.trials).names:
            return
        errors = trials.errors(on_a_tpu)
        worst = int(errors.argmax())
        cost = trials.amount(errors[worst])
        if errors[worst]:
            yield (
                f"{len(coarse)} float32 {plural('matmul', len(coarse))} would multiply TF32 on a "
                f"GPU, and bfloat16 on a TPU. The latter would cost {cost}, in "
                f"{trials.names[worst]}. Pass device='gpu' or 'tpu' to have that checked."
            )

    return Check(judge, order=95, prepare=prepare)
