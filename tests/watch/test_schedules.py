"""What a call runs, by its step: on the host's choice, or under one conditional."""

import functools
import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from reference import TENSORS, assert_records, normal, tanh_net

import fp8debug as fd
from fp8debug import compat
from fp8debug.watch import steps

pytestmark = pytest.mark.jax_internals
X, PARAMS = normal(0, 8, 8), {name: normal(i, 8, 8, scale=0.5) for i, name in enumerate("ab", 1)}
WANT = dict(zip("ab", tanh_net(list(PARAMS.values()), X), strict=True))
watch = functools.partial(fd.Watch, ["cur_amax", "l1_norm"], tensors=TENSORS)


def loss(params, x):
    return (jnp.tanh(jnp.tanh(x @ params["a"]) @ params["b"]) ** 2).sum() / 2


def received(rows):
    jax.effects_barrier()
    return rows


@pytest.fixture
def compiles():
    found = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            found.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield found
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("wrap", [functools.partial(fd.instrument, sink=len), fd.collect])
def test_a_step_that_is_not_logged_compiles_nothing(wrap, compiles):
    plain = jax.jit(lambda p, x: jax.grad(loss)(p, x))
    plain(PARAMS, X), compiles.clear()
    wrapped = wrap(plain, watch(freq=10))
    results = [wrapped(PARAMS, X, step=step) for step in (1, np.int32(2), jax.device_put(3))]
    assert not compiles
    assert wrap is not fd.collect or [found.records() for _, found in results] == [[]] * 3


def test_a_mistaken_rule_is_refused_long_before_its_first_step():
    with pytest.raises(ValueError, match="matches no site"):
        fd.instrument(jax.jit(loss), watch(layers="c", start_step=1000))(PARAMS, X, step=1)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["host", "traced"])
def test_a_counter_that_stalls_jumps_and_goes_back_loses_and_mislabels_nothing(outer):
    moves, rows = [0, 1, 2, 0, 7, 2, -9, 0, 3, 1, -4], []
    step = jax.jit(lambda s, move: {**s, "n": s["n"] + move, "y": loss(s["params"], X * s["n"])})
    rule = fd.Watch(["cur_amax"], layers="a", tensors="activation", freq=3)
    watched = outer(fd.instrument(step, rule, rows.extend, step_from=lambda s, _: s["n"]))
    state = {"params": PARAMS, "n": jnp.int32(0), "y": jnp.float32(0)}
    for move in moves:
        state = watched(state, move)
    want = [n for n in np.cumsum([0, *moves[:-1]]) if n % 3 == 0]
    assert [r.step for r in received(rows)] == want
    assert [r.stats["cur_amax"] for r in rows] == pytest.approx(np.abs(X).max() * np.array(want))


def test_a_counter_that_adds_a_constant_is_known_without_reading_it(monkeypatch):
    @jax.jit
    def step(state, x):
        return {**state, "tokens": state["tokens"] + len(x), "y": loss(state["params"], x)}

    rows, reads, checked = [], [], steps._checked
    monkeypatch.setattr(steps, "_checked", lambda n: reads.append(type(n) is not int) or checked(n))
    rule = fd.Watch(["max"], layers="a", tensors="weight", freq=4)
    watched = fd.instrument(step, rule, rows.extend, step_from=lambda state, x: state["tokens"])
    state, sizes = {"params": PARAMS, "tokens": jnp.int32(0)}, [2] * 6 + [1, 3] + [2] * 5
    for size in sizes:
        state = watched(state, X[:size])
    watched(state | {"tokens": jnp.int32(8)}, X[:2])  # restored from a checkpoint
    want = [n for n in np.cumsum([0, *sizes[:-1]]) if n % 4 == 0]
    assert [r.step for r in received(rows)] == [*want, 8]
    assert not any(reads[4:7] + reads[11:13]) and reads[-1]


