"""Emulated recipes, against a quantized backward pass derived by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from reference import E5M2, block_amax, cast, current, hadamard, mxfp8, normal, nvfp4

import fp8debug as fd

X, W, DY = normal(0, 40, 48), normal(1, 48, 24), normal(2, 40, 24)
loss = lambda w, x: (x @ w * DY).sum()
same = lambda x: x
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


def block_scaled(x, rows=1):
    scale = np.exp2(np.floor(np.log2(448 / block_amax(x, rows, 128))))
    return cast(x * scale, jnp.float8_e4m3fn) / scale


e5m2 = lambda x: current(x, E5M2)
rotated = lambda x: nvfp4(hadamard(x))
# For operands whose last axis is contracted: X, W and dY rowwise, then X and dY columnwise.
BY_HAND = {
    "fp8_current_scaling": (
        current,
        current,
        e5m2,
        current,
        e5m2,
    ),
    "mxfp8": (mxfp8,) * 5,
    "fp8_block_scaling": (block_scaled, lambda w: block_scaled(w, 128), *[block_scaled] * 3),
    fd.recipe("nvfp4", stochastic_rounding=False): (
        nvfp4,
        lambda w: nvfp4(w, 16),
        nvfp4,
        rotated,
        rotated,
    ),
}


def run(config, **keywords):
    (value, (dw, dx)), _ = jax.jit(fd.value_and_grad(loss, config, (0, 1)))(W, X, **keywords)
    return value, dx, dw


@pytest.mark.parametrize("recipe", BY_HAND, ids=str)
def test_all_three_gemms(recipe):
    x_rows, weight, dy_rows, x_columns, dy_columns = BY_HAND[recipe]
    value, dx, dw = run(fd.Quantize(recipe))
    close(value, (x_rows(X) @ weight(W.T).T * DY).sum())
    close(dx, dy_rows(DY) @ weight(W).T)
    close(dw, x_columns(X.T) @ dy_columns(DY.T).T)


def test_the_later_rule_wins_by_gemm_and_tensor():
    config = fd.Config(
        fd.Quantize("mxfp8"),
        fd.Quantize(None, gemms=["wgrad"]),
        fd.Quantize("fp8_current_scaling", gemms="dgrad", tensors="gradient"),
        fd.Quantize(None, gemms="fprop", tensors="weight"),
    )
    value, dx, dw = run(config)
    close(value, (mxfp8(X) @ W * DY).sum())
    close(dx, current(DY, E5M2) @ mxfp8(W).T)
    close(dw, X.T @ DY)


def test_layers_of_a_scanned_stack_can_differ():
    ws, x = normal(3, 3, 32, 32, scale=0.2), normal(4, 4, 32)
    fn = lambda p, x: lax.scan(lambda h, w: (h @ w, None), x, p["up"])[0]
    config = fd.Config(
        fd.Quantize("mxfp8", layers="^up@1$"), fd.Watch(["mse"], tensors="weight", layers="@[12]")
    )
    out, snapshot = fd.collect(fn, config)({"up": ws}, x)
    close(out, mxfp8(x @ ws[0]) @ mxfp8(ws[1].T).T @ ws[2])
    found = [(r.layer, r.recipe, r.quantized) for r in snapshot.records()]
    assert found == [("up@1", "mxfp8:e4m3", True), ("up@2", "fp8_current_scaling:e4m3", False)]
    errors = mxfp8(ws[1].T) - ws[1].T, current(ws[2]) - ws[2]
    np.testing.assert_allclose(
        [r.stats["mse"] for r in snapshot.records()], [np.mean(e**2) for e in errors], 1e-4
    )


def test_stochastic_rounding_differs_by_step_site_and_seed_and_repeats():
    twice = lambda p, x: loss(p["a"], x[0]) + loss(p["b"], x[1])

    @functools.partial(jax.jit, static_argnums=1)
    def dx(step, seed=0):
        config = fd.Quantize("nvfp4", gemms="dgrad", tensors="gradient", seed=seed)
        return fd.value_and_grad(twice, config, 1)({"a": W, "b": W}, np.stack([X, X]), step=step)[
            0
        ][1]

    first = dx(0)
    np.testing.assert_array_equal(first, dx(0))
    assert not any(np.allclose(first[0], other) for other in (first[1], dx(1)[0], dx(0, 1)[0]))
    error = lambda dx: np.linalg.norm(dx - DY @ W.T)
    assert error(np.mean([dx(step)[0] for step in range(64)], 0)) < error(first[0]) / 4


def test_a_convolution_and_a_ragged_dot_are_quantized_along_their_channels():
    image, kernel = normal(0, 1, 6, 40), normal(1, 3, 40, 4)
    convolve = lambda k, x: lax.conv_general_dilated(
        x, k, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    )
    along_input = lambda w: np.stack([mxfp8(matrix.T).T for matrix in w]).astype("float32")
    out, _ = fd.collect(convolve, fd.Quantize("mxfp8"))(kernel, image)
    close(out, convolve(along_input(kernel), mxfp8(image[0])[None].astype("float32")))
    route = lambda w, x: lax.ragged_dot(x, w, jnp.array([1, 3, 2]))
    watched = fd.value_and_grad(lambda w, x: route(w, x).sum(), fd.Quantize("mxfp8", gemms="fprop"))
    (value, grads), _ = watched(kernel, image[0])
    close(value, route(along_input(kernel), mxfp8(image[0]).astype("float32")).sum())
    close(grads, jax.grad(lambda w: route(w, image[0]).sum())(kernel))


DELAYED = fd.Config(
    fd.Quantize(fd.recipe("fp8_delayed_scaling", amax_history_len=3)),
    fd.Watch(["scale_inv_max", "overflows%"], tensors="activation", freq=2),
)


def test_delayed_scaling_follows_the_history_on_logged_and_unlogged_steps():
    step, state = jax.jit(fd.value_and_grad(loss, DELAYED)), fd.init_scaling(loss, DELAYED, W, X)
    seen = []
    for i, amax in enumerate([2.0, 896.0, 1000.0, 1.0, 1.0, 1.0, 1.0]):
        _, snapshot = step(W, np.full_like(X, amax), step=i, scaling=state)
        state = jax.tree.map(np.array, snapshot.scaling)  # as a checkpoint would hand it back
        seen += [(r.stats["scale_inv_max"], r.stats["overflows%"]) for r in snapshot.records()]
    np.testing.assert_allclose(seen, [(1, 0), (2, 100), (1000 / 448, 0), (1 / 448, 0)], 1e-6)
    assert state["weight"]["gradient"]["scale"] == np.float32(57344) / np.abs(DY).max()


def test_microbatches_share_a_scale_and_leave_one_amax_and_each_use_has_its_own():
    twice = lambda w, x: loss(w, 3 * x) + loss(w, 5 * x)

    def microbatch(state, size):
        _, snapshot = fd.value_and_grad(twice, DELAYED)(
            W, jnp.full_like(X, size), step=0, scaling=state
        )
        return snapshot.scaling, snapshot

    state, snapshots = lax.scan(
        microbatch, fd.init_scaling(twice, DELAYED, W, X), jnp.array([1.0, 4, 2])
    )
    assert [r.stats["scale_inv_max"] for r in snapshots.records()] == [1, 1]
    assert state["weight"]["activation"]["amax_history"].tolist() == [12, 0, 0]
    assert state["weight#1"]["activation"]["amax_history"].tolist() == [20, 0, 0]


@pytest.mark.parametrize("transform", [fd.instrument, fd.collect, fd.value_and_grad])
def test_delayed_scaling_without_its_state_says_what_to_call(transform):
    with pytest.raises(ValueError, match=r"fd\.init_scaling"):
        transform(loss, DELAYED)(W, X)


def test_gradient_accumulation_merges_to_the_whole_batch():
    config, rows = fd.Watch(["std", "mxfp8_underflows%", "l1_norm"]), []
    square = lambda w, x: ((x @ w) ** 2).sum()
    watched, optimizer = (
        fd.instrument(square, config, rows.extend),
        optax.MultiSteps(optax.sgd(0.1), 4),
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(w, state, x):
        updates, new = optimizer.update(jax.grad(watched)(w, x, step=state.gradient_step), state)
        return optax.apply_updates(w, updates), new

    w, state = jnp.array(W), jax.tree.map(jnp.copy, optimizer.init(W))
    for x in np.split(X, 4):
        w, state = train(w, state, x)
    jax.effects_barrier()
    whole = fd.value_and_grad(square, config)(W, X, step=0)[1].records()
    for got, want in zip(fd.merge(rows), whole, strict=True):
        assert (got.count, got.stats) == (want.count, pytest.approx(want.stats, rel=1e-5))
