"""Layers that each library packed and decoded itself (`written/make.py`), sound and then harmed."""

import json
import pathlib

import numpy as np
import pytest
from checkpoints import quantizers as q

from fp8debug.checkpoints.tensor_files import tensors_of

WRITTEN = pathlib.Path(__file__).parent / "written"
TENSORS = {tensor.name: tensor.read() for tensor in tensors_of(WRITTEN / "tensors.safetensors")}
CONFIGS = json.loads((WRITTEN / "configs.json").read_text())
# Without their configs, these cannot be told from one another.
NEED_A_CONFIG = {case for case in CONFIGS if case.startswith("quark_") and "int" in case}
NEED_A_CONFIG -= {"quark_int8_rows"}
ONE_OF_EACH = ["ct_int4_zeros", "gptq_act_order", "awq", "nf4", "quark_uint4", "bnb_int8"]
SCALES = ("weight_scale", "scales", "weight.absmax", "SCB", "scale")
CODES = ("weight_packed", "qweight", "weight")


def named(parts, names):
    return next(name for name in names if name in parts)


@pytest.fixture
def written(tmp_path):
    """Saves a case after `harm`. Returns its folder, and the options that compare it."""

    def written(case, harm=lambda parts: None, config=(), against=None):
        own = (name for name in TENSORS if name.startswith(f"{case}/"))
        parts = {name.split("/")[1]: TENSORS[name].copy() for name in own}
        decoded = parts.pop("decoded")
        harm(parts)
        (folder := tmp_path / "model").mkdir(exist_ok=True)
        tensors = {f"up.{name}": np.array(x, order="C") for name, x in parts.items()}
        norm = {"norm.weight": np.ones(2, np.float32)}
        q.save(folder / "model.safetensors", tensors | norm)
        stated = {} if config is None else {"quantization_config": CONFIGS[case] | dict(config)}
        (folder / "config.json").write_text(json.dumps(stated))
        original = TENSORS["odd_original" if "odd" in case else "original"]
        original = {"up.weight": decoded if against == "decoded" else original}
        return folder, "--json", "--against", q.save(tmp_path / "o.safetensors", original | norm)

    return written


@pytest.fixture
def said(scan):
    def said(*arguments):
        found = scan(*arguments)["findings"]
        return "\n".join(f"{finding['kind']}: {finding['cause']}" for finding in found)

    return said


@pytest.mark.parametrize("config", [(), None], ids=["config", "no config"])
@pytest.mark.parametrize("case", CONFIGS)
def test_the_values_are_those_of_the_librarys_own_decoder(scan, written, case, config):
    arguments = written(case, config=config, against="decoded")
    if config is None and case in NEED_A_CONFIG:
        found = scan(arguments[0], status=2)
        assert "needs its config.json" in found["left_out"][0]["reason"] and not found["findings"]
        return
    found = scan(*arguments, status=0)
    (row,) = (row for row in found["tensors"] if row["layout"])
    assert row["amax"] == pytest.approx(abs(TENSORS[f"{case}/decoded"]).max(), rel=1e-6)
    assert row["error"]["max_error"] <= 1e-6 * row["amax"] and len(found["tensors"]) == 2


@pytest.mark.parametrize("case", CONFIGS)
def test_a_sound_layer_has_no_finding(scan, written, case):
    arguments = written(case)
    scan(arguments[0], status=0)
    scan(*arguments, status=0)


def to_scales(function):
    def harm(parts):
        name = named(parts, SCALES)
        parts[name] = function(parts[name])

    return harm


def first_is(value):
    return to_scales(lambda s: np.where(np.arange(s.size).reshape(s.shape), s, s.dtype.type(value)))


def fill(byte):
    return lambda parts: parts[named(parts, CODES)].view(np.uint8).fill(byte)


@pytest.mark.parametrize("case", ONE_OF_EACH)
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda parts: parts.pop(named(parts, SCALES)), "missing_scale: its scale is missing"),
        (to_scales(lambda s: s.ravel()[1:]), "misshapen_scale"),
        (first_is(np.nan), "nonfinite_scale"),
        (first_is(0), "zero_scale"),
        (first_is(-0.01), "negative_scale"),
        (to_scales(lambda s: s * np.float32(1e5)), "weights reach"),
    ],
)
def test_a_harmed_scale_is_named(written, said, case, harm, cause):
    assert cause in said(written(case, harm)[0])


@pytest.mark.parametrize(
    ("case", "zeros", "top"),
    [("ct_int4", 0x88, 0xF0), ("gptq", 0x88, 0xFF), ("nf4", 0x77, 0xF0), ("v4_fp4", 0x80, 0x7F)],
)
def test_dead_and_saturated_codes(written, said, case, zeros, top):
    assert said(written(case, fill(zeros))[0]).startswith("dead_blocks: 100% of the blocks")
    assert said(written(case, fill(top))[0]).startswith("saturated_blocks")


