"""What the features of a file do to a model."""

import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import fp8debug as fd

RNG = np.random.default_rng(0)
W, X, DY = (np.float32(RNG.normal(size=shape)) for shape in [(32, 16), (16, 32), (16, 16)])
PARAMS = {"h_1": {"fc1": W}}
FP6 = fd.recipe("mxfp8", format="e2m3")
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def loss(params, x):
    return jnp.sum((x @ params["h_1"]["fc1"]) * DY)


def feature(name, keys):
    return f"{name}: {{enabled: true, {keys}}}"


def rounded(x, dtype, scaled=True):
    scale = np.float32(ml_dtypes.finfo(dtype).max) / abs(x).max() if scaled else np.float32(1)
    return np.float64((x * scale).astype(dtype)) / scale


def stats(config, step=0):
    _, snapshot = fd.collect(loss, config)(PARAMS, X, step=step)
    return {record.tensor: record.stats for record in snapshot.records()}


def assert_gemms(config, fprop, dgrad, wgrad, **options):
    fn = jax.jit(fd.value_and_grad(loss, config, argnums=(0, 1)))
    (value, (params, dx)), _ = fn(PARAMS, X, **options)
    np.testing.assert_allclose(value, np.sum(fprop * DY), rtol=1e-4)
    np.testing.assert_allclose(dx, dgrad, atol=1e-4)
    np.testing.assert_allclose(params["h_1"]["fc1"], wgrad, atol=1e-4)


def test_fake_quant_and_a_disabled_gemm_override_the_recipe(load_features):
    file = load_features(
        feature("FakeQuant", "gemms: fprop, tensors: weight, quant_format: FP8E5M2"),
        feature("DisableQuantizationGEMM", "gemms: dgrad"),
        layers="{exact_layer_names: h_1.fc1}",
    )
    config = fd.Config(fd.Quantize("fp8_current_scaling"), file)
    assert_gemms(config, X @ rounded(W, E5M2), DY @ W.T, rounded(X, E4M3).T @ rounded(DY, E5M2))


def test_a_disabled_layer(load_features):
    config = fd.Config(fd.Quantize("nvfp4"), load_features(feature("DisableQuantizationLayer", "")))
    assert_gemms(config, X @ W, DY @ W.T, X.T @ DY)


def test_per_tensor_scaling_keeps_the_format_and_needs_delayed_scaling(load_features):
    file = load_features(
        feature("DisableQuantizationGEMM", "gemms: [fprop, wgrad]"),
        feature("PerTensorScaling", "gemms: [dgrad, wgrad], tensors: gradient"),
    )
    config = fd.Config(fd.Quantize(fd.recipe("fp8_delayed_scaling", format="e4m3")), file)
    dy, first_step = rounded(DY, E4M3), fd.init_scaling(loss, config, PARAMS, X)
    assert_gemms(config, X @ W, dy @ rounded(W, E4M3, False).T, X.T @ dy, scaling=first_step)
    with pytest.raises(ValueError, match="only under fp8_delayed_scaling"):
        stats(fd.Config(fd.Quantize("mxfp8"), file))


def test_logging_with_a_statistic_of_ones_own(load_features):
    file = load_features(
        feature("LogTensorStats", "tensors: weight, stats: [max, first], freq: 2"),
        feature("LogFp8TensorStats", "tensors: weight, stats: mse, start_step: 1"),
        statistics=[fd.Statistic("first", lambda x: x[0, 0])],
    )
    assert stats(file, 0) == {"weight": {"max": W.max(), "first": W[0, 0]}}
    mse = np.mean((rounded(W, E4M3) - W) ** 2)
    assert stats(file, 1) == {"weight": {"mse": pytest.approx(mse, rel=1e-4)}}


def test_nvfp4_statistics_skip_other_recipes_with_a_warning(load_features):
    file = load_features(feature("LogNvfp4TensorStats", "tensors: activation, stats: mse"))
    want = pytest.approx(float(fd.stats(X, "nvfp4_mse")["nvfp4_mse"]))
    assert stats(fd.Config(fd.Quantize("nvfp4"), file)) == {"activation": {"nvfp4_mse": want}}
    with pytest.warns(UserWarning, match="not quantized with nvfp4"):
        assert stats(file) == {}


def test_a_file_whose_features_are_off_logs_nothing(load_features):
    assert stats(load_features("LogTensorStats: {enabled: false}")) == {}


def test_sections_that_select_no_layer_or_the_same_one(load, load_features):
    with pytest.warns(UserWarning, match="section 's' at .*yaml:1.* selects no site"):
        stats(load_features(layers="{layer_types: qkv}"))
    section = "{enabled: true, layers: {layer_numbers: 1}}"
    with pytest.raises(ValueError, match=r"'h_1/fc1' is selected by 2 sections: 'a' .*, 'b' "):
        stats(load(f"a: {section}\nb: {section}"))


