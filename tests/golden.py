"""The golden vectors in `data/`, and the tolerances that go with them."""

import json
import pathlib

import jax.numpy as jnp
import numpy as np

import fp8debug as fd
from fp8debug.numerics import hadamard
from pallas_kernels.formats import FORMATS

DATA = pathlib.Path(__file__).parent / "data"
MANIFEST = json.loads((DATA / "manifest.json").read_text())
ARRAYS = np.load(DATA / "arrays.npz")
INPUTS = {entry["id"]: entry for entry in MANIFEST["inputs"]}
RELATIVE = {"mean": 1e-5, "l1_norm": 1e-5, "l2_norm": 1e-5, "std": 1e-4, "mse": 1e-4}


def tensor(name):
    return ARRAYS[INPUTS[name]["array"]].astype(jnp.dtype(INPUTS[name]["dtype"]))


def recipe_and_scale(case):
    options = dict(case["options"])
    scale = options.pop("scale", None)
    return fd.recipe(case["recipe"], format=case["format"], block=case["block"], **options), scale


def stat_names(case, names):
    suffix = "_columnwise" if case["orientation"] == "columnwise" and case["block"] else ""
    return {name + suffix: float(value) for name, value in names.items()}


def assert_stats(got, want, mean_abs=0.0):
    for name, value in want.items():
        base, absolute = name.removesuffix("_columnwise"), 0.0
        relative = 0 if base in ("min", "max", "cur_amax") else RELATIVE.get(base, 1e-6)
        if "dynamic_range" in name:
            relative, absolute = 0, 1e-4
        absolute = {"mean": 1e-5 * mean_abs, "mse": 1e-37}.get(base, absolute)
        absolute = absolute if np.isfinite(absolute) else 0
        np.testing.assert_allclose(float(got[name]), float(value), relative, absolute, err_msg=name)


def assert_same_floats(got, want):
    """Bit for bit, but any NaN equals any other."""
    got, want = (np.asarray(a).astype(np.float32) for a in (got, want))
    assert got.shape == want.shape
    canonical = lambda a: np.where(np.isnan(a), np.float32("nan"), a).view(np.uint32)
    np.testing.assert_array_equal(canonical(got), canonical(want))


def expected_scale_inv(case):
    scales = ARRAYS[case["scales"]]
    if case["recipe"] == "mxfp8":
        return np.exp2(scales.astype(np.float64) - 127).astype(np.float32)
    if case["recipe"] == "nvfp4":
        values = scales.view(jnp.float8_e4m3fn).astype(np.float32)
        return values * np.float32(float(case["tensor_scale"]))
    return scales


def assert_arrays(case, data, scale_inv, restored):
    assert data.dtype == FORMATS[case["format"]].dtype
    assert_same_floats(data, ARRAYS[case["codes"]].view(data.dtype))
    assert_same_floats(scale_inv, expected_scale_inv(case))
    if case["options"].get("random_hadamard_transform"):  # The vectors hold the rotated values.
        rotated = hadamard.rotate(restored.reshape(1, -1, restored.shape[-1]), columnwise=True)
        np.testing.assert_allclose(rotated.ravel(), ARRAYS[case["dequantized"]].ravel(), atol=1e-4)
    else:
        assert_same_floats(restored, ARRAYS[case["dequantized"]])
