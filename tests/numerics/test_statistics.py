"""Statistics: failures from public reports, merging, and the ones that the vectors lack."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from golden import MANIFEST, assert_stats, recipe_and_scale, stat_names, tensor
from reference import E4M3, cast, mxfp8, normal

import fp8debug as fd
from fp8debug.numerics import rounding, statistics
from fp8debug.numerics.summarizer import Summarizer, method_for
from fp8debug.numerics.view import View
from pallas_kernels import xla_shell
from pallas_kernels.summary import Summarize
from pallas_kernels.terms import Elementwise, Term

THREE = ("fp8_current_scaling", "mxfp8", "nvfp4")
each = lambda stat: [f"{recipe}_{stat}" for recipe in THREE]


def values(x, names, **options):
    return [
        value.tolist() for value in fd.stats(jnp.asarray(x, jnp.float32), names, **options).values()
    ]


def record(x, names, recipe="fp8_current_scaling", scale=None, constant=False):
    own = fd.recipe(recipe) if isinstance(recipe, str) else recipe
    items = tuple((r, method_for(r, "activation", own, True)) for r in map(statistics.parse, names))
    view = View.of(x.ndim)
    summarizer = Summarizer(items, view, view.shape(x.shape))
    partials = summarizer.read(np.asarray(summarizer.measure(x, rounding.settings(scale))))
    return fd.Record(0, "layer", "activation", partials, x.size, constant=constant)


def test_negative_zeros_underflow_and_zeros_do_not():
    assert values([448, -1e-4, 1e-4, 0, -0.0, -1, 2, -3e-4], ["underflows%"]) == [37.5]


def test_an_empty_tensor_raises_nothing():
    assert values(np.zeros((0, 32)), ["max", "mean", *each("mse")]) == [0] * 5


def test_a_block_of_zeros_makes_no_nan():
    x, names = (
        np.stack([np.tile([1, -2, 4, 8], 8), np.zeros(32)]),
        each("underflows%") + each("mse"),
    )
    assert values(x, names) == [0, 0, 0, 0, 0, pytest.approx(1 / 72)]
    assert values(x, ["max_blockwise_dynamic_range"]) == [3]
    assert values(0 * x, names) == [0] * 6


def test_a_block_whose_scale_rounds_to_zero_is_dead():
    x = np.ones((2, 32)) * [[1], [1e-6]]
    assert values(x, each("underflows%")) == [50, 0, 50]
    assert values(x, each("dead_blocks%")) == [0, 0, 50]


def test_mxfp8_rounds_its_scale_up_and_pads_no_scales():
    q = fd.quantize(jnp.ones((1, 32)).at[0, 0].set(576), "mxfp8")
    assert (q.scale_inv.item(), q[0, 0]) == (2, 576)
    assert (
        values(np.full((3, 32), 7), ["mxfp8_scale_inv_min", "mxfp8_scale_inv_max"]) == [1 / 64] * 2
    )


def test_microbatches_merge_their_counts_and_not_their_percentages():
    parts = np.float32([448, 1e-4, 1e-4, 1e-4]), np.ones(12, np.float32)
    (merged,) = fd.merge(record(x, ["cur_amax", "underflows%"]) for x in parts)
    assert merged.stats == {"cur_amax": 448, "underflows%": 18.75}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_an_unscaled_round_trip_survives_the_compiler(dtype):
    x, options = jnp.array([1.03, 1.06], dtype), {"recipe": "fp8_delayed_scaling", "scale": 1.0}
    run = lambda x: (fd.fake_quantize(x, **options), fd.stats(x, ["mse"], **options)["mse"])
    for rounded, mse in (run(x), jax.jit(run)(x)):
        assert (rounded.tolist(), mse) == ([1, 1], pytest.approx(0.00225, rel=0.02))


@pytest.mark.parametrize("case", MANIFEST["microbatches"], ids=lambda case: case["id"])
def test_golden_microbatches(case):
    quantizer, want = case["quantizer"], case["stats"]
    options = recipe_and_scale(quantizer) if quantizer else ()
    want = stat_names(quantizer, want) if quantizer else want
    parts = [tensor(name) for name in case["parts"]]
    if case["tensor"] == "weight":  # The vectors keep the first of two, where we would merge them.
        parts = [parts[0]] * len(parts)
    (merged,) = fd.merge(
        record(x, want, *options, constant=case["tensor"] == "weight") for x in parts
    )
    assert_stats(merged.stats, want, np.mean([np.abs(x.astype(float)).mean() for x in parts]))


def by_numpy(x):
    x = x.astype(np.float64)
    d, channels = x - x.mean(), np.abs(x).max(0)
    exponents = np.where(x == 0, 0, np.frexp(x)[1] + 127)
    return {
        **{"min": x.min(), "max": x.max(), "l1_norm": np.abs(x).sum(), "nan_count": 0},
        **{"l2_norm": np.linalg.norm(x), "std": x.std(ddof=1)},
        "kurtosis": np.mean(d**4) / np.mean(d**2) ** 2,
        "dynamic_range": np.log2(np.abs(x).max() / np.abs(x[x != 0]).min()),
        "exponent_histogram": np.bincount(exponents.ravel(), minlength=257),
        "top_channels": np.argsort(-channels, kind="stable")[:8],
        "top_channel_ratio": channels.max() / np.median(channels),
        "mxfp8_sqnr_db": 20 * np.log10(np.linalg.norm(x) / np.linalg.norm(mxfp8(x) - x)),
    }


@pytest.mark.parametrize("seed", range(12))
def test_any_split_merges_to_the_whole_at_any_magnitude(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_t(3, (24, 40)) * (rng.random((24, 40)) > 0.1) + rng.choice([0, 3e3])
    x = (x * 10.0 ** rng.integers(-24, 25)).astype(np.float32)
    want, parts = by_numpy(x), np.split(x, np.cumsum(rng.permutation([1, 7, 16]))[:-1])
    (merged,) = fd.merge(record(part, want) for part in parts)
    for got in (merged.stats, fd.stats(x, list(want))):
        for name, value in want.items():
            np.testing.assert_allclose(
                got[name], value, rtol=1e-4, atol=1e-4 * ("range" in name), err_msg=name
            )


def test_many_ragged_tiles_give_the_answer_of_one(monkeypatch):
    monkeypatch.setattr(xla_shell, "CPU_TILE", 2**10)
    x = normal(0, 71, 1103) * np.exp2(np.arange(71, dtype=np.float32) - 60)[:, None]
    want = by_numpy(x)
    for name, got in fd.stats(x, list(want)).items():
        np.testing.assert_allclose(got, want[name], rtol=1e-5, err_msg=name)
    np.testing.assert_array_equal(fd.quantize(x, "mxfp8", "columnwise"), mxfp8(x.T).T)


def test_counts_stay_exact_past_32_bits():
    body = Summarize((Term("nans"),))
    half = body.merge(body.packed([jnp.full(1000, 2**30 - 1, jnp.int32)]))
    high, low = body.read(np.asarray(body.merge(jnp.stack([half, half]))))[Term("nans")]
    assert int(high) * 2**24 + int(low) == 2000 * (2**30 - 1)


def test_counts_of_nan_inf_and_subnormal_codes():
    assert values([np.nan, -np.inf, np.inf, 1], ["nan_count", "inf_count"]) == [1, 2]
    x = normal(0, 64) * np.float32(0.02)
    codes = np.abs(cast(x, E4M3))
    want = 100 * np.mean((codes > 0) & (codes < 2**-6))
    assert values(x, ["subnormals%"], recipe="fp8_delayed_scaling", scale=1) == [want]


@pytest.mark.parametrize(
    ("recipe", "decibels"),
    [
        ("fp8_current_scaling", 31.5),
        (fd.recipe("fp8_current_scaling", format="e5m2"), 25.5),
        ("bf16", 55.6),
        ("fp16", 73.7),
        ("nvfp4", 20.4),
    ],
    ids=str,
)
def test_signal_to_noise_on_gaussian_data(recipe, decibels):
    assert values(normal(0, 256, 256), ["sqnr_db"], recipe=recipe) == [
        pytest.approx(decibels, abs=0.2)
    ]


def test_any_block_size_and_the_dictionary_form():
    x = np.exp2(np.arange(15.0)).reshape(3, 5)
    ask = lambda **options: fd.stats(x, [{"max_blockwise_dynamic_range": options}])
    name = "max_blockwise_dynamic_range_block_size_{}_dims_{}"
    assert ask(block_size=3) == {name.format(3, 1) + "_max_over_orientations": 10}
    assert ask(block_size=3, max_over_orientations=False) == {name.format(3, 1): 2}
    assert ask(block_size=10**6, dims=2, max_over_orientations=False) == {name.format(10**6, 2): 14}


stats_of_ones = functools.partial(fd.stats, np.ones((3, 4), np.float32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats_of_ones(["amax"]), "Did you mean.*cur_amax"),
        (lambda: stats_of_ones(["mse_columnwise"]), "Drop _columnwise"),
        (lambda: stats_of_ones(["fp8_delayed_scaling_mse"]), "stored scale"),
        (lambda: stats_of_ones(["mse"], "fp8_delayed_scaling"), "pass scale="),
        (lambda: stats_of_ones(["mse"], "mxfp8", scale=2.0), "finds its own scale"),
        (lambda: stats_of_ones(["nvfp4_mse_columnwise"]), "groups of 16 rows"),
        (lambda: stats_of_ones(["max"], implementation="cuda"), "Unknown implementation"),
        (lambda: fd.stats(jnp.arange(3), ["max"]), "not int32"),
        (lambda: fd.recipe("mxfp8", margin=1), "Unknown mxfp8 option 'margin'"),
        (lambda: fd.recipe("mxfp8", block=32), r"such as \(1, 32\)"),
        (lambda: fd.recipe("nvfp4", format="e4m3"), "Unknown nvfp4 format"),
    ],
)
def test_mistakes_name_their_remedy(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_error_of_a_tensor_that_holds_an_inf_is_never_zero(outer):
    x = np.random.default_rng(0).standard_normal((128, 128), np.float32)
    x[5, 7] = np.inf
    assert not np.isfinite(outer(lambda x: fd.stats(x, "mxfp8_mse"))(x)["mxfp8_mse"])


@pytest.mark.parametrize("shape", [(3, 32), (5, 120, 32), (9000, 32)], ids=str)
def test_chunks_of_a_host_array_add_up_to_it(shape):
    x = np.random.default_rng(1).standard_normal(shape, np.float32) - 9
    rows = x.reshape(-1, 32).astype(np.float64)
    want = {"max": rows.max(), "std": rows.std(ddof=1), "l1_norm": np.abs(rows).sum()}
    want["mse"] = np.mean((reference.current(rows) - rows) ** 2)
    want["mxfp8_mse"] = np.mean((reference.mxfp8(rows) - rows) ** 2)
    assert fd.stats(x, list(want)) == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize("recipe", ["mxfp8", "int8_per_channel"])
def test_a_new_statistic_is_one_entry(monkeypatch, recipe):
    """Those of the module's docstring, as they are written there."""
    entries = [line for line in statistics.__doc__.splitlines() if line.startswith('    "')]
    (term,) = (line for line in statistics.__doc__.splitlines() if line.startswith("    far"))
    exec(term.strip(), names := dict(vars(statistics)))
    for name, definition in eval("{" + "".join(entries) + "}", names).items():
        table = statistics.OF_QUANTIZATION if "error" in name else statistics.OF_VALUES
        monkeypatch.setitem(table, name, definition)
    x = normal(0, 7, 50) * np.float32(1e12)
    x[1, :5] = 0
    want = {
        "near_zero%": 100 * 5 / x.size,
        "negative%": 100 * np.mean(x < 0),
        "mean_abs_cubed": np.mean(abs(x.astype(float)) ** 3),
        "mean_abs_error": np.mean(abs(np.asarray(fd.fake_quantize(x, recipe)) - x)),
    }
    assert fd.stats(x, list(want), recipe) == pytest.approx(want, rel=1e-4)
    config = fd.Config(fd.Watch(list(want), tensors="activation"), recipe=recipe)
    watched = fd.collect(lambda w, x: x @ w, config)
    parts = [watched(normal(1, 50, 4), part, step=0)[1].records()[0] for part in (x[:3], x[3:])]
    assert fd.merge(parts)[0].stats == pytest.approx(want, rel=1e-4)


def test_no_term_sees_padding():
    for arity, table in enumerate([statistics.OF_VALUES, statistics.OF_QUANTIZATION], 1):
        terms = (term for definition in table.values() for term in definition.terms)
        for term in (term for term in terms if isinstance(term, Elementwise)):
            assert not term.function(*[jnp.float32(0)] * arity), "Zeros must give 0 or False."
