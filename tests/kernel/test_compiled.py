"""The kernels as Mosaic compiles them for Hopper, with their PTX executed by `kernel.ptx`.

One golden case of each kind runs. With FP8DEBUG_EVERY_CASE=1 in the environment, all of them do.
"""

import functools
import json
import math
import os
import pathlib
import re
import tempfile

import flax.linen
import golden
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from golden import INPUTS, MANIFEST, assert_same_floats, assert_stats
from jax import lax
from kernel import offline
from kernel.ptx import machine, memory, program
from kernel.ptx.program import on_gpu
from reference import normal

import fp8debug as fd
from examples import gpt2_model
from fp8debug.config.rules import DEFAULT_STATS
from pallas_kernels import dispatch, floats, mosaic_shell
from pallas_kernels.formats import FORMATS
from pallas_kernels.limits import LONGEST_AXIS
from pallas_kernels.mosaic_layout import Walk
from pallas_kernels.summary import Summarize
from pallas_kernels.terms import Term

pytestmark = [pytest.mark.offline_gpu, pytest.mark.jax_internals]


def one_of_each_kind(entries, kinds_of):
    """Few entries that between them are of every kind."""
    chosen, missing = [], set().union(*map(kinds_of, entries))
    while missing:
        chosen.append(max(entries, key=lambda entry: len(kinds_of(entry) & missing)))
        missing -= kinds_of(chosen[-1])
    every = os.environ.get("FP8DEBUG_EVERY_CASE") == "1"
    return [pytest.param(entry, id=entry["id"]) for entry in (entries if every else chosen)]


def kinds_of_input(entry):
    hazard = re.match(r"subnormal_.*|nan|inf|ragged|", entry["id"])[0]
    return {entry["dtype"], hazard}


def kinds_of_case(case):
    """Each recipe meets each of its layouts and formats, its options and every kind of input."""
    options = {name: value for name, value in case["options"].items() if name != "scale"}
    quantizer = str(case["block"]), case["orientation"], case["format"]
    kinds = [quantizer, str(options), *kinds_of_input(INPUTS[case["input"]])]
    return {(case["recipe"], kind) for kind in kinds}


@pytest.mark.parametrize("case", one_of_each_kind(MANIFEST["cases"], kinds_of_case))
def test_golden_case(case):
    want = golden.stat_names(case, case["stats"])
    recipe, scale = golden.recipe_and_scale(case)

    def run(x):
        q = fd.quantize(x, recipe, case["orientation"], scale)
        return q.data, q.scale_inv, q.dequantize(jnp.float32), fd.stats(x, [*want], recipe, scale)

    *arrays, stats = on_gpu(run, golden.tensor(case["input"]))
    golden.assert_arrays(case, *arrays)
    assert_stats(stats, want)


@pytest.mark.parametrize("entry", one_of_each_kind(MANIFEST["inputs"], kinds_of_input))
def test_golden_statistics(entry):
    x = golden.tensor(entry["id"])
    found = on_gpu(lambda x: fd.stats(x, list(entry["stats"])), x)
    assert_stats(found, entry["stats"], np.abs(x.astype(np.float64)).mean())


def test_lanes_agree_on_a_sum_that_an_inf_has_made_subnormal():
    """Each lane stores its warp's total to one place, so two that differ are a race."""
    (case,) = (case for case in MANIFEST["cases"] if case["id"].startswith("p200-inf"))
    test_golden_case(case)


@pytest.fixture
def altered_kernels(monkeypatch):
    program.forget_kernels()
    yield monkeypatch
    program.forget_kernels()


def test_a_select_that_mosaic_takes_for_unsigned_is_caught(altered_kernels):
    """The interpreter passes with this `choose`, but the compiled kernel's scales are wrong."""

    def plain_select(condition, a, b):
        arrays = [v for v in (a, b) if isinstance(v, jax.Array)]
        dtype = arrays[0].dtype if arrays else jnp.int32 if isinstance(a, int) else jnp.float32
        return lax.select(condition, *(jnp.full(condition.shape, v, dtype) for v in (a, b)))

    recipe, x = fd.recipe("fp8_block_scaling", power_2_scale=False), normal(0, 64, 128)
    scales = lambda x: fd.quantize(x, recipe).scale_inv
    want = 1 / (np.float32(448) / np.abs(x).max(1, keepdims=True))
    assert_same_floats(on_gpu(scales, x), want)
    altered_kernels.setattr(floats, "choose", plain_select)
    program.forget_kernels()
    assert (on_gpu(scales, x) != want).any()


PLAIN = ["min", "max", "mean", "std", "kurtosis", "l2_norm", "dynamic_range", "inf_count"]
QUANTIZED = ["underflows%", "overflows%", "subnormals%", "dead_blocks%", "scale_inv_min", "mse"]