def test_scales_whose_codes_are_missing(scan, written):
    for case in ("ct_int4", "nf4", "v4_fp8"):
        folder = written(case, lambda parts: parts.pop(named(parts, CODES)))[0]
        assert [f["kind"] for f in scan(folder)["findings"]] == ["missing_weight"]


def test_zeros_as_each_library_stores_them_are_no_fault(scan, written):
    def bitsandbytes(parts):  # A GPU divides 0 by 0, and the NaN becomes the first code.
        parts["weight"][:32], parts["weight.absmax"][0] = 0, 0

    def awq(parts):  # The code for zero is then also the lowest.
        parts["qweight"][:32, 0], parts["qzeros"][0, 0], parts["scales"][0, :8] = 0, 0, 1e-5 / 15

    assert "All zeros: 1 block." in scan(written("nf4", bitsandbytes)[0], "--all", status=0)
    assert "All zeros: 8 blocks." in scan(written("awq", awq)[0], "--all", status=0)


@pytest.mark.parametrize(
    ("case", "harm", "cause"),
    [
        ("awq", lambda parts: parts.pop("qzeros"), "zero points are missing (up.qzeros)"),
        ("ct_int4_zeros", lambda parts: parts.pop("weight_zero_point"), "zero points are missing"),
        ("gptq", lambda parts: parts.update(qzeros=parts["qzeros"][:1]), "not one for each scale"),
        ("gptq_act_order", lambda parts: parts.pop("g_idx"), "up.g_idx is missing"),
        ("gptq_act_order", lambda parts: parts["g_idx"].put(3, 2), "does not deal its 64 columns"),
        ("nf4_double_bf16", lambda parts: parts["weight.nested_absmax"].fill(np.nan), "is NaN"),
    ],
)
def test_zero_points_and_groups_are_checked(written, said, case, harm, cause):
    assert cause in said(written(case, harm)[0])


def reordered(order, *names):
    """Field `i` of each int32 takes what field `order[i]` held."""

    def harm(parts):
        for name in names:
            words = parts[name].view(np.uint32)
            fields = ((words >> 4 * k & 15) << 4 * i for i, k in enumerate(order))
            parts[name] = sum(fields).view(np.int32)

    return harm


def swapped(parts):
    data = parts[named(parts, CODES)].view(np.uint8)
    data[...] = data << 4 | data >> 4


def added(name, number):
    return lambda parts: np.add(parts[name], number, out=parts[name])


UNDO_AWQ = 0, 4, 1, 5, 2, 6, 3, 7


@pytest.mark.parametrize(
    ("case", "harm", "config", "cause"),
    [
        ("nf4", swapped, {}, "code_order: its codes lie in each word low nibble first"),
        ("v4_fp4", swapped, {}, "code_order: its codes lie in each word high nibble first"),
        ("quark_mxfp4", swapped, {}, "code_order: its codes lie in each word high nibble first"),
        ("ct_int4", swapped, {}, "code_order: its codes lie in each word in the order 1 0 3 2"),
        ("gptq_act_order", reordered(range(7, -1, -1), "qweight"), {}, "order 7 6 5 4 3 2 1 0,"),
        ("awq", reordered(UNDO_AWQ, "qweight"), {}, "its codes lie in each word in the order 0 1"),
        ("awq", reordered(UNDO_AWQ, "qweight", "qzeros"), {}, "its codes and zero points lie"),
        ("awq", reordered(UNDO_AWQ, "qzeros"), {}, "code_order: its zero points lie"),
        ("quark_uint4", lambda _: None, {"export": {"pack_method": "order"}}, "order 0 2 4 6 1"),
        ("gptq", lambda p: np.random.default_rng(0).shuffle(p["g_idx"]), {}, "quantized in order"),
        ("gptq", lambda _: None, {"checkpoint_format": "gptq_v2"}, "each is one too low"),
        ("gptq_act_order", added("qzeros", 0x11111111), {}, "each is one too high"),
        ("gptq_int8", added("qzeros", -0x01010101), {}, "each is one too low"),
        ("awq", added("qzeros", -0x11111111), {}, "zero_point: its zero points are off by one"),
        ("ct_int8_tensor", added("weight_zero_point", 1), {}, "each is one too high"),
        ("ct_int4", lambda p: p["weight_packed"].view(np.uint8).__ixor__(0x88), {}, "top bit"),
    ],
)
def test_the_original_names_another_convention(written, said, case, harm, config, cause):
    (line,) = said(*written(case, harm, config)).splitlines()
    assert cause in line and "with that mended, it is" in line


