"""Grouped products: each expert is a GEMM of its own, and spare rows are nobody's."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas.ops.tpu import megablox
from reference import TENSORS, current, mxfp8, normal

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
SIZES = np.array([25, 0, 70], np.int32)
RUNS = list(itertools.starmap(slice, itertools.pairwise([0, *SIZES.cumsum()])))
X, W, DY = normal(0, 128, 128), normal(1, 3, 128, 128), normal(2, 128, 128)
X[RUNS[0]] *= 1e-4  # a quiet expert
X[SIZES.sum() :], DY[SIZES.sum() :] = 1e7, 0  # stale rows
PRODUCTS = {
    "ragged_dot": lax.ragged_dot,
    "megablox": lambda x, w, sizes: megablox.gmm(x, w, sizes, interpret=True),
}


def loss_with(product):
    used = lambda y: jnp.where(jnp.arange(len(y))[:, None] < SIZES.sum(), y, 0)
    return lambda p, x, sizes: (used(product(x, p["experts"], sizes)) * DY).sum()


@pytest.mark.parametrize("product", PRODUCTS)
def test_each_expert_has_a_record_of_its_own_rows(product):
    stats = ["cur_amax", "min", "std", "mxfp8_mse"]
    config = fd.Config(fd.Watch(stats, tensors=TENSORS, per_expert=True), strict=True)
    watched = fd.value_and_grad(jax.jit(loss_with(PRODUCTS[product])), config)
    records = {(r.layer, r.tensor): r for r in watched({"experts": W}, X, SIZES)[1].records()}
    for expert, rows in enumerate(RUNS):
        x, w, g = X[rows].astype(float), W[expert].astype(float), DY[rows].astype(float)
        assert records[f"experts[expert {expert}]", "activation"].stats["tokens"] == len(x)
        for tensor, want in zip(TENSORS, (x, w.T, x @ w, g, g @ w.T, x.T @ g), strict=True):
            got = records[f"experts[expert {expert}]", tensor]
            assert got.count == want.size
            if want.size:
                figures = [got.stats[name] for name in stats[:3]]
                assert figures == pytest.approx(
                    [abs(want).max(), want.min(), want.std(ddof=1)], 1e-4
                )
            if want.size and "mxfp8_mse" in got.stats:
                error = np.mean((mxfp8(want) - want) ** 2)
                assert got.stats["mxfp8_mse"] == pytest.approx(error, 1e-4)
    whole, used = records["experts", "activation"], X[: SIZES.sum()].astype(float)
    assert whole.count == used.size
    assert whole.stats["std"] == pytest.approx(used.std(ddof=1), 1e-4)


@pytest.mark.parametrize(
    ("product", "recipe", "reference"),
    [
        ("ragged_dot", "mxfp8", mxfp8),
        ("megablox", "mxfp8", mxfp8),
        ("ragged_dot", fd.recipe("fp8_current_scaling", format="e4m3"), current),
    ],
)
def test_no_block_or_scale_spans_two_experts(product, recipe, reference):
    step = jax.jit(jax.grad(loss_with(PRODUCTS[product]), (0, 1)))
    (grads, dx), _ = fd.collect(step, fd.Quantize(recipe))({"experts": W}, X, SIZES)
    for expert in (0, 2):
        x, g = X[RUNS[expert]], DY[RUNS[expert]]
        wgrad, dgrad = reference(x.T) @ reference(g.T).T, reference(g) @ reference(W[expert]).T
        for got, want in ((grads["experts"][expert], wgrad), (dx[RUNS[expert]], dgrad)):
            np.testing.assert_allclose(got, want, atol=1e-5 * abs(want).max())


def test_the_extreme_scales_of_an_integer_recipe():
    watch = fd.Watch(["scale_inv_min", "scale_inv_min_columnwise"], tensors="activation")
    watched = fd.collect(loss_with(lax.ragged_dot), fd.Config(watch, recipe="int8_per_channel"))
    (record,) = watched({"experts": W}, X, SIZES)[1].records()
    want = [abs(X[RUNS[0]]).max(axis).min() / 127.5 for axis in (1, 0)]
    assert list(record.stats.values()) == pytest.approx(want, 1e-5)
