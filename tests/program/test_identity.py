"""What is a weight, which layer it is, and that it counts once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax import P, lax
from reference import TENSORS, assert_records, normal, nvfp4, tanh_net

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
X = normal(0, 2, 8)
STACK = jnp.stack([jnp.eye(8) * (i + 1) for i in range(4)])  # Layer i has an amax of i + 1.
through = lambda stack, x: lax.scan(lambda h, w: (h @ w, None), x, stack)[0]


def amaxes(fn, *args, **options):
    watch = fd.Watch("cur_amax", tensors="weight")
    records = fd.collect(fn, watch, **options)(*args)[1].records()
    return {record.layer: record.stats["cur_amax"] for record in records}


@pytest.mark.parametrize(
    ("cut", "layers"),
    [
        (lambda w: jnp.split(w, 2)[1], [2, 3]),
        (lambda w: lax.dynamic_slice_in_dim(w, 1, 2), [1, 2]),
        (lambda w: w[::-2], [1, 3]),
        (lambda w: jnp.roll(w, 1, 0), [0, 1, 2, 3]),
        (lambda w: w[np.array([3, 0])], [0, 3]),
        (lambda w: jnp.stack([w[2], w[0]]), [0, 2]),
    ],
)
def test_a_matrix_keeps_its_place_in_the_stack(cut, layers):
    found = amaxes(lambda p, x: through(cut(p["w"]), x), {"w": STACK}, X)
    assert found == {f"w@{i}": i + 1 for i in layers}


def test_a_place_that_only_the_run_knows_is_not_guessed():
    fn = lambda p, x, start: through(lax.dynamic_slice_in_dim(p["w"], start, 2), x)
    assert amaxes(fn, {"w": STACK}, X, jnp.int32(1)) == {"w": 3}


def test_each_stage_of_a_pipeline_has_its_own_name():
    weights, x = normal(1, 4, 8, 8, scale=0.5), normal(2, 2, 8)
    mesh, ring = make_mesh((4,), ("stage",)), [(i, (i + 1) % 4) for i in range(4)]

    def stage(w, x):
        def tick(h, _):
            return lax.ppermute(jnp.tanh(h @ w[0]), "stage", ring), None

        return lax.scan(tick, lax.pcast(x, "stage", to="varying"), length=4)[0]

    mesh = mesh.update(axis_types=(jax.sharding.AxisType.Auto,))
    pipeline = jax.shard_map(stage, mesh=mesh, in_specs=(P("stage"), P()), out_specs=P("stage"))
    found = amaxes(jax.jit(lambda p, x: pipeline(p["w"], x)), {"w": weights}, x)
    assert found == {f"w@{i}": np.abs(w).max() for i, w in enumerate(weights)}


def test_the_leaves_of_a_flat_list_can_be_named():
    weights, fn = [STACK[0], jnp.ones(8), STACK[1]], lambda w, x: (x @ w[0] + w[1]) @ w[2]
    names = ["up/kernel", "up/bias", "down/kernel"]
    assert amaxes(fn, weights, X, params=names) == {"up": 1, "down": 2}
    with pytest.raises(ValueError, match=r"2 names.*3 arrays"):
        amaxes(fn, weights, X, params=names[:2])


@pytest.mark.parametrize("subscripts", ["tab,abd->td", "tnh,nhd->td", "zyx,yxa->za"])
def test_an_einsums_letters_do_not_order_its_blocks(subscripts):
    x, w = normal(0, 16, 8, 32), normal(1, 8, 32, 16)
    x[:, 0] *= 1000
    config = fd.Quantize("nvfp4", tensors="activation")
    got, _ = fd.collect(lambda w, x: jnp.einsum(subscripts, x, w), config)(w, x)
    want = nvfp4(x.reshape(16, -1)).astype(float) @ w.reshape(-1, 16)
    np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


def test_a_product_that_contracts_nothing_is_no_site():
    fn = lambda p, x: jnp.einsum("...k,k->...k", x, p["gain"]) @ p["w"]
    found = fd.sites(fn, {"gain": jnp.ones(8), "w": STACK[0]}, X)
    assert ([site.name for site in found], found.skipped, found.coverage) == (["w"], (), 1)


def test_a_weight_that_activations_scale_is_a_weight():
    def smoothed(p, x):
        scale = jnp.abs(x).max(0)
        return (x / scale) @ (p["w"] * scale[:, None])

    assert amaxes(smoothed, {"w": STACK[1]}, X) == {"w": 2 * np.abs(X).max()}


def test_codes_into_a_table_are_a_weight():
    table = jnp.linspace(-1, 1, 16)
    params = {"codes": jnp.zeros((8, 8), jnp.uint8), "scale": jnp.full(8, 3.0)}
    assert amaxes(lambda p, x: x @ (table[p["codes"]] * p["scale"]), params, X) == {"codes": 3}


def test_weights_count_by_identity_and_not_by_their_statistics():
    watch, w = fd.Watch("nan_count", tensors="weight"), normal(0, 3, 8, 8)
    w[0, 0, 0] = w[1, 5, 5] = np.nan
    ensemble = jax.vmap(lambda w: fd.collect(lambda w, x: x @ w, watch)(w, X, step=0)[1])(w)
    once = lambda w, x: lax.fori_loop(0, 3, lambda i, h: h @ w[i], x)
    twice = lambda w, x: lax.fori_loop(0, 2, lambda _, h: once(w, h), x)
    for snapshot in (ensemble, fd.collect(twice, watch)(w, X)[1]):
        assert [(r.stats["nan_count"], r.count) for r in snapshot.records()] == [(2, w.size)]


def test_a_frozen_branch_does_not_shift_the_names_of_backward_operations():
    params = {name: normal(i, 8, 8) for i, name in enumerate("abc")}

    def loss(p, x):
        p = p | {"c": lax.stop_gradient(p["c"])}
        return sum(s * jnp.tanh(x @ p[k]).sum() for k, s in zip("abc", (1, 1e3, 1), strict=True))

    grads, ops = jax.grad(loss)(params, X), fd.trace_ops(jax.grad(loss), params, X)
    products = [op for op in ops if (op.primitive, op.direction) == ("dot_general", "backward")]
    want = {name: float(grads[name].max()) for name in "ab"}
    assert {op.layer: op.max for op in products} == pytest.approx(want, rel=1e-4)


def test_a_handwritten_backward_rule_is_kept_and_watched():
    @jax.custom_vjp
    def layer(x, w):
        return jnp.tanh(x @ w)

    def backward(saved, dy):
        x, w, y = saved
        g = dy * (1 - y**2)
        return jnp.einsum("bo,io->bi", g, w), 2 * (g.T @ x).T  # It doubles the true gradient.

    layer.defvjp(lambda x, w: (y := layer(x, w), (x, w, y)), backward)
    weights = {"a": normal(1, 8, 8, scale=0.5), "b": normal(2, 8, 8, scale=0.5)}
    loss = lambda p, x: (layer(layer(x, p["a"]), p["b"]) ** 2).sum() / 2
    watch = fd.Watch(["cur_amax", "l1_norm"], tensors=TENSORS)
    (_, grads), snapshot = fd.value_and_grad(loss, watch)(weights, X)
    want = dict(zip("ab", tanh_net(list(weights.values()), X), strict=True))
    assert_records(snapshot.records(), want)
    np.testing.assert_allclose(grads["a"], 2 * want["a"]["wgrad"], atol=1e-5)


def test_emulation_on_float16_makes_no_inf_of_its_own():
    x, w = jnp.full((2, 32), 64000, "float16"), jnp.full((32, 4), 2**-10, "float16")
    y, _ = fd.collect(lambda w, x: x @ w, fd.Quantize("mxfp8"))(w, x)
    assert y.dtype == jnp.float16 and (y == 32 * 65536 * 2**-10).all()  # 64000 rounds up to 65536.


@pytest.mark.parametrize("config", [fd.Watch(), fd.Quantize("mxfp8")])
def test_a_site_keeps_its_precision(config):
    fn = lambda w, x: jnp.dot(x, w, precision="highest")
    text = jax.jit(fd.value_and_grad(lambda *a: fn(*a).sum(), config)).lower(STACK[0], X).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def tied(h, w):
    return jnp.tanh(jnp.tanh(h @ w) @ w.T)


def scanned(layer):
    return lambda h, stack: lax.scan(lambda h, w: (layer(h, w), None), h, stack)[0]


def in_a_branch(layer):
    return lambda h, w: lax.cond(h.sum() < 1e9, layer, lambda h, w: h, h, w)


@pytest.mark.parametrize(
    "model",
    [
        lambda h, stack: tied(tied(h, stack[0]), stack[1]),
        scanned(tied),
        scanned(in_a_branch(tied)),
        in_a_branch(scanned(jax.checkpoint(tied))),
    ],
    ids=["unrolled", "scan", "cond in scan", "remat in scan in cond"],
)
def test_a_weight_that_is_also_used_transposed_keeps_both_dgrads(model):
    a, b = stack = normal(1, 2, 8, 16, scale=0.3)
    loss = lambda p, x: (model(x, p["w"]) ** 2).sum() / 2
    watch = fd.Watch(["cur_amax", "l1_norm"], tensors=TENSORS)
    _, snapshot = jax.jit(fd.value_and_grad(loss, watch))({"w": stack}, X)
    names = "w@0", "w@0#1", "w@1", "w@1#1"
    assert_records(snapshot.records(), dict(zip(names, tanh_net([a, a.T, b, b.T], X), strict=True)))


LAYERS = {"up": 2 * np.eye(8, dtype="float32"), "down": 3 * np.eye(8, dtype="float32")}
two_layers = lambda h, layers: jax.nn.relu(h @ layers["up"]) @ layers["down"]


@pytest.mark.parametrize(
    "fn", [lambda x, layers: two_layers(x, layers), lambda h, params: two_layers(h, params)]
)
def test_a_batch_that_comes_first_is_not_taken_for_the_weights(fn):
    _, snapshot = fd.collect(jax.jit(fn), fd.Watch("cur_amax", tensors="weight"))(X, LAYERS)
    assert {r.layer: r.stats["cur_amax"] for r in snapshot.records()} == {"up": 2, "down": 3}
    assert fd.find_nonfinite(fn, X, LAYERS | {"down": 1e38 * LAYERS["down"]}).layer == "down"


@pytest.mark.parametrize("call", [fd.sites, fd.diagnose, fd.check_range, fd.sensitivity])
def test_a_first_argument_that_may_be_a_batch_is_refused(call):
    with pytest.raises(ValueError, match=r"params_argnum=1, or params_argnum=\(0,\)"):
        call(lambda a, b: two_layers(a, b).sum(), X, LAYERS)


def test_a_first_argument_stays_the_weights_if_it_is_called_so_or_given_as_a_tuple():
    assert [s.weight_shape for s in fd.sites(lambda w, p: w @ p, X, LAYERS["up"])] == [(2, 8)]
    assert [s.weight_shape for s in fd.sites(two_layers, X, LAYERS, params_argnum=(0,))] == [(2, 8)]