@pytest.mark.parametrize(
    ("case", "cause"),
    [("gptq", "all are 7, where a symmetric grid has 8"), ("gptq_act_order", "average 1.0")],
)
def test_zero_points_off_by_one_show_without_the_original(written, said, case, cause):
    assert cause in said(written(case, config={"checkpoint_format": "gptq_v2"})[0])


def test_gptqs_second_format_stores_the_zero_points_as_they_are(scan, written):
    config = {"checkpoint_format": "gptq_v2"}
    arguments = written("gptq_act_order", added("qzeros", 0x11111111), config, "decoded")
    assert scan(*arguments, status=0)["tensors"][0]["error"]["max_error"] < 1e-7


def test_a_layer_may_have_its_own_scheme(scan, written):
    dynamic = {"-:other": {}, "+:u.*": {"bits": 8, "group_size": -1}}
    scan(*written("gptq_int8", config={"bits": 4, "group_size": 32, "dynamic": dynamic}), status=0)
    own, others = (CONFIGS[case]["global_quant_config"] for case in ("quark_int4", "quark_uint4"))
    config = {"global_quant_config": others, "layer_quant_config": {"*p": own}}
    scan(*written("quark_int4", config=config), status=0)


def test_a_config_in_a_file_of_its_own(scan, written):
    folder, *options = written("gptq", added("qzeros", 0x11111111), config=None)
    scan(folder, *options)
    stated = {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}
    (folder / "quantize_config.json").write_text(json.dumps(stated))
    scan(folder, *options, status=0)


def without(*names):
    return lambda parts: [parts.pop(name) for name in list(parts) if name.startswith(names)]


def renamed(**names):
    return lambda parts: parts.update({new: parts.pop(old) for new, old in names.items()})


def state(**changes):
    def harm(parts):
        name = "weight.quant_state.bitsandbytes__nf4"
        stated = json.loads(parts[name].tobytes()) | changes
        parts[name] = np.frombuffer(json.dumps(stated).encode(), np.uint8)

    return harm


@pytest.mark.parametrize(
    ("case", "harm", "config", "reason"),
    [
        ("nf4_double_bf16", without("weight.quant_state"), None, "quant_state is missing"),
        ("nf4_double_bf16", without("weight."), {}, "the shape of bitsandbytes' codes"),
        ("nf4_double_bf16", without("weight.nested"), {}, "nested_quant_map is missing"),
        ("nf4", state(shape=[32, 32]), {}, "1,024 bytes are not the [32, 32] codes"),
        ("nf4", state(blocksize=0), {}, "blocksize gives a block of 1 by 0"),
        ("nf4", lambda parts: parts["weight.quant_map"].fill(0), {}, "quant_map is not that of"),
        ("gptq", lambda p: p.update(qweight=p["qweight"].view("f4")), {}, "float32[8, 32] with"),
        ("gptq", renamed(B="qweight", s="scales"), {}, "no known layout"),
        ("gptq", renamed(W_q="qweight", scale="scales"), None, "no known layout"),
        ("gptq", lambda _: None, {"bits": 3}, "its config says gptq, 3 bits"),
        ("gptq", lambda _: None, {"quant_method": "auto-round"}, "its config says auto-round"),
        ("awq", lambda _: None, {"version": "GEMV"}, "its config says awq gemv"),
        ("ct_int4", without("weight_shape"), None, "needs its config.json"),
    ],
)
def test_codes_that_cannot_be_decoded_are_never_read_as_floats(
    scan, written, case, harm, config, reason
):
    found = scan(written(case, harm, config)[0], status=2)
    ((name, why),) = (item.values() for item in found["left_out"])
    assert reason in why and name not in [row["name"] for row in found["tensors"]]


@pytest.mark.parametrize("size", [0, -128, 0.5, float("inf"), float("nan"), "wide", [32]])
@pytest.mark.parametrize(
    ("case", "field"),
    [("gptq", "group_size"), ("awq", "bits"), ("v4_fp8", "weight_block_size")],
)
def test_an_impossible_size_in_the_config_is_named(scan, written, case, field, size):
    config = {field: [128, size] if "block" in field else size}
    assert f"({field} " in scan(written(case, config=config)[0], status=2)


def test_gpt2s_layers_are_turned_by_the_libraries_that_replace_them(scan, written):
    folder, *options, path = written("gptq", lambda parts: parts.update(bias=np.ones(32, "f4")))
    ones = {"up.bias": np.ones(32, "f4"), "norm.weight": np.ones(2, "f4")}
    q.save(path, ones | {"up.weight": TENSORS["original"].T.copy()})
    scan(folder, *options, path, status=0)
