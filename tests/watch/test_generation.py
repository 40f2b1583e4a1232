"""While loops, as in sampling with a KV cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from reference import E4M3, cast, mxfp8, normal

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
X, STACK = normal(0, 2, 32), normal(1, 2, 32, 32, scale=0.25)


def generate(params, x, count):
    layers = lambda h: lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, params["w"])[0]
    return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, layers(c[1])), (0, x))[1]


def test_statistics_accumulate_over_however_many_iterations():
    stats = ["cur_amax", "mean", "std", "kurtosis", "mxfp8_mse", "exponent_histogram"]
    watched = fd.collect(jax.jit(generate), fd.Config(fd.Quantize("mxfp8"), fd.Watch(stats)))
    assert watched({"w": STACK}, X, 0)[1].records() == []
    for count in (1, 3):
        h, seen = X.astype(float), [[], []]
        for i in [0, 1] * count:
            seen[i].append(h)
            h = np.tanh(mxfp8(h) @ mxfp8(STACK[i].T).T)
        y, snapshot = watched({"w": STACK}, X, count)
        np.testing.assert_allclose(y, h, atol=1e-5)
        records = {(record.layer, record.tensor): record for record in snapshot.records()}
        for i, x in enumerate(map(np.concatenate, seen)):
            got, error = records[f"w@{i}", "activation"], np.mean((mxfp8(x) - x) ** 2)
            assert (got.count, got.stats["exponent_histogram"].sum()) == (x.size, x.size)
            figures = [got.stats[name] for name in ("cur_amax", "mean", "std", "mxfp8_mse")]
            assert figures == pytest.approx([abs(x).max(), x.mean(), x.std(ddof=1), error], 1e-3)
            assert records[f"w@{i}", "weight"].count == STACK[i].size


def test_a_cast_is_followed_through_a_write_to_a_cache():
    def decode(params, xs):
        def step(state):
            i, cache, total = state
            key = (xs[i] @ params["key"])[None]
            cache = lax.dynamic_update_slice(cache, key.clip(-448, 448).astype(E4M3), (i, 0))
            return i + 1, cache, total + (key @ cache.astype(jnp.float32).T).sum()

        return lax.while_loop(lambda s: s[0] < 3, step, (0, jnp.zeros((8, 32), E4M3), 0.0))[2]

    xs = normal(2, 3, 32, scale=400)
    watch = fd.Watch(["overflows%", "mse"], layers="bmm", tensors="weight")
    watched = fd.collect(decode, fd.Config(watch, attention=True))
    (record,) = watched({"key": jnp.eye(32)}, jnp.array(xs))[1].records()
    assert (record.recipe, record.count) == ("program:e4m3", xs.size)
    assert record.stats["overflows%"] == pytest.approx(100 * np.mean(abs(xs) > 448))
    assert record.stats["mse"] == pytest.approx(np.mean((cast(xs, E4M3) - xs) ** 2), 1e-5)


def test_a_loop_whose_examples_end_apart_is_listed():
    batched = jax.vmap(generate, (None, 0, 0))
    fn = lambda p, x: batched(p, x @ p["first"], jnp.array([1, 2]))
    found = fd.sites(fn, {"w": STACK, "first": STACK[0]}, X)
    assert "under vmap" in found.skipped[0].reason and found.coverage < 1
