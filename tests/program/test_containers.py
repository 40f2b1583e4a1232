"""One network, written and wrapped in every way that JAX allows, against NumPy."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from reference import TENSORS, assert_records, normal, tanh_net

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
W, X = normal(0, 3, 8, 8, scale=0.4), normal(1, 4, 8, scale=0.4)
CONFIG = fd.Watch(["cur_amax", "l1_norm"], tensors=TENSORS, freq=2)
layer = lambda h, w: jnp.tanh(h @ w)
half_square = lambda h: jnp.sum(h**2) / 2
named = lambda pattern: {pattern.format(i): t for i, t in enumerate(tanh_net(W, X))}


def loop(p, x, layer=jax.jit(layer)):  # noqa: B008
    return half_square(functools.reduce(layer, p["w"], x))


def stack(p, x, layer=layer):
    return half_square(lax.scan(lambda h, w: (layer(h, w), None), x, p["w"])[0])


def linen():
    model = nn.Sequential([m for _ in W for m in (nn.Dense(8, use_bias=False), jnp.tanh)])
    variables = {"params": {f"layers_{2 * i}": {"kernel": w} for i, w in enumerate(W)}}
    layers = dict(zip(variables["params"], tanh_net(W, X), strict=True))
    return lambda v, x: half_square(model.apply(v, x)), variables, layers


def transposed(h, w):
    return jnp.tanh(jnp.einsum("kn,mk->nm", w, h)).T


CASES = {
    "loop": (loop, {"w": list(W)}, named("w/{}")),
    "sliced": (loop, {"w": jnp.asarray(W)}, named("w@{}")),
    "scan": (stack, {"w": W}, named("w@{}")),
    "remat": (functools.partial(stack, layer=jax.checkpoint(layer)), {"w": W}, named("w@{}")),
    "vmap": (lambda p, x: jax.vmap(loop, (None, 0))(p, x).sum(), {"w": list(W)}, named("w/{}")),
    "einsum": (functools.partial(stack, layer=transposed), {"w": W}, named("w@{}")),
    "linen": linen(),
}


def through_callback(fn, rows, outer=jax.value_and_grad):
    watched = fd.instrument(fn, CONFIG, rows.append)
    return jax.jit(lambda p, x, step: outer(functools.partial(watched, step=step))(p, x))


def assert_same(got, want):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-7), got, want)


@pytest.mark.parametrize("case", CASES)
def test_both_ways_give_all_six_tensors_on_logged_steps_alone(case):
    fn, params, layers = CASES[case]
    plain, calls = jax.value_and_grad(fn)(params, X), []
    with_callback = through_callback(fn, calls)
    with_values = jax.jit(fd.value_and_grad(fn, CONFIG))
    for step in range(3):
        calls.clear()
        assert_same(with_callback(params, X, step), plain)
        result, snapshot = with_values(params, X, step=step)
        assert_same(result, plain)
        jax.effects_barrier()
        assert len(calls) / 2 == (step % 2 == 0) == snapshot.valid  # one for each pass
        for records in [snapshot.records(), [record for call in calls for record in call]]:
            assert_records(records, {} if step % 2 else layers)
            assert all(record.step == step for record in records)
    assert with_callback._cache_size() == with_values._cache_size() == 1


@pytest.mark.parametrize(
    "outer",
    [
        lambda f: jax.value_and_grad(jax.checkpoint(f)),
        lambda f: jax.grad(lambda p, x: jax.vmap(f, (None, 0))(p, x[:, None]).sum()),
        lambda f: jax.grad(lambda p, x: lax.map(lambda row: f(p, row[None]), x).sum()),
    ],
    ids=["remat", "vmap", "scan"],
)
def test_transformations_around_the_instrumented_function(outer):
    calls = []
    assert_same(through_callback(stack, calls, outer)({"w": W}, X, 0), outer(stack)({"w": W}, X))
    jax.effects_barrier()
    records = [r for r in fd.merge(sum(calls, [])) if r.tensor != "wgrad"]  # noqa: RUF017
    assert_records(records, named("w@{}"), TENSORS[:5])


def test_eagerly_and_without_a_gradient_only_the_forward_tensors_are_seen():
    rows = []
    assert fd.instrument(stack, CONFIG, rows.extend)({"w": W}, X) == stack({"w": W}, X)
    jax.effects_barrier()
    assert_records(rows, named("w@{}"), TENSORS[:3])
    assert_records(fd.collect(stack, CONFIG)({"w": W}, X)[1].records(), named("w@{}"), TENSORS[:3])
    assert len(fd.merge(rows + rows)) == 2 * len(rows)  # They have no step.


@pytest.mark.parametrize("taken", ["a", "b"])
def test_an_untaken_branch_gives_no_record(taken):
    def fn(p, x, first):
        return half_square(lax.cond(first, lambda: layer(x, p["a"]), lambda: layer(x, p["b"])))

    params = {"a": W[0], "b": W[1]}
    _, snapshot = jax.jit(fd.value_and_grad(fn, CONFIG))(params, X, taken == "a", step=0)
    assert_records(snapshot.records(), {taken: tanh_net([params[taken]], X)[0]})


def test_a_site_behind_stop_gradient_has_no_backward_records():
    fn = lambda p, x: half_square(layer(lax.stop_gradient(layer(x, p["a"])), p["b"]))
    _, snapshot = fd.value_and_grad(fn, CONFIG)({"a": W[0], "b": W[1]}, X)
    assert {r.tensor for r in snapshot.records() if r.layer == "a"} == set(TENSORS[:3])


def test_one_weight_in_every_iteration_is_one_site_whose_weight_counts_once():
    fn = lambda w, x: half_square(lax.scan(lambda h, _: (layer(h, w), None), x, length=3)[0])
    assert fd.sites(fn, W[0], X)[0].wgrad_partial
    _, snapshot = fd.value_and_grad(fn, CONFIG)(W[0], X)
    uses = tanh_net([W[0]] * 3, X)
    together = {t: np.stack([use[t] for use in uses]) for t in TENSORS} | {"weight": W[0]}
    assert_records(snapshot.records(), {"weight": together})


def test_outputs_that_nobody_differentiates_stay_out_of_the_gradient():
    def fn(w, x):
        steps = lax.while_loop(lambda v: v < 3, lambda v: v + jnp.abs(x).sum(), 0.0)
        return half_square(layer(x, w)) * steps, jnp.linalg.norm(w - w)  # Its derivative is NaN.

    watched = fd.instrument(fn, CONFIG, lambda records: None)
    assert_same(jax.grad(watched, has_aux=True)(W[0], X), jax.grad(fn, has_aux=True)(W[0], X))


def test_stacked_snapshots_give_each_logged_step():
    step = lambda _, i: (None, fd.value_and_grad(stack, CONFIG)({"w": W}, X, step=i)[1])
    records = lax.scan(step, None, jnp.arange(4))[1].records()
    assert {r.step for r in records} == {0, 2}
    assert_records([r for r in records if r.step == 2], named("w@{}"))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.last(self.drop(self.norm(self.first(x))))


@pytest.mark.parametrize("way", ["callback", "values"])
def test_nnx_keeps_its_batch_statistics_and_random_state(way):
    loss, rows = lambda model, x: half_square(model(x)), []

    @nnx.jit
    def watched(model, step):
        if way == "values":
            (_, grads), snapshot = fd.value_and_grad(loss, CONFIG)(model, X, step=step)
            return grads, snapshot
        f = functools.partial(fd.instrument(loss, CONFIG, rows.extend), step=step)
        return nnx.grad(f)(model, X), None

    ours, theirs, plain = Net(), Net(), nnx.jit(nnx.grad(loss))
    for step in range(2):
        grads, snapshot = watched(ours, step)
        rows += snapshot.records() if snapshot else []
        assert_same(grads, plain(theirs, X))
    jax.effects_barrier()
    assert_same(ours.norm.mean[...], theirs.norm.mean[...])
    assert ours.drop.rngs.count[...] == theirs.drop.rngs.count[...] == 2
    assert sorted(r.layer for r in rows) == ["first"] * 6 + ["last"] * 6