def test_the_host_tells_a_rollback_to_the_last_logged_step():
    rows, rule = [], fd.Watch(["max"], layers="a", tensors="activation", freq=100)
    sent, kept = fd.instrument(jax.jit(loss), rule, rows.extend), fd.collect(jax.jit(loss), rule)
    collected = []
    for step in (100, 100, 130, 100, 200):
        sent(PARAMS, X, step=step)
        collected += kept(PARAMS, X, step=step)[1].records()
    for found in (received(rows), collected):
        assert [(r.step, r.rollbacks) for r in found] == [(100, 0), (100, 0), (100, 1), (200, 1)]


def test_each_of_two_schedules_logs_its_own_steps():
    config = fd.Config(
        fd.Watch(["max"], layers="a", tensors="weight", freq=2),
        fd.Watch(["min"], layers="a", tensors="weight", start_end_list=[(1, 2), (5, -1)]),
    )
    watched = fd.collect(jax.jit(loss), config)
    for fn in (watched, jax.jit(watched)):
        found = [{*r.stats} for n in range(6) for r in fn(PARAMS, X, step=n)[1].records()]
        assert found == [{"max"}, {"min"}, {"max", "min"}, {"max"}, {"min"}]


@pytest.mark.parametrize(
    ("wrapped", "conditionals"),
    [
        (lambda rule: fd.instrument(jax.grad(loss), rule, len), 1),
        (lambda rule: fd.collect(jax.grad(loss), fd.Config(fd.Quantize("mxfp8"), rule)), 1),
        (lambda rule: fd.value_and_grad(loss, fd.Config(fd.Watch("max"), rule)), 1),
        (lambda rule: jax.grad(fd.instrument(loss, rule, len)), 2),
    ],
)
def test_a_traced_step_costs_one_conditional_for_each_pass(wrapped, conditionals):
    traced = jax.jit(wrapped(watch(freq=2))).trace(PARAMS, X, step=0)
    assert str(traced.jaxpr).count(" cond[") == conditionals


def test_a_step_past_2_to_the_31_keeps_its_value():
    rows, rule = [], fd.Watch(["max"], layers="a", tensors="weight", freq=1000)
    sent, kept = fd.instrument(jax.jit(loss), rule, rows.extend), fd.collect(jax.jit(loss), rule)
    steps = [3_000_000_000, 2**32 + 1000, 5 * 10**12]  # The second is no multiple, but would wrap.
    for step in steps:
        sent(PARAMS, X, step=step)
        rows += kept(PARAMS, X, step=step)[1].records()
    jax.jit(sent)(PARAMS, X, step=np.uint32(4_000_000_000))
    with jax.enable_x64():
        jax.jit(sent)(PARAMS, X, step=np.int64(10**13))
    want = [steps[0], steps[0], 4_000_000_000, steps[2], steps[2], 10**13]
    assert sorted(r.step for r in received(rows)) == want
    with pytest.raises(ValueError, match="jax_enable_x64"):
        fd.collect(loss, fd.Inspect(lambda iteration: None))(PARAMS, X, step=2**32)


def test_a_failing_sink_stops_the_next_call_and_costs_no_result():
    watched = fd.instrument(jax.jit(loss), watch(freq=5), lambda records: 1 / 0)
    with warnings.catch_warnings(record=True, action="always") as said:
        assert watched(PARAMS, X, step=5) == pytest.approx(loss(PARAMS, X))
        jax.effects_barrier()
    assert "step 5 were lost" in str(said[0].message)
    with pytest.raises(RuntimeError, match=r"step 5 were lost.*ZeroDivisionError"):
        watched(PARAMS, X, step=6)
    with pytest.raises(jax.errors.JaxRuntimeError, match="step 10 were lost"):
        jax.jit(watched)(PARAMS, X, step=10)
        jax.effects_barrier()
    jax._src.dispatch.runtime_tokens.clear()  # Or a later barrier might raise it again.


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["host", "traced"])
def test_records_arrive_where_jax_has_no_cpu_device(outer, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Unknown backend cpu")

    rows, mesh = [], make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))
    monkeypatch.setattr(compat, "has_cpu_device", lambda: False)
    monkeypatch.setattr(jax.debug, "callback", refuse)
    outer(fd.instrument(jax.jit(jax.grad(loss)), watch(), rows.extend))(PARAMS, x, step=0)
    assert_records(received(rows), WANT)


