"""Watching works under JAX's settings and transformations, and changes no bit of a result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from reference import TENSORS, assert_records, current, mxfp8, normal, tanh_net

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
X, W = normal(0, 8, 32), normal(1, 32, 32, scale=0.2)
WANT = {"w": tanh_net([W], X)[0]}
WATCH = fd.Watch(["cur_amax", "l1_norm"], tensors=TENSORS, freq=2)
MANY = ["exponent_histogram", "top_channel", "kurtosis", "nvfp4_mse_columnwise", "sqnr_db"]


def loss(p, x):
    return (jnp.tanh(x @ p["w"]) ** 2).sum() / 2


def sent(outer, fn, config, *args, **keywords):
    rows = []
    jax.block_until_ready(outer(fd.instrument(fn, config, rows.extend))(*args, **keywords))
    jax.effects_barrier()
    return rows


def test_no_tracer_leaks():
    with jax.checking_leaks():
        inside = sent(jax.jit, jax.grad(loss), WATCH, {"w": W}, X, step=0)
        outside = sent(lambda f: jax.jit(jax.grad(f)), loss, WATCH, {"w": W}, X, step=0)
    assert_records(inside, WANT)
    assert_records(outside, WANT)


def test_strict_promotion():
    config = fd.Config(fd.Quantize("nvfp4"), fd.Quantize("fp8_delayed_scaling", gemms="fprop"))
    config, names = fd.Config(config, fd.Watch(MANY, freq=2)), MANY[:3] + MANY[4:]

    def everything(p, x, step):
        state = fd.init_scaling(loss, config, p, x)
        stored = fd.quantize(x, "nvfp4", key=jax.random.key(0))
        trained = fd.value_and_grad(loss, config)(p, x, step=step, scaling=state)
        return trained, stored.dequantize(), fd.stats(x, names)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        text = jax.jit(everything).lower({"w": W}, X, 0).as_text()
    assert "stablehlo.dot_general" in text


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["host", "traced"])
def test_weights_in_refs_are_watched_and_updated_once(outer):
    @jax.jit
    def step(refs, x):
        refs["w"][...] -= jax.grad(loss)({"w": refs["w"][...]}, x)["w"]

    refs = {"w": jax.new_ref(jnp.array(W))}
    assert_records(sent(outer, step, WATCH, refs, X, step=0), WANT)
    np.testing.assert_allclose(refs["w"][...], W - WANT["w"]["wgrad"], atol=1e-5)


def test_an_export_with_a_symbolic_batch_serves_every_size():
    config = fd.Config(fd.Quantize("mxfp8"), fd.Watch(["mean", "mse", "mxfp8_mse_columnwise"]))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32"), jnp.float32)
    watched = jax.jit(fd.collect(lambda w, x: x @ w, config))
    exported = jax.export.export(watched)(W, batch)
    for x in (X[:3], normal(2, 40, 32)):
        y, snapshot = exported.call(W, x)
        np.testing.assert_allclose(y, mxfp8(x) @ mxfp8(W.T).T, atol=1e-5)
        record, errors = snapshot.records()[0], (mxfp8(x) - x, mxfp8(x.T) - x.T)
        want = [x.mean(), *(np.mean(error**2) for error in errors)]
        assert record.count == x.size
        assert list(record.stats.values()) == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("m", "k", "n"), [(8, 16, 32), (33, 20, 50), (1, 64, 16)])
def test_watching_all_six_tensors_changes_no_bit(m, k, n, dtype):
    def net(p, x):
        return ((jax.nn.gelu(x @ p["up"] + p["bias"]) @ p["down"] + x) ** 2).mean()

    p = {"up": normal(0, k, n) / 4, "bias": normal(1, n), "down": normal(2, n, k) / 6}
    p, x = jax.tree.map(lambda a: jnp.asarray(a, dtype), (p, normal(3, m, k)))
    plain = jax.jit(jax.value_and_grad(net))
    got, snapshot = fd.collect(plain, fd.Watch(["cur_amax"], tensors=TENSORS))(p, x)
    assert len(snapshot.records()) == 12
    jax.tree.map(np.testing.assert_array_equal, got, plain(p, x))


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_teacher_that_no_gradient_reaches_gives_its_forward_records(outer):
    def distil(model):
        teach = lambda p: model(p, X, step=2) * lax.stop_gradient(model(p, X, step=0))
        return outer(jax.grad(teach))

    rows = sent(distil, jax.jit(loss), WATCH, {"w": W})
    assert_records([r for r in rows if r.step == 0], WANT, TENSORS[:3])
    assert [r.tensor for r in rows if r.step == 2] == list(TENSORS)


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_examples_that_vmap_maps_are_one_tensor(inner):
    def over_examples(fn):
        each = jax.vmap(jax.vmap(functools.partial(fn, step=0), (None, 0)), (None, 0))
        return jax.jit(jax.grad(lambda p, x: each(p, x.reshape(2, 4, 32)).sum()))

    rows = sent(over_examples, inner(loss), fd.Config(WATCH, fd.Watch("mse")), {"w": W}, X)
    assert_records(rows, WANT)
    assert rows[0].stats["mse"] == pytest.approx(np.mean((current(X) - X) ** 2), rel=1e-4)


def test_a_vmap_beyond_a_jit_is_refused_where_examples_do_not_add_up():
    beyond = lambda fn: jax.vmap(jax.jit(functools.partial(fn, step=0)), (None, 0))
    with pytest.raises(ValueError, match="Instrument the function that holds the vmap"):
        sent(beyond, loss, fd.Watch("mse"), {"w": W}, X)
    rows = sent(beyond, loss, fd.Watch(["cur_amax", "l1_norm"]), {"w": W}, X)
    assert_records(rows, WANT, TENSORS[:2])


def test_without_a_step_stochastic_rounding_still_averages_out():
    # An identity is exact in NVFP4, so the input's gradient is the rounded one of the output.
    linear = lambda w, x, target: ((x @ w) * target).sum()
    train = jax.jit(fd.value_and_grad(linear, fd.Quantize("nvfp4"), 1, params_argnum=0))
    targets = [X + normal(seed, *X.shape, scale=1e-3) for seed in range(100)]
    errors = np.array([train(np.eye(32, dtype="f"), X, t)[0][1] - t for t in targets])
    assert np.linalg.norm(errors.mean(0)) < 0.15 * np.linalg.norm(errors[0])


@pytest.mark.parametrize("step", [0, 1])
def test_a_traced_step_under_the_callers_grad_changes_no_bit(step):
    def net(p, x):
        h = x @ p["w"] + p["bias"]  # The norm leaves only rounding in this bias's gradient.
        return (((h - h.mean(0)) / h.std(0) @ p["w"]) ** 2).sum()

    p, watched = {"w": W, "bias": normal(2, 32)}, fd.instrument(net, WATCH, len)
    got = jax.jit(lambda p, x, n: jax.grad(watched)(p, x, step=n))(p, X, step)
    jax.tree.map(np.testing.assert_array_equal, got, jax.jit(jax.grad(net))(p, X))
