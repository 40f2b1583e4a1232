"""Compares two runs of examples/gpt2_train.py. `.ci/check_gpu.py` uses it too."""

import pathlib
import sys

import pytest

import fp8debug as fd

SCRIPT = pathlib.Path(__file__).parents[1] / "examples" / "gpt2_train.py"
# The model's own sums round differently on each layout, which tips a few values over an edge.
SLACK = {"underflows%": 0.01, "mxfp8_underflows%": 0.01, "sqnr_db": 0.01}


def assert_same_runs(got, want):
    got, want = fd.load_run(got), fd.load_run(want)
    places = lambda run: [(r.step, r.layer, r.tensor, r.count, list(r.stats)) for r in run]
    assert places(got) == places(want) and len(want) == 2 * 25 * 3
    for ours, theirs in zip(got, want, strict=True):
        for name, value in theirs.stats.items():
            expected = pytest.approx(value, rel=1e-3, abs=SLACK.get(name, 0))
            assert ours.stats[name] == expected, (name, ours, theirs)


if __name__ == "__main__":
    assert_same_runs(*sys.argv[1:])
    print("Every record is that of one CPU device.")
