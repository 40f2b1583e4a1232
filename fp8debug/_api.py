"""Every public name. Whatever is not listed here is private."""

from fp8debug.config.rules import Config, Inspect, Quantize, Watch
from fp8debug.numerics.quantized import QuantizedArray
from fp8debug.numerics.recipes import Recipe, Scheme, recipe
from fp8debug.numerics.statistics import Statistic
from fp8debug.numerics.tensors import fake_quantize, implementation_for, quantize, stats
from fp8debug.runs.record import Record, merge

__all__ = [
    "Config",
    "Inspect",
    "Quantize",
    "QuantizedArray",
    "Recipe",
    "Record",
    "Scheme",
    "Statistic",
    "Watch",
    "fake_quantize",
    "implementation_for",
    "merge",
    "quantize",
    "recipe",
    "stats",
]
