import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from flax import nnx

import fp8debug as fd

both_kinds = pytest.mark.parametrize("array", [np.asarray, jnp.asarray])


@both_kinds
def test_the_warning_names_each_damaged_weight_and_no_other(array):
    values = {"small": [1e-9, 0, 1], "big": [-1e5, 65519, 65520], "fine": [6e-8, -0.0, 1]}
    params = {"mlp": {name: array(np.float32(v)) for name, v in values.items()}}
    with pytest.warns(fd.RangeWarning) as caught:
        half = fd.cast_weights(params, jnp.float16)
    assert str(caught[0].message).splitlines()[1:] == [
        "  mlp/big: 2 of 3 saturate (up to 100000)",
        "  mlp/small: 1 of 3 flush to zero",
    ]
    assert len(caught) == 1 and caught[0].filename == __file__
    assert half["mlp"]["big"].tolist() == [-65504, 65504, 65504]
    assert type(half["mlp"]["big"]) is type(params["mlp"]["big"])


@both_kinds
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_values_and_counts_match_float64(array, dtype):
    rng, info = np.random.default_rng(0), jnp.finfo(dtype)
    x = np.float32(rng.normal(size=500) * 2.0 ** rng.integers(-140, 30, 500))
    exact, top = x.astype(float), float(info.max)
    below_top = float(np.nextafter(info.max, np.zeros((), dtype)))
    saturated = (abs(exact) >= top + (top - below_top) / 2).sum()
    flushed = ((exact != 0) & (abs(exact) <= float(info.smallest_subnormal) / 2)).sum()
    with pytest.warns(fd.RangeWarning, match=f": {saturated} of 500 sat.*; {flushed} of 500 flush"):
        result = fd.cast_weights(array(x), dtype)
    assert result.dtype == dtype
    np.testing.assert_array_equal(
        np.float64(result), np.float64(exact.clip(-top, top).astype(dtype))
    )


@both_kinds
def test_nonfinite_weights_are_named_and_stay_so(array):
    with pytest.warns(fd.RangeWarning, match="w: 2 of 3 are NaN or Inf already$"):
        half = fd.cast_weights({"w": array(np.float32([np.nan, -np.inf, 1]))}, "float16")
    np.testing.assert_array_equal(half["w"], [np.nan, -np.inf, 1])


def test_float64_is_judged_before_any_rounding():
    with pytest.warns(fd.RangeWarning, match=re.escape("1 of 2 saturate (up to 1e+300); 1 of 2")):
        fd.cast_weights(np.array([1e300, 1e-300]), "bfloat16")


def test_other_leaves_and_shardings_are_kept():
    sharding = jax.NamedSharding(make_mesh((4,), ("x",)), jax.P("x"))
    others = [jnp.arange(3), jax.random.key(0), 0.5, fd.quantize(jnp.ones(4), "fp8_block_scaling")]
    w, *kept = fd.cast_weights([jax.device_put(jnp.ones(8), sharding), *others], "bfloat16")
    assert w.dtype == "bfloat16" and w.sharding == sharding
    assert all(a is b for a, b in zip(kept, others, strict=True))


def test_an_nnx_model():
    model = nnx.Linear(2, 2, kernel_init=nnx.initializers.constant(1e6), rngs=nnx.Rngs(0))
    with pytest.warns(fd.RangeWarning, match="  kernel: 4 of 4 saturate"):
        half = fd.cast_weights(model, "float16")
    assert (half.kernel[...].dtype, model.kernel[...].dtype) == ("float16", "float32")


def test_refusals():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: fd.cast_weights(w, "float16"))(jnp.ones(2))
    with pytest.raises(ValueError, match="not a float dtype"):
        fd.cast_weights({}, "int8")
    with pytest.raises(ValueError, match="holds only scales"):
        fd.cast_weights({}, jnp.float8_e8m0fnu)
