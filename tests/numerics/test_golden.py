"""Every golden case, on the shell that the machine picks: Mosaic on a GPU, and XLA elsewhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from golden import (
    ARRAYS,
    INPUTS,
    MANIFEST,
    assert_arrays,
    assert_same_floats,
    assert_stats,
    recipe_and_scale,
    stat_names,
    tensor,
)

import fp8debug as fd
from pallas_kernels import formats
from pallas_kernels.floats import bits
from pallas_kernels.formats import FORMATS
from pallas_kernels.scaling import SharedExponent

FLUSHES_SUBNORMALS = jax.default_backend() == "cpu"
ON_GPU = fd.implementation_for("mxfp8") == "mosaic"


def entries(items):
    skip = pytest.mark.skipif(FLUSHES_SUBNORMALS, reason="the CPU backend flushes subnormals")
    return [pytest.param(e, id=e["id"], marks=[skip] * e.get("needs_subnormals", 0)) for e in items]


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def run(x, recipe, scale, orientation, names, implementation):
    options = {"scale": scale, "implementation": implementation}
    q = fd.quantize(x, recipe, orientation, **options)
    return q.data, q.scale_inv, q.dequantize(jnp.float32), fd.stats(x, names, recipe, **options)


def check_case(case, implementation):
    want = stat_names(case, case["stats"])
    static = *recipe_and_scale(case), case["orientation"], tuple(want), implementation
    if implementation == "auto" and ON_GPU:
        assert "@mosaic_gpu" in run.lower(tensor(case["input"]), *static).as_text()
    *arrays, stats = run(tensor(case["input"]), *static)
    assert_arrays(case, *arrays)
    assert_stats(stats, want)


@pytest.mark.parametrize("case", entries(MANIFEST["cases"]))
def test_case(case):
    check_case(case, "auto")


def hardest_of_each_kind():
    """For each recipe, block, orientation and format, a case that is ragged if there is one."""
    cases = [case for case in MANIFEST["cases"] if not case["needs_subnormals"]]
    cases.sort(key=lambda case: "ragged" in case["input"])
    kind = lambda c: (c["recipe"], str(c["block"]), c["orientation"], c["format"])
    return list({kind(case): case for case in cases}.values())


@pytest.mark.parametrize("case", entries(hardest_of_each_kind()))
def test_case_in_the_mosaic_interpreter(case):
    with jax.default_device(jax.devices("cpu")[0]):
        check_case(case, "interpret")


@pytest.mark.parametrize("entry", entries(INPUTS.values()))
def test_statistics_of_input(entry):
    x = tensor(entry["id"])
    mean_abs = np.abs(x.astype(np.float64)).mean()
    assert_stats(fd.stats(x, list(entry["stats"])), entry["stats"], mean_abs)


@pytest.mark.parametrize("cast", entries(MANIFEST["casts"]))
def test_cast(cast):
    x, codes, values = (ARRAYS[cast[name]] for name in ("input", "codes", "values"))
    if (
        cast["format"] == "e8m0"
    ):  # The scale of a block whose amax is x, where the format's max is 1.
        one = type("One", (), {"max": 1.0})
        got = SharedExponent().of_blocks(None, bits(x), one, None, None)[1]
        finite = np.isfinite(x)
        np.testing.assert_array_equal(np.minimum(got, 254)[finite], codes[finite])
        return
    fmt = FORMATS[cast["format"]]
    got = np.asarray(jax.jit(formats.encode, static_argnums=1)(x, fmt)).astype(codes.dtype)
    assert_same_floats(got.view(fmt.dtype), codes.view(fmt.dtype))
    assert_same_floats(jax.jit(formats.decode, static_argnums=1)(codes, fmt), values)
    rounded = jax.jit(formats.nearest, static_argnums=1)(np.abs(x), fmt)
    assert_same_floats(rounded, np.where(np.isnan(x), np.nan, np.abs(values)))


@pytest.mark.parametrize("sequence", entries(MANIFEST["delayed_sequences"]))
def test_delayed_sequence(sequence):
    keys = ("format", "amax_history_len", "amax_compute_algo", "margin")
    recipe = fd.recipe("fp8_delayed_scaling", **{key: sequence[key] for key in keys})
    step = lambda state, amax: (recipe.update_state(state, amax), state["scale"])
    amaxes = np.array([float(amax) for amax in sequence["amax"]], np.float32)
    last, scales = jax.lax.scan(step, recipe.init_state(), amaxes)
    assert_same_floats([*scales, last["scale"]], [float(scale) for scale in sequence["scale"]])