def everything(x, recipe, orientation, **options):
    q = fd.quantize(x, recipe, orientation, **options)
    turned = [q.T.data] if orientation == "both" else []
    arrays = [q.data, q.scale_inv, q.dequantize(), fd.fake_quantize(x, recipe, **options), *turned]
    return arrays, fd.stats(x, [*PLAIN, *QUANTIZED], recipe, **options)


def assert_agrees_with_the_xla_shell(fn, x):
    """`fn(x, implementation=...)` gives arrays, which must be equal, and statistics."""
    arrays, stats = on_gpu(functools.partial(fn, implementation="mosaic"), x)
    want_arrays, want_stats = jax.jit(functools.partial(fn, implementation="xla"))(x)
    for got, want in zip(arrays, want_arrays, strict=True):
        assert_same_floats(got, want)
    for name, want in want_stats.items():
        rounding = 1e-6 * np.nanmean(np.abs(x), dtype=np.float64) if name == "mean" else 0
        np.testing.assert_allclose(stats[name], want, rtol=2e-5, atol=rounding, err_msg=name)


def spread_out(shape, dtype):
    """Rows and elements of many sizes, with zeros, so that much underflows and blocks die."""
    rng = np.random.default_rng(0)
    exponents = rng.integers(-18, 4, shape) + rng.choice([0, -20], (*shape[:-1], 1))
    return (normal(0, *shape) * np.exp2(exponents) * (rng.random(shape) > 0.1)).astype(dtype)


NVFP4 = fd.recipe("nvfp4", random_hadamard_transform=False)


@pytest.mark.parametrize(
    ("recipe", "shape", "dtype"),
    [
        ("mxfp8", (257, 768), jnp.bfloat16),
        (NVFP4, (150, 328), jnp.bfloat16),
        ("fp8_block_scaling", (131, 257), jnp.float16),
        (NVFP4, (3, 50, 202), jnp.float32),
        ("fp8_current_scaling", (256, 256), jnp.float16),
    ],
    ids=str,
)
def test_ctas_that_walk_several_tiles_over_ragged_edges(recipe, shape, dtype, monkeypatch):
    monkeypatch.setattr(mosaic_shell, "CTAS", 3)
    program.compiled.cache_clear()
    orientation = "both" if len(shape) == 2 else "rowwise"
    fn = functools.partial(everything, recipe=recipe, orientation=orientation)
    assert_agrees_with_the_xla_shell(fn, spread_out(shape, dtype))
    program.compiled.cache_clear()


def test_stochastic_rounding_under_vmap():
    def rounded(x, implementation):
        options = {"key": jax.random.key(0), "implementation": implementation}
        return [jax.vmap(lambda m: fd.quantize(m, NVFP4, **options).data)(x)], {}

    assert_agrees_with_the_xla_shell(rounded, spread_out((3, 70, 200), jnp.bfloat16))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_work_on_pairs_with_every_16_bit_value(dtype):
    """Zeros, subnormals, Inf and NaN fill blocks of their own, and then mix with the rest."""
    every = np.arange(2**16, dtype=np.uint16)
    x = np.concatenate([every, np.random.default_rng(0).permutation(every)]).view(dtype)
    x = x.reshape(-1, 32)
    names = ["underflows%", "nan_count", "inf_count", "cur_amax"]
    stats = functools.partial(fd.stats, stats=names, recipe="fp8_delayed_scaling", scale=1.0)
    found = on_gpu(stats, x)
    scales = on_gpu(lambda x: fd.quantize(x, "mxfp8").scale_inv, x)
    with np.errstate(all="ignore"):
        size = np.abs(x.astype(np.float32)).astype(np.float64)
        exponent = np.ceil(np.log2(np.fmax.reduce(size, 1, initial=0, keepdims=True) / 448))
    assert_same_floats(scales, np.exp2(np.clip(exponent, -127, 127)))
    assert found["underflows%"] == np.float32(100 * np.mean((size > 0) & (size <= 2.0**-10)))
    assert (found["nan_count"], found["inf_count"]) == (np.isnan(size).sum(), 4)
    assert np.isnan(found["cur_amax"])
    assert on_gpu(stats, np.where(size < np.inf, x, x[0, 0]))["cur_amax"] == jnp.finfo(dtype).max


@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2"])
def test_every_code_of_a_format_that_is_decoded_through_subnormals(name):
    fmt = FORMATS[name]
    x = np.resize(np.arange(2 * fmt.sign_bit, dtype=np.uint8), (2, 32)).view(fmt.dtype)
    recipe = fd.recipe("mxfp8", format=name)  # Each block has the largest code: its scale is 1.
    restored = on_gpu(lambda x: fd.quantize(x, recipe).dequantize(), x.astype(np.float32))
    assert_same_floats(restored, x)


