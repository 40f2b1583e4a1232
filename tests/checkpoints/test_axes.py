"""`scan` sees only names and shapes, and must block each kernel as `Watch` does in a program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import fp8debug as fd

RECIPES = ("nvfp4", "mxfp8")


def product(subscripts, *x_shape):
    return lambda w: jnp.einsum(subscripts, np.ones(x_shape, np.float32), w)


def convolution(numbers, *x_shape):
    x, strides = np.ones(x_shape, np.float32), (1,) * (len(x_shape) - 2)
    return lambda w: jax.lax.conv_general_dilated(x, w, strides, "SAME", None, None, numbers)


# The weight's name and shape, its bias's shape, its use, and the axes that this contracts.
USES = {
    "attn/query/kernel": ((40, 3, 8), None, product("bi,ihd->bhd", 1, 40), [0]),
    "attn/out/kernel": ((3, 8, 40), None, product("bhk,hko->bo", 1, 3, 8), [0, 1]),
    "stack/key/kernel": ((2, 40, 3, 8), None, product("lbi,lihd->lbhd", 2, 1, 40), [1]),
    "stack/q_proj/kernel": ((2, 40, 24), None, product("lbi,lio->lbo", 2, 1, 40), [1]),
    "general/kernel": ((8, 20, 6), (20, 6), product("bi,ihd->bhd", 1, 8), [0]),
    "experts/kernel": ((24, 20, 6), None, product("ebi,eio->ebo", 24, 1, 20), [1]),
    "stem/kernel": ((3, 3, 2, 20), None, convolution(("NHWC", "HWIO", "NHWC"), 1, 3, 3, 2), [2]),
    "audio/kernel": ((7, 3, 32), None, convolution(("NHC", "HIO", "NHC"), 1, 7, 3), [1]),
    "stem.weight": ((6, 40, 3, 3), None, convolution(("NCHW", "OIHW", "NCHW"), 1, 40, 3, 3), [1]),
    "conv1.weight": ((6, 40, 3), None, convolution(("NCH", "OIH", "NCH"), 1, 40, 3), [1]),
    "experts.weight": ((2, 6, 40), None, product("ebi,eoi->ebo", 2, 1, 40), [2]),
}
QUICK = ("attn/query/kernel", "attn/out/kernel", "stem.weight")


def kernel(shape):
    rng = np.random.default_rng(0)
    return np.float32(rng.normal(size=shape) * 2.0 ** rng.integers(-12, 4, shape))


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in USES]
)
def test_scan_agrees_with_watch(scan, tmp_path, name):
    shape, bias, use, contracted = USES[name]
    tensors = {name: kernel(shape)}
    if bias:
        tensors[name.replace("kernel", "bias")] = np.ones(bias, np.float32)
    save_file(tensors, path := tmp_path / "m.safetensors")
    row = scan(path, "--json", "--dtype", "float32", "--recipes", *RECIPES, status=0)["tensors"][0]
    asked = [(recipe, stat) for recipe in RECIPES for stat in ("mse", "underflows%")]
    watch = fd.Watch([f"{recipe}_{stat}" for recipe, stat in asked], tensors="weight")
    (record,) = fd.collect(use, watch)(tensors[name])[1].records()
    assert row["contracted"] == contracted
    for recipe, stat in asked:
        assert row["recipes"][recipe][stat] == pytest.approx(record.stats[f"{recipe}_{stat}"], 1e-5)


@pytest.mark.parametrize(
    ("shapes", "plain"),
    [
        (  # GPT-2, whose square matrix is in the order of the other
            {"c_proj.weight": (40, 40), "c_fc.weight": (40, 8), "c_fc.bias": (8,)},
            lambda w: w,
        ),
        ({"c_proj.weight": (40, 40), "c_fc.weight": (8, 40), "c_fc.bias": (8,)}, lambda w: w.T),
        ({"linear/w": (40, 40)}, lambda w: w),  # Haiku
        (  # MaxText, whose layers lie along axis 1
            {"layers/wi/kernel": (40, 3, 48), "layers/wo/kernel": (48, 3, 40)},
            lambda w: w.transpose(1, 0, 2),
        ),
    ],
)
def test_other_arrangements_are_told_from_the_weights_together(scan, tmp_path, shapes, plain):
    tensors, name = {name: kernel(shape) for name, shape in shapes.items()}, next(iter(shapes))
    tensors["plain/kernel"] = np.ascontiguousarray(plain(tensors[name]))
    save_file(tensors, path := tmp_path / "m.safetensors")
    rows = scan(path, "--json", "--dtype", "float32", "--recipes", "nvfp4", status=0)["tensors"]
    errors = {row["name"]: row["recipes"].get("nvfp4") for row in rows}
    assert errors[name] == pytest.approx(errors["plain/kernel"], 1e-5)


def test_the_user_can_state_the_axes(scan, tmp_path):
    w = kernel((3, 8, 40))
    save_file({"attn/out/kernel": w, "mine": w}, path := tmp_path / "m.safetensors")
    options = "--json", "--dtype", "float32", "--recipes", *RECIPES, "--axes"
    known, stated = scan(path, *options, "^mine=0,-2", status=0)["tensors"]
    assert known["recipes"] == stated["recipes"] and stated["contracted"] == [0, 1]
    assert "cannot contract [3] of" in scan(path, *options, "mine=3", status=2)
    assert "REGEX=AXES" in scan(path, *options, "mine", status=2)
    assert "matches no weight" in scan(path, *options, "yours=0", status=2)


def test_a_bias_with_heads_is_no_matrix(scan, tmp_path):
    tensors = {"query/bias": kernel((3, 8)), "layers/norm/scale": kernel((2, 8))}
    save_file(tensors, path := tmp_path / "m.safetensors")
    rows = scan(path, "--json", "--dtype", "float32", status=0)["tensors"]
    assert [row["recipes"] for row in rows] == [{}, {}]
