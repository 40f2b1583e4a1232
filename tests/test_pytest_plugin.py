import pathlib
import shutil

import pytest

pytest_plugins = ["pytester"]
EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"
TESTS = """
import os
import numpy as np
import pytest
import fp8debug as fd

@pytest.mark.parametrize("name", ["a/b", "a:b"])
def test_drift(fp8_stats, name):
    x = np.float32([[float(os.environ["VALUE"]) * ord(name[1])]])
    watch = fd.Watch("max", tensors="activation")
    fp8_stats.instrument(lambda p, x: x @ p["up"], watch)({"up": x}, x, step=5)
    fp8_stats.assert_no_drift()
"""


@pytest.fixture
def run(pytester):
    """In this process. pytester forgets what an inner run imports, so JAX's users load first."""
    import flax.nnx  # noqa: F401

    import fp8debug._api
    import fp8debug.testing  # noqa: F401

    return lambda *options: pytester.runpytest_inprocess("-p", "no:xdist", *options)


def test_the_plugin_loads_by_entry_point_without_jax(pytester):
    pytester.makepyfile("""
        import sys

        def test_it(request):
            assert request.config.getoption("--fp8debug-update") is False
            assert not {"jax", "numpy", "fp8debug.testing"} & set(sys.modules)
    """)
    # The plugin of jaxtyping, which Equinox installs, imports NumPy.
    pytester.runpytest_subprocess("-p", "no:jaxtyping").assert_outcomes(passed=1)


def test_a_baselines_life(pytester, run, monkeypatch):
    pytester.makepyfile(test_model=TESTS)
    monkeypatch.setenv("VALUE", "1")
    missing = run()
    missing.assert_outcomes(failed=2)
    missing.stdout.fnmatch_lines(["E*There is no baseline at*--fp8debug-update*"])
    run("--fp8debug-update").assert_outcomes(passed=2)
    files = {p: p.read_text() for p in pytester.path.glob("baselines/test_model/*")}
    assert len(files) == 2
    run().assert_outcomes(passed=2)
    monkeypatch.setenv("VALUE", "2")
    drifted = run()
    drifted.assert_outcomes(failed=2)
    drifted.stdout.fnmatch_lines(["E*'up', activation, step 5: max is 94, but the baseline is 47*"])
    drifted.stdout.no_fnmatch_line("*fp8debug/testing.py*")
    assert files == {path: path.read_text() for path in files}


def test_the_example_passes_against_its_committed_baseline(pytester, run):
    shutil.copy(EXAMPLES / "test_numerics.py", pytester.path)
    shutil.copytree(EXAMPLES / "baselines", pytester.path / "baselines")
    run().assert_outcomes(passed=5)
