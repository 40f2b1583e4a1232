"""Records made by hand."""

import numpy as np

import fp8debug as fd
from fp8debug.numerics.partials import Partial
from fp8debug.report.findings import judge
from fp8debug.report.timeline import Timeline
from fp8debug.runs.run import as_run

SIZE = 10_000
HOSTILE = '</script><img src=x onerror="document.title=`hit`">\x1b[31m{{7*7}}'


def described(x, step, layer="fc1", tensor="activation", **facts):
    """A record of the values `x`, with a partial of each family, from their definitions."""
    x = np.asarray(x, np.float64)
    n, d = float(x.size), x - x.flat[0]
    bins = np.where(x == 0, 0, np.frexp(x)[1] + 127).ravel()
    partials = {
        "cur_amax": Partial("max", (np.abs(x).max(),)),
        "mean": Partial("mean", (x.mean(), n)),
        "l2_norm": Partial("norm", (np.sqrt((x * x).sum()),)),
        "underflows%": Partial("percent", (float((np.abs(x) < 0.5).sum()), n)),
    }
    if facts.pop("rich", False):
        channels = np.abs(x).reshape(-1, x.shape[-1]).max(0)
        partials |= {
            "std": Partial("std", (x.flat[0], 1.0, n, d.sum(), (d * d).sum())),
            "exponent_histogram": Partial("histogram", (np.bincount(bins, minlength=257) * 1.0,)),
            "top_channel": Partial("top_channel", (channels,)),
            "top_channel_ratio": Partial("top_channel_ratio", (channels,)),
        }
    return fd.Record(step, layer, tensor, partials, x.size, **facts)


def stated(step, stats, layer="fc1", tensor="activation", recipe="mxfp8:e4m3", **facts):
    """A record whose statistics have just these values."""
    partials = {name: Partial("max", (float(value),)) for name, value in stats.items()}
    return fd.Record(step, layer, tensor, partials, SIZE, recipe, **{"quantized": True} | facts)


def course(name, values, also=None, **where):
    """One record a step, in which a statistic takes these values."""
    return [stated(i, {name: value, **(also or {})}, **where) for i, value in enumerate(values)]


def findings(*courses):
    return judge(Timeline(as_run(record for records in courses for record in records))).findings


def assert_same(found, expected):
    label = lambda r: (r.step, r.layer, r.tensor, r.count, r.recipe, r.quantized, list(r.stats))
    assert list(map(label, found)) == list(map(label, expected))
    for a, b in zip(found, expected, strict=True):
        for name, value in b.stats.items():
            np.testing.assert_array_equal(a.stats[name], value, err_msg=name)
