"""The Mosaic shell: against the XLA shell on many tiles, lowered for CUDA, and compiled offline."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from golden import assert_same_floats
from kernel import offline
from reference import current, mxfp8, normal

import fp8debug as fd
from pallas_kernels import compat, dispatch, mosaic_shell
from pallas_kernels.summary import Summarize
from pallas_kernels.terms import Term

pytestmark = pytest.mark.jax_internals
ON_GPU = fd.implementation_for("mxfp8") == "mosaic"
PLAIN = ["min", "max", "mean", "std", "kurtosis", "l2_norm", "dynamic_range", "inf_count"]
QUANTIZED = ["underflows%", "overflows%", "dead_blocks%", "scale_inv_min", "mse"]


def everything(x, recipe, implementation):
    options = {"recipe": recipe, "implementation": implementation}
    q = fd.quantize(x, orientation="both", **options)
    arrays = q.data, q.scale_inv, q.dequantize(), q.T.data, fd.fake_quantize(x, **options)
    return arrays, fd.stats(x, [*PLAIN, "max_blockwise_dynamic_range", *QUANTIZED], **options)


def compare(shape, dtype, recipe, implementation):
    rng = np.random.default_rng(0)
    x = (
        normal(0, *shape) * np.exp2(rng.integers(-12, 4, shape)) * (rng.random(shape) > 0.1)
    ).astype(dtype)
    run = jax.jit(everything, static_argnums=(1, 2))
    arrays, stats = run(x, recipe, implementation)
    with jax.default_device(jax.devices("cpu")[0]):
        want_arrays, want_stats = run(x, recipe, "xla")
    for got, want in zip(arrays, want_arrays, strict=True):
        assert_same_floats(got, want)
    for name, want in want_stats.items():
        np.testing.assert_allclose(
            stats[name], want, rtol=2e-5, atol=1e-7 * (name == "mean"), err_msg=name
        )


NVFP4 = fd.recipe("nvfp4", random_hadamard_transform=False)


@pytest.mark.parametrize(
    ("recipe", "dtype"), [("mxfp8", jnp.bfloat16), (NVFP4, jnp.float32)], ids=str
)
@pytest.mark.slow
def test_several_ctas_of_several_tiles_in_the_interpreter(recipe, dtype, monkeypatch):
    monkeypatch.setattr(mosaic_shell, "CTAS", 2)
    with jax.default_device(jax.devices("cpu")[0]):
        compare((90, 200), dtype, recipe, "interpret")
    assert not compat.interpreter_found_a_race()


@pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("implementation", ["mosaic", "xla"])
@pytest.mark.parametrize(
    "recipe", ["fp8_current_scaling", "fp8_block_scaling", "mxfp8", NVFP4], ids=str
)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4096, 8192), jnp.bfloat16), ((3001, 4099), jnp.float32), ((999, 72), jnp.float16)],
)
def test_large_tensors_on_a_gpu_equal_the_cpu(shape, dtype, recipe, implementation):
    compare(shape, dtype, recipe, implementation)


@pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU")
def test_more_than_two_to_the_31_elements_on_a_gpu():
    x = jnp.full((2**18 + 32, 8192), 2.0**-20, jnp.bfloat16).at[-1, -1].set(448)
    _, snapshot = jax.jit(
        fd.collect(jnp.matmul, fd.Watch(["underflows%", "max"], tensors="activation"), 1)
    )(x, x[0])
    (record,) = snapshot.records()
    assert record.partials["underflows%"].values == (x.size - 1, x.size)
    assert record.stats["max"] == 448
    found = fd.stats(x, ["underflows%", "max"], implementation="xla")
    assert (found["underflows%"], found["max"]) == (pytest.approx(100), 448)


def cuda_kernels(fn, x):
    text = jax.jit(fn).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    return text.count("custom_call @mosaic_gpu")


@pytest.mark.parametrize("kernel", list(offline.kernels()), ids=lambda kernel: kernel[0])
def test_it_lowers_for_cuda(kernel):
    name, fn, argument, *_ = kernel
    has_amax = bool(re.match("default|statistics (fp8_current|nvfp4)", name))
    assert cuda_kernels(fn, argument) == 1 + has_amax  # Quantizing leaves that to XLA.


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_any_number_of_statistics_and_block_recipes_take_one_pass(dtype):
    names = [*PLAIN, "max_blockwise_dynamic_range", "mxfp8_mse_columnwise", "fp8_block_scaling_mse"]
    x = jax.ShapeDtypeStruct((3, 500, 1000), dtype)
    assert cuda_kernels(lambda x: fd.stats(x, names), x) == 1
    assert (
        cuda_kernels(lambda x: fd.stats(x, [*names, "mse", "nvfp4_mse"]), x) == 2
    )  # with one amax


def test_a_cpu_kernel_is_lowered_once_for_tensors_of_one_shape():
    def loops(tensors):
        each = lambda xs: [fd.stats(x, ["mxfp8_mse"]) for x in xs]
        lowered = jax.jit(each).trace([offline.BIG] * tensors).lower(lowering_platforms=("cpu",))
        assert "compilation_unit" in lowered.as_text()
        return lowered.as_text().count("stablehlo.while")

    assert loops(5) == loops(1) > 0


def test_no_call_inside_a_cpu_kernel_has_a_stack_frame():
    """XLA compiles the kernel without the table of frames, and would follow them in a circle."""
    body, x = Summarize.of([Term("moment2")]), offline.BIG.update(shape=(1, 4096, 4096))
    traced = jax.jit(lambda x: dispatch.run(body, x.shape, [x], [], "auto")).trace(x)
    text = traced.lower(lowering_platforms=("cpu",)).as_text("hlo", debug_info=True)
    inner = [call for call in re.findall(r" call\(.*", text) if "compilation_unit" not in call]
    assert inner and not [call for call in inner if "stack_frame_id" in call]


def test_tensors_of_several_tiles_with_64_bit_integers():
    x = normal(0, 512, 1024)
    with jax.enable_x64():
        both = jax.jit(lambda x: (fd.stats(x, ["std", "mse"]), fd.fake_quantize(x, "mxfp8")))
        stats, rounded = both(x)
    want = {"std": np.float64(x).std(ddof=1), "mse": np.mean(np.float64(current(x) - x) ** 2)}
    assert stats == pytest.approx(want, rel=1e-4)
    assert_same_floats(rounded, mxfp8(x))


def test_a_block_that_mosaic_cannot_hold_goes_to_the_xla_shell():
    quantize = functools.partial(fd.quantize, recipe=fd.recipe("mxfp8", block=(1, 24)))
    assert cuda_kernels(quantize, offline.BIG) == 0
    with pytest.raises(ValueError, match="blocks with sides in"):
        quantize(jnp.ones(8), implementation="mosaic")
