"""Every public name. Whatever is not listed here is private.

The types that functions return are here for annotations. Their constructors are not public.
"""

from fp8debug.checkpoints.casting import cast_weights
from fp8debug.config.dumps import Dump, load_dump
from fp8debug.config.kernels import Kernel
from fp8debug.config.rules import Config, Inspect, Quantize, Watch
from fp8debug.config.yaml_reader import load_config
from fp8debug.config.yaml_writer import to_yaml
from fp8debug.debug.accuracy.agreement import Accuracy
from fp8debug.debug.accuracy.api import check_accuracy
from fp8debug.debug.compare.api import compare
from fp8debug.debug.cures.api import fix
from fp8debug.debug.diagnosis.api import diagnose
from fp8debug.debug.float16.autocast import autocast
from fp8debug.debug.float16.range_report import RangeReport
from fp8debug.debug.float16.ranges import check_range
from fp8debug.debug.inputs import load_inputs, random_inputs
from fp8debug.debug.nonfinite.api import find_nonfinite
from fp8debug.debug.nonfinite.guard import NonFiniteError, guard
from fp8debug.debug.nonfinite.origin import NonFiniteOrigin
from fp8debug.debug.nonfinite.trace import Trace, trace_ops
from fp8debug.findings import Cure, Finding, Findings
from fp8debug.messages import RangeWarning
from fp8debug.numerics.quantized import QuantizedArray
from fp8debug.numerics.recipes import Recipe, Scheme, recipe
from fp8debug.numerics.record import Record, merge
from fp8debug.numerics.statistics import Statistic
from fp8debug.numerics.tensors import fake_quantize, implementation_for, quantize, stats
from fp8debug.planning.plan import Plan, load_plan
from fp8debug.planning.planner import plan
from fp8debug.planning.scores import Sensitivity
from fp8debug.planning.sensitivity import sensitivity
from fp8debug.planning.training.plan import TrainingPlan
from fp8debug.program.matmuls.sites import Sites
from fp8debug.report.diff import Comparison, diff_runs
from fp8debug.report.printer import Printer
from fp8debug.report.writer import write_report
from fp8debug.runs.prefix import prefixed
from fp8debug.runs.reader import load_run
from fp8debug.runs.run import Run
from fp8debug.runs.sinks import MetricWriter, Tee, TELogWriter, TensorBoardWriter, flatten
from fp8debug.runs.writer import RunWriter
from fp8debug.watch.api import collect, init_scaling, instrument, sites, value_and_grad
from fp8debug.watch.snapshot import Snapshot

__all__ = [
    "Accuracy",
    "Comparison",
    "Config",
    "Cure",
    "Dump",
    "Finding",
    "Findings",
    "Inspect",
    "Kernel",
    "MetricWriter",
    "NonFiniteError",
    "NonFiniteOrigin",
    "Plan",
    "Printer",
    "Quantize",
    "QuantizedArray",
    "RangeReport",
    "RangeWarning",
    "Recipe",
    "Record",
    "Run",
    "RunWriter",
    "Scheme",
    "Sensitivity",
    "Sites",
    "Snapshot",
    "Statistic",
    "TELogWriter",
    "Tee",
    "TensorBoardWriter",
    "Trace",
    "TrainingPlan",
    "Watch",
    "autocast",
    "cast_weights",
    "check_accuracy",
    "check_range",
    "collect",
    "compare",
    "diagnose",
    "diff_runs",
    "fake_quantize",
    "find_nonfinite",
    "fix",
    "flatten",
    "guard",
    "implementation_for",
    "init_scaling",
    "instrument",
    "load_config",
    "load_dump",
    "load_inputs",
    "load_plan",
    "load_run",
    "merge",
    "plan",
    "prefixed",
    "quantize",
    "random_inputs",
    "recipe",
    "sensitivity",
    "sites",
    "stats",
    "to_yaml",
    "trace_ops",
    "value_and_grad",
    "write_report",
]