def test_a_feature_of_ones_own_gets_its_entry(load_features):
    class Above:
        def inspect_tensor(self, config, layer_name, tensor_name, iteration, tp_group, tensor):
            return {f"{layer_name} {config['tensor']}": (tensor > config["threshold"]).mean()}

    keys = "threshold: 1e-1, tensors_struct: [{tensor: activation}, {tensor: weight, threshold: 1}]"
    assert stats(load_features(feature("Above", keys), features={"Above": Above})) == {
        "activation": {"h_1/fc1 activation": (X > 0.1).mean()},
        "weight": {"h_1/fc1 weight": (W > 1).mean()},
    }


def test_a_feature_that_decides_in_python_runs_on_the_host(load_features):
    seen = []

    class Odd:
        def inspect_tensor_enabled(self, config, layer_name, tensor_name, iteration):
            return iteration in (1, 3), iteration + 1

        def inspect_tensor(self, iteration, tensor):
            seen.append((iteration, float(tensor.max())))

    config = load_features(feature("Odd", "tensors: activation"), features={"Odd": Odd()})
    fn = jax.jit(fd.instrument(loss, config, sink=len))
    for step in range(4):
        fn(PARAMS, X, step=step)
    jax.effects_barrier()
    assert sorted(seen) == [(1, X.max()), (3, X.max())]


@pytest.mark.parametrize(("recipe", "dtype"), [(FP6, "float32"), ("nvfp4", "bfloat16")])
def test_dumps_reload_and_lose_no_microbatch(load_features, tmp_path, recipe, dtype):
    keys = "tensors: activation, high_precision_tensor: true, quantized_tensor: true, freq: 7"
    file = load_features(feature("DumpTensors", keys), log_dir=tmp_path / "logs")
    fn = jax.jit(fd.instrument(loss, fd.Config(file, recipe=recipe), sink=len))
    batches = [X.astype(dtype), (2 * X).astype(dtype)]
    for step in (6, 7):
        for x in batches:
            fn(jax.tree.map(lambda w: w.astype(dtype), PARAMS), x, step=step)
            jax.effects_barrier()
    folder = tmp_path / "logs/tensor_dumps/rank_0/iter_000007"
    files = [folder / f"h_1_fc1_activation{part}.safetensors" for part in ("", ".1")]
    assert set(tmp_path.rglob("*.safetensors")) == set(files)
    for dump, x in zip(map(fd.load_dump, files), batches, strict=True):
        assert (dump.layer, dump.tensor, dump.step) == ("h_1/fc1", "activation", 7)
        np.testing.assert_array_equal(dump.high_precision, x, strict=True)
        for orientation in ("rowwise", "columnwise"):
            copy, want = getattr(dump, orientation), fd.quantize(x, recipe, orientation)
            np.testing.assert_array_equal(copy.data, np.asarray(want.data), strict=True)
            np.testing.assert_array_equal(copy.scale_inv, want.scale_inv)
            np.testing.assert_array_equal(copy.dequantize(), np.asarray(want))


def test_dumping_starts_no_computation_inside_the_callback(load_features, tmp_path):
    """That would hang a program on several devices. Any would move its operands to a device."""
    keys = "tensors: weight, quantized_tensor: true"
    config = load_features(feature("DumpTensors", keys), log_dir=tmp_path)
    _, snapshot = jax.jit(fd.collect(loss, config))(PARAMS, X)
    with jax.transfer_guard_host_to_device("disallow"):
        snapshot.records()
    (dump,) = map(fd.load_dump, tmp_path.rglob("*.safetensors"))
    np.testing.assert_allclose(dump.rowwise.dequantize(), rounded(W, E4M3), rtol=1e-6)
    assert dump.rowwise.data.dtype == E4M3 and dump.high_precision is None


def test_a_dump_that_cannot_be_written_is_an_error(load_features, tmp_path):
    config = load_features(
        feature("DumpTensors", "tensors: weight, high_precision_tensor: true"),
        feature("LogTensorStats", "tensors: weight, stats: max"),
        log_dir=tmp_path / "debug.yaml",
    )
    with pytest.raises(OSError, match="dump of 'h_1/fc1', weight, step 0"):
        stats(config)


def test_each_pass_of_a_scan_is_dumped(load_features, tmp_path):
    keys = "tensors: activation, high_precision_tensor: true"
    config = load_features(feature("DumpTensors", keys), log_dir=tmp_path)
    mapped = lambda params, xs: jax.lax.map(lambda x: loss(params, x), xs)
    fd.collect(mapped, config)(PARAMS, np.stack([X, 2 * X, X]))[1].records()
    dumps = [fd.load_dump(path) for path in tmp_path.glob("*/rank_0/iter_none/*")]
    assert sorted(dump.high_precision[0, 0] / X[0, 0] for dump in dumps) == [1, 1, 2]
    assert {(dump.step, dump.rowwise) for dump in dumps} == {(None, None)}


def test_a_foreign_truncated_or_newer_dump_is_refused(tmp_path):
    path = tmp_path / "x.safetensors"
    save_file({"x": X}, path)
    with pytest.raises(ValueError, match="DumpTensors did not write"):
        fd.load_dump(path)
    save_file({"x": X}, path, {"fp8debug.dump": json.dumps({"version": 2})})
    with pytest.raises(ValueError, match=r"dump format 2.*Upgrade"):
        fd.load_dump(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        fd.load_dump(path)