@pytest.mark.parametrize("kind", ["pmap", "partial"])
def test_what_only_calls_a_jitted_function_is_compiled_once(kind, compiles):
    def step(params, x, rate):
        grads = jax.grad(loss)(params, x)
        grads = jax.lax.psum(grads, "data") if kind == "pmap" else grads
        return jax.tree.map(lambda w, g: w - rate * g, params, grads)

    make_mesh((2,), ("data",))
    if kind == "pmap":
        fn, x = jax.pmap(step, "data", in_axes=(None, 0, None), out_axes=None), X.reshape(2, 4, 8)
    else:
        fn, x = functools.partial(jax.jit(step)), X
    rows = []
    watched = fd.instrument(fn, watch(freq=2), rows.extend)
    for n in range(5):
        compiles.clear()
        got = watched(PARAMS, x, 0.1 * n, step=n)
    assert not compiles
    np.testing.assert_allclose(got["a"], PARAMS["a"] - 0.4 * WANT["a"]["wgrad"], atol=1e-5)
    assert_records([r for r in received(rows) if r.step == 4], WANT)


RESTART = """
import jax, jax.numpy as jnp, fp8debug as fd
from jax._src import compiler
missed, rows = [], []
compiler.log_persistent_cache_miss = lambda name, key: missed.append(name)
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
def train(w, x):
    return jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
w, x = jax.device_put((jnp.eye(128), jnp.ones((128, 128))), split)
fd.instrument(jax.jit(train), fd.Watch(), rows.extend)(w, x, step=0)
jax.effects_barrier()
print(len(rows), "jit_train" in missed)
"""


@pytest.mark.slow
def test_a_second_start_finds_the_logged_program_in_the_cache(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    environment = os.environ | cache | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    start = lambda: subprocess.check_output([sys.executable, "-c", RESTART], env=environment)
    assert [start().split(), start().split()] == [[b"3", b"True"], [b"3", b"False"]]


def test_the_python_of_a_function_that_is_not_jitted_runs_once_for_each_call():
    factors = iter([1.0, 2.0, 3.0])
    watched = fd.instrument(lambda p, x: next(factors) * loss(p, x), watch(freq=3), len)
    found = [watched(PARAMS, X, step=n) / loss(PARAMS, X) for n in (1, 2, 3)]
    assert found == pytest.approx([1, 2, 3])


def test_tracing_is_no_rollback_and_snapshots_stack_after_one():
    watched = fd.collect(jax.jit(loss), fd.Watch("max", layers="a", tensors="activation", freq=2))
    first = watched(PARAMS, X, step=4)[1]
    jax.eval_shape(functools.partial(watched, step=0), PARAMS, X)
    snapshots = [first, *(watched(PARAMS, X, step=n)[1] for n in (4, 5, 4))]
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *snapshots)
    assert [(r.count, r.rollbacks) for r in stacked.records()] == [(128, 0), (64, 1)]


def test_a_static_argument_named_step_and_a_transfer_guard():
    fn, rows = jax.jit(lambda p, x, step: step * loss(p, x), static_argnums=2), []
    watched = fd.instrument(fn, watch(), rows.extend)
    given, step = jax.device_put((PARAMS, X)), jax.device_put(1)
    watched(*given, 2, step=0)
    with jax.transfer_guard("disallow"):
        watched(*given, 2, step=step)
    jax.jit(lambda n: watched(*given, 2, step=n))(2)
    assert sorted({r.step for r in received(rows)}) == [0, 1, 2]


def test_an_unlogged_call_sets_no_mesh_for_what_lies_on_one_device():
    mesh = jax.make_mesh((jax.device_count(),), ("d",), (jax.sharding.AxisType.Explicit,))
    x = jax.device_put(np.ones((4, 4), np.float32), jax.NamedSharding(mesh, jax.P("d")))
    count = jax.device_put(np.float32(1), jax.devices()[0])
    step = fd.instrument(lambda w, x, count: (x @ w, count + 1), fd.Watch(freq=10))
    _, counted = step(np.eye(4, dtype=np.float32), x, count, step=1)
    assert counted == 2 and counted.sharding == count.sharding
