"""On four devices, every record equals that of the unsharded model."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from devices import make_mesh
from jax import P, lax
from jax.sharding import AxisType
from reference import TENSORS, assert_records, mxfp8, normal, tanh_net

import fp8debug as fd

pytestmark = [
    pytest.mark.jax_internals,
    pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices"),
]
STATS = ["l1_norm", "std", "max_blockwise_dynamic_range", "mse", "mxfp8_mse_columnwise"]
CONFIG = fd.Config(
    fd.Watch(["l1_norm"], tensors=TENSORS),
    fd.Watch(STATS, tensors=["weight", "gradient"], layers="up"),
    fd.Watch(
        ["top_channel", "exponent_histogram", "mxfp8_mse"], tensors="activation", layers="down"
    ),
)
# (weights, batch): data parallel, tensor parallel, both, and fully sharded.
LAYOUTS = {
    "data": ({"up": P(), "down": P()}, P(("d", "m"))),
    "tensor": ({"up": P(None, "m"), "down": P("m", None)}, P("d")),
    "fully": ({"up": P(("d", "m")), "down": P(("d", "m"))}, P(("d", "m"))),
}


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("d", "m"), axis_types=(kind, kind))


def data(aligned):
    """Small whole numbers, so that every sum is exact in any order."""
    rows, width = (128, 128) if aligned else (40, 24)
    whole = lambda seed, *shape: np.round(normal(seed, *shape, scale=1.5))
    return {"up": whole(0, width, width), "down": whole(1, width, width)}, whole(2, rows, width)


def loss(p, x):
    return jnp.abs(jax.nn.relu(x @ p["up"]) @ p["down"]).sum()


def per_shard(layout):
    def local(p, x):
        if layout == "fully":
            p = jax.tree.map(lambda w: lax.all_gather(w, ("d", "m"), tiled=True), p)
        y = jax.nn.relu(x @ p["up"]) @ p["down"]
        y = lax.psum(y, "m") if layout == "tensor" else y
        return lax.psum(jnp.abs(y).sum(), "d" if layout == "tensor" else ("d", "m"))

    return local


@functools.cache
def unsharded(aligned):
    return jax.jit(fd.value_and_grad(loss, CONFIG))(*data(aligned), step=0)[1].records()


def assert_whole(records, aligned):
    want = unsharded(aligned)
    order = [(r.layer, r.tensor) for r in want]
    records = sorted(records, key=lambda r: order.index((r.layer, r.tensor)))
    assert [(r.layer, r.tensor, r.count) for r in records] == [
        (r.layer, r.tensor, r.count) for r in want
    ]
    for got, expected in zip(records, want, strict=True):
        for name, value in expected.stats.items():
            np.testing.assert_allclose(got.stats[name], value, 1e-5, err_msg=f"{got} {name}")


def placed(aligned, layout, kind=AxisType.Auto):
    return jax.device_put(
        data(aligned),
        jax.tree.map(lambda spec: jax.NamedSharding(mesh(kind), spec), LAYOUTS[layout]),
    )


def gathered_elements(compiled):
    shapes = re.findall(r"= \w+\[([\d,]*)\]\S* all-gather(?:-start)?\(", compiled.as_text())
    return sum(np.prod([int(n) for n in shape.split(",") if n]) for shape in shapes)


@pytest.mark.parametrize(
    ("layout", "aligned"), [("data", True), ("tensor", True), ("tensor", False), ("fully", False)]
)
@pytest.mark.slow
def test_automatic_shardings(layout, aligned):
    args = placed(aligned, layout)
    compiled = jax.jit(fd.value_and_grad(loss, CONFIG)).lower(*args, step=0).compile()
    assert_whole(compiled(*args, step=0)[1].records(), aligned)
    if aligned:  # Summaries may be gathered; all together they are less than one tensor's shard.
        assert gathered_elements(compiled) < 128 * 128 / 4


def test_explicit_shardings():
    def annotated(p, x):
        return jnp.abs(jnp.dot(jax.nn.relu(x @ p["up"]), p["down"], out_sharding=P("d"))).sum()

    args, rows = placed(False, "tensor", AxisType.Explicit), []
    with jax.set_mesh(mesh(AxisType.Explicit)):
        jax.jit(jax.grad(fd.instrument(annotated, CONFIG, rows.extend)))(*args, step=0)
        jax.effects_barrier()
        q = jax.jit(lambda x: fd.quantize(x, "mxfp8").dequantize())(args[1])
        rounded = jax.jit(lambda x: fd.fake_quantize(x, "mxfp8", "columnwise"))(args[1])
    assert_whole(rows, False)
    assert jax.typeof(rounded) == jax.typeof(args[1])
    np.testing.assert_array_equal(rounded, mxfp8(data(False)[1].T).T)
    np.testing.assert_array_equal(q, mxfp8(data(False)[1]))


@pytest.mark.parametrize(
    ("layout", "aligned", "check_vma"),
    [
        ("data", True, True),
        ("tensor", False, True),
        ("fully", False, True),
        ("tensor", True, False),
    ],
)
def test_shard_map_inside_the_function(layout, aligned, check_vma):
    options = {
        "mesh": mesh(),
        "in_specs": LAYOUTS[layout],
        "out_specs": P(),
        "check_vma": check_vma,
    }
    step, args = (
        fd.value_and_grad(jax.shard_map(per_shard(layout), **options), CONFIG),
        placed(aligned, layout),
    )
    compiled = jax.jit(step).lower(*args, step=0).compile()
    assert_whole(compiled(*args, step=0)[1].records(), aligned)
    if aligned:
        assert gathered_elements(compiled) == 0


@pytest.mark.parametrize("way", ["callback", "values"])
@pytest.mark.slow
def test_shard_map_around_the_function(way):
    rows, local = [], per_shard("tensor")

    def step(p, x, i):
        if way == "values":
            return fd.value_and_grad(local, CONFIG)(p, x, step=i)[1]
        jax.grad(fd.instrument(local, CONFIG, rows.extend))(p, x, step=i)

    sharded = jax.shard_map(step, mesh=mesh(), in_specs=(*LAYOUTS["tensor"], P()), out_specs=P())
    snapshot = jax.jit(sharded)(*data(False), 0)
    jax.effects_barrier()
    assert_whole(snapshot.records() if snapshot else rows, False)


@pytest.mark.parametrize("manual", [False, True])
def test_an_emulated_recipe_does_not_depend_on_the_sharding(manual):
    config = fd.Quantize(fd.recipe("nvfp4", stochastic_rounding=False), layers="up")
    fn = jax.shard_map(per_shard("tensor"), mesh=mesh(), in_specs=LAYOUTS["tensor"], out_specs=P())
    got, _ = jax.jit(fd.value_and_grad(fn if manual else loss, config))(*placed(True, "tensor"))
    want, _ = jax.jit(fd.value_and_grad(loss, config))(*data(True))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-2), got, want)


def test_copies_under_an_unchecked_shard_map_do_not_halve_the_gradient():
    mesh = make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    layer = jax.shard_map(lambda w, x: jnp.tanh(x @ w), mesh=mesh, check_vma=False, **specs)
    w, x = normal(0, 8, 8, scale=0.5), normal(1, 8, 8)
    loss = lambda p, x: (layer(p["w"], x) ** 2).sum() / 2
    watch = fd.Watch(["cur_amax", "l1_norm"], tensors=TENSORS)
    _, snapshot = jax.jit(fd.value_and_grad(loss, watch))({"w": w}, x)
    assert_records(snapshot.records(), {"w": tanh_net([w], x)[0]})


def test_a_weighted_sum_over_experts_is_no_split_contraction():
    mesh = make_mesh((4,), ("e",), (jax.sharding.AxisType.Auto,))
    w, x, gate, dy = normal(0, 4, 16, 8), normal(1, 4, 6, 16), normal(2, 4, 6, 1), normal(3, 6, 8)
    expert = lambda w, x, gate: jax.lax.psum(gate[0] * (x[0] @ w[0]), "e")
    moe = jax.shard_map(expert, mesh=mesh, in_specs=jax.P("e"), out_specs=jax.P())
    watch = fd.Watch(["cur_amax", "l1_norm"], tensors=["output", "gradient"])
    _, snapshot = jax.jit(fd.value_and_grad(lambda *a: (moe(*a) * dy).sum(), watch))(w, x, gate)
    want = {"weight": {"output": x @ w, "gradient": gate * dy}}
    assert_records(snapshot.records(), want, ["output", "gradient"])


def test_a_matmul_under_auto_axes():
    w, x = normal(0, 8, 8, scale=0.5), normal(1, 8, 8)
    dot = jax.sharding.auto_axes(jnp.dot, out_sharding=jax.P("data"))
    loss = lambda p, x: (jnp.tanh(dot(x, p["w"])) ** 2).sum() / 2
    watch = fd.Watch(["cur_amax", "l1_norm"], tensors=TENSORS, freq=2)
    with jax.set_mesh(make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        given = {"w": jnp.asarray(w)}, jax.device_put(x, jax.P("data"))
        _, snapshot = jax.jit(fd.value_and_grad(loss, watch))(*given, step=0)
    assert_records(snapshot.records(), {"w": tanh_net([w], x)[0]})


HEADS = fd.Watch(["mxfp8_underflows%", "mxfp8_mse_columnwise", "top_channel"], tensors="activation")


@pytest.mark.parametrize(
    ("weight", "batch"),
    [
        (P(None, "m"), P(None, "d", None, "m")),  # the inner axes of the rows and of the columns
        (P(("m", "d")), P(None, None, ("m", "d"))),  # against the mesh's order
    ],
    ids=str,
)
def test_blocks_across_shards_are_those_of_the_whole_whichever_axis_is_split(weight, batch):
    w, x = normal(0, 4, 12, 8), normal(1, 3, 12, 4, 12) * np.exp(normal(2, 3, 12, 4, 12, scale=6))
    summed = tuple(jax.tree.leaves(tuple(weight)))

    def local(w, x):
        moved = (2 * x.transpose(1, 0, 2, 3)).transpose(1, 0, 2, 3) / 2
        return lax.psum(jnp.einsum("bshd,hdk->bsk", moved, w), summed)

    fn = jax.shard_map(local, mesh=mesh(), in_specs=(weight, batch), out_specs=P(*batch[:2]))
    whole = fd.Inspect(lambda tensor: {"off": jnp.abs(tensor - x).max()}, tensors="activation")
    config = fd.Config(HEADS, whole, fd.Quantize("mxfp8", tensors="activation"))
    y, snapshot = jax.jit(fd.collect(fn, config))(w, x)
    rows = x.reshape(36, 48)
    want = 100 * np.mean(mxfp8(rows) == 0), np.mean((mxfp8(rows.T) - rows.T) ** 2)
    want = dict(zip(HEADS.stats, [*want, np.abs(rows).max(0).argmax()], strict=True))
    assert snapshot.records()[0].stats == pytest.approx(want | {"off": 0}, rel=1e-4)
    np.testing.assert_allclose(y.reshape(36, 8), mxfp8(rows) @ w.reshape(48, 8), rtol=1e-3)


@pytest.mark.parametrize("merged", [False, True])
def test_a_split_is_followed_through_a_reshape_and_a_sum(merged):
    w, x = normal(0, 4, 12, 8), normal(1, 3, 12, 4, 12) * np.exp(normal(2, 3, 12, 4, 12, scale=6))

    def local(w, x):
        y = x.reshape(18, -1) @ w.reshape(-1, 8) if merged else jnp.tensordot(x, w)
        return lax.psum(y.sum(), ("d", "m"))

    fn = jax.shard_map(
        local, mesh=mesh(), in_specs=(P(None, "m"), P(None, "d", None, "m")), out_specs=P()
    )
    rows = x.reshape(36, 48)
    whole = lambda tensor: {"off": jnp.abs(tensor.reshape(36, 48) - rows).max()}
    config = fd.Config(HEADS, fd.Inspect(whole, tensors="activation"))
    want = 100 * np.mean(mxfp8(rows) == 0), np.mean((mxfp8(rows.T) - rows.T) ** 2)
    want = dict(zip(HEADS.stats, [*want, np.abs(rows).max(0).argmax()], strict=True))
    (record,) = jax.jit(fd.collect(fn, config))(w, x)[1].records()
    assert record.stats == pytest.approx(want | {"off": 0}, rel=1e-4)


def test_what_a_shard_map_around_the_call_does_not_tell_is_refused():
    def around(config, x, **options):
        layer = fd.collect(lambda w, x: (x.reshape(-1, 8) @ w).reshape(x.shape), config)
        specs = {"in_specs": (P(), P("d")), "out_specs": (P("d"), P())}
        return jax.eval_shape(jax.shard_map(layer, mesh=mesh(), **specs, **options), np.eye(8), x)

    with pytest.raises(ValueError, match="check_vma=False"):
        around(fd.Watch(), np.ones((4, 8)), check_vma=False)
    with pytest.raises(ValueError, match="which axis of a tensor the mesh axis 'd' splits"):
        around(HEADS, np.ones((4, 10, 8)))
    assert around(HEADS, np.ones((4, 32, 8)))[0].shape == (4, 32, 8)  # No block is cut.


def test_weights_that_differ_between_the_devices_of_a_pmap_are_refused():
    layer = jax.pmap(fd.collect(lambda w, x: x @ w, fd.Watch("max")))
    with pytest.raises(ValueError, match="Wrap the pmapped function"):
        layer(normal(0, 2, 8, 8), normal(1, 2, 4, 8))[1].records()


WORKER = """
import json, jax, pytest, numpy as np, fp8debug as fd
split = jax.NamedSharding(mesh := jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
whole = np.arange(64 * 32, dtype="float32").reshape(64, 32)
x = jax.make_array_from_callback(whole.shape, split, whole.__getitem__)
loss, config, rows = lambda w, x: (x @ w).sum(), fd.Watch(["l1_norm"]), []
w = np.ones((32, 8), "float32")
jax.block_until_ready(jax.jit(jax.grad(fd.instrument(loss, config, rows.extend)))(w, x, step=0))
jax.effects_barrier()
rows += jax.jit(fd.value_and_grad(loss, config))(w, x, step=1)[1].records()
with jax.set_mesh(mesh):
    fd.instrument(jax.jit(jax.grad(loss)), config, rows.extend)(w, x, step=2)
jax.effects_barrier()
own = np.split(whole, 2)[jax.process_index()][None]
inside = fd.instrument(jax.grad(loss), config, rows.extend)
jax.pmap(lambda x: inside(w, x, step=3))(own)
jax.effects_barrier()
with pytest.raises(ValueError, match="inside the pmap"):
    fd.instrument(jax.pmap(jax.grad(loss), in_axes=(None, 0)))(w, own)
print(json.dumps([(r.step, r.tensor, r.stats["l1_norm"]) for r in rows]))
"""


@pytest.mark.slow
def test_two_processes_give_each_record_once():
    printed = [text.splitlines()[-1] for text in processes.launch("-c", WORKER)]
    norms = {"activation": 2047 * 2048 / 2, "weight": 256, "gradient": 512}
    found = [tuple(row) for line in printed for row in json.loads(line)]
    assert sorted(found) == sorted((step, *item) for step in range(4) for item in norms.items())
