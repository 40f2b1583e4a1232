"""A name that stands for several recipes is answered with all of them, and with no other."""

import re

import pytest

import fp8debug as fd
from fp8debug import cli

FP8 = ["fp8_current_scaling", "fp8_delayed_scaling", "fp8_block_scaling"]
FP8 += ["fp8_per_channel", "fp8_weights"]
INT4 = ["int4_groups", "int4_weights"]


def offered(message):
    return re.findall(r"'(.*?)'", str(message).partition("Did you mean")[2])


def refusal(call, *args):
    with pytest.raises(ValueError, match="Unknown") as caught:
        call(*args)
    return caught.value


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        *((word, FP8) for word in ("fp8", "FP8", "float8", "fp8_e4m3", "fp8_per_tensor")),
        (
            "fp4",
            ["nvfp4", "mxfp4", "nvfp4_serving", "nvfp4_weights", "mxfp4_serving", "mxfp4_weights"],
        ),
        ("int", ["int8_per_channel", "int8_groups", "int8_weights", *INT4]),
        ("int4", INT4),
        ("bfloat16", ["bf16"]),
        ("fp8_curent_scaling", FP8[:1]),
        *((word, []) for word in ("fp32", "nvfp8", "mxfp6", "mxint8", "nf4")),
    ],
)
def test_a_recipe(word, meant):
    assert offered(refusal(fd.recipe, word)) == offered(refusal(fd.Quantize, word)) == meant


@pytest.mark.parametrize("base", ["underflows%", "scale_inv_min", "harm"])
def test_the_prefix_of_a_statistic(base):
    assert offered(refusal(fd.Watch, [f"fp8_{base}"])) == [f"{name}_{base}" for name in FP8]


def test_a_config_file_and_the_command_line(tmp_path, capsys):
    path = tmp_path / "debug.yaml"
    path.write_text("mine: {enabled: true, fp8debug: {version: 1, recipe: fp8}}")
    assert offered(refusal(fd.load_config, path)) == FP8
    assert cli.main(["scan", str(tmp_path), "--recipes", "fp8"]) == 2
    assert offered(capsys.readouterr().err) == FP8