@pytest.mark.parametrize("shape", [(50257, 768), (768, 50257)], ids=str)
def test_a_shape_that_is_not_whole_tiles_is_not_copied(shape):
    def fn(x):
        return fd.quantize(x, "mxfp8"), fd.stats(x, ["mxfp8_mse"])

    compiled = offline.compile_for(offline.gpus(90), fn, [offline.BIG.update(shape=shape)])
    assert compiled.memory_analysis().temp_size_in_bytes < math.prod(shape) / 100


@pytest.mark.parametrize("shape", [(1, 3, LONGEST_AXIS - 8), (1, LONGEST_AXIS - 3, 8)], ids=str)
def test_the_end_of_the_longest_axis_past_two_to_the_32_elements(shape, monkeypatch):
    """Only the last busy CTA runs, on a sparse file that is zeros but for its end."""
    launch = machine.launch

    def last_one(kernel, buffers):
        walk = Walk(*buffers[0].data.view(np.int32))
        launch(kernel, buffers, ctas=[(walk.tiles - 1) // walk.steps])

    monkeypatch.setattr(memory.Writable, "is_written", np.True_)  # Zeros are the totals of nothing.
    monkeypatch.setattr(machine, "launch", last_one)
    body = Summarize.of([Term("max"), Term("nonzero")])
    with tempfile.TemporaryFile() as file:
        x = np.memmap(file, jnp.bfloat16, "w+", shape=shape)
        x[0, -1, -3:] = 1, 2, 3
        found = body.read(*on_gpu(lambda x: dispatch.run(body, shape, [x], [], "auto"), x))
    assert (found[Term("max")].view(np.float32), found[Term("nonzero")]) == (3, (0, 3))


@pytest.mark.parametrize(
    ("shapes", "recipe", "passes"),
    [
        ([(66, 96), (20, 1000), (7, 3016)], "fp8_current_scaling", 2),  # one for the amax
        ([(45, 300), (77, 556), (130, 500)], fd.recipe("mxfp8", block=(32, 1)), 1),
    ],
    ids=["as one row", "as matrices"],
)
def test_one_kernel_summarizes_many_shapes(shapes, recipe, passes):
    def stats(x, implementation="auto"):
        return [], fd.stats(
            x, [*PLAIN, "underflows%", "mse"], recipe, implementation=implementation
        )

    arrays = [spread_out(shape, jnp.bfloat16) for shape in shapes]
    text = offline.lower_for(offline.gpus(90), lambda *xs: [*map(stats, xs)], arrays).as_text()
    kernels = re.findall(r'kernel_hash = "(.*?)", ', text)
    assert (len(kernels), len(set(kernels))) == (3 * passes, passes)
    for x in arrays:
        assert_agrees_with_the_xla_shell(stats, x)


def test_summaries_under_vmap():
    def stats(x, implementation):
        return [], jax.vmap(lambda m: fd.stats(m, ["std", "mse"], implementation=implementation))(x)

    assert_agrees_with_the_xla_shell(stats, spread_out((3, 70, 200), jnp.bfloat16))


@pytest.fixture(scope="module")
def distilgpt2():
    """A GELU's output, the weight that it meets, and the gradient of their product."""
    model, variables = gpt2_model.load()
    reference = json.loads(
        (pathlib.Path(gpt2_model.__file__).parent / "real_models.json").read_text()
    )
    ids, path = jnp.array([reference["gpt2"]["ids"][:48]]), ("h", "2", "mlp", "c_proj")

    def loss(nudge, variables):
        seen = []

        def watch(call, args, kwargs, context):
            if context.module.path != path or context.method_name != "__call__":
                return call(*args, **kwargs)
            seen.append(args[0])
            return call(*args, **kwargs) + nudge

        with flax.linen.intercept_methods(watch):
            return gpt2_model.next_token_loss(model.apply(variables, ids), ids), seen[0]

    nudge = jnp.zeros((ids.size, model.width))
    gradient, activation = jax.jit(jax.grad(loss, has_aux=True))(nudge, variables)
    weight = functools.reduce(dict.get, (*path, "kernel"), variables["params"])
    tensors = {"activation": activation[0], "weight": weight[:768], "gradient": gradient}
    return {name: np.asarray(x).astype(jnp.bfloat16) for name, x in tensors.items()}


@pytest.mark.network
@pytest.mark.parametrize("tensor", ["activation", "weight", "gradient"])
@pytest.mark.parametrize("recipe", offline.RECIPES)
def test_real_tensors_of_distilgpt2(distilgpt2, recipe, tensor):
    x = distilgpt2[tensor]
    # A delayed scale from a step whose amax was smaller, so that some values clip.
    scale = 600 / float(np.abs(x).max()) if "delayed" in recipe else None

    def fn(x, implementation):
        options = {"scale": scale, "tensor": tensor, "implementation": implementation}
        q = fd.quantize(x, recipe, **options)
        stats = fd.stats(x, [*DEFAULT_STATS, "mse"], recipe, **options)
        return [q.data, q.scale_inv, q.dequantize()], stats

    assert_agrees_with_the_xla_shell(fn, x)
