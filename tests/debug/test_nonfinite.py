import functools
import inspect
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from flax import nnx
from jax import grad, lax

from fp8debug.debug.nonfinite.api import find_nonfinite

f16, f32, e4m3 = jnp.float16, jnp.float32, jnp.float8_e4m3fn
inf, nan = np.inf, np.nan


def A(values, dtype=f32):
    return np.array(values, dtype)


def masked_softmax(s, m):
    return jax.nn.softmax(jnp.where(m, s, -inf))


def drain(d, reverse=False):
    return lax.scan(lambda c, x: (c - x, jnp.sqrt(c - x)), f32(10), d, reverse=reverse)[1]


# function, arguments, the fields of the right answer
CASES = {
    "derivative of a discarded log": (
        grad(lambda p: jnp.where(p > 0, jnp.log(p), 0.0).sum()),
        [A([0.5, 0, 0.25])],
        dict(primitive="div", direction="backward", cause="0/0", index=(1,), count=1),
    ),
    "derivative of a norm at zero": (
        grad(lambda x: jnp.linalg.norm(x, axis=-1).sum()),
        [A([[3, 4], [0, 0]])],
        dict(primitive="div", direction="backward", cause="division by zero", index=(1,)),
    ),
    "row masked throughout": (
        masked_softmax,
        [np.ones((2, 3), f32), A([[1, 1, 0], [0, 0, 0]], bool)],
        dict(primitive="sub", direction="forward", cause="Inf minus Inf", index=(1, 0), count=3),
    ),
    "ordinary mask": (
        masked_softmax,
        [np.ones((2, 3), f32), A([[1, 1, 0], [1, 0, 0]], bool)],
        None,
    ),
    "discarded NaN": (lambda t: jnp.where(t == 0, 1.0, jnp.sin(t) / t), [A([0, 1])], None),
    "residual add": (
        lambda h, w: h + h @ w,
        [np.full((1, 4), 40000, f16), 0.75 * np.eye(4, dtype=f16)],
        dict(
            primitive="add", direction="forward", count=4, cause="overflow: float16 ends at 65504"
        ),
    ),
    "matmul of small operands": (
        lambda h, w: h @ w,
        [np.full((1, 64), 40, f16), np.full((64, 2), 30, f16)],
        dict(primitive="dot_general", count=2, cause="overflow: float16 ends at 65504"),
    ),
    "cast to E4M3": (
        lambda x: x.astype(e4m3).astype(f32),
        [A([448, 464, 470, -600])],
        dict(primitive="convert_element_type", dtype="float8_e4m3fn", count=2, index=(2,)),
    ),
    "scan": (drain, [A([1, 2, 3, 5, -9, 1])], dict(primitive="sqrt", iteration=3)),
    "reversed scan": (
        functools.partial(drain, reverse=True),
        [A([1, -9, 5, 3, 2, 1])],
        dict(primitive="sqrt", iteration=2),
    ),
    "argument": (
        lambda d: lax.scan(lambda c, x: (c * x, None), f32(1), d)[0],
        [A([2, 3, nan, 5])],
        dict(kind="argument", argument="args[0]", primitive=None, index=(2,)),
    ),
    "epsilon that is zero": (
        lambda g: g / (jnp.sqrt(g * g) + 1e-8),
        [A([0.5, 0, -0.25], f16)],
        dict(primitive="div", direction="forward", cause="0/0", index=(1,)),
    ),
    "masked NaN beside a real one": (
        lambda x, m: jnp.where(m, jnp.sqrt(jnp.log(x)), 0),
        [A([-1, 0.5, 3]), A([0, 1, 1], bool)],
        dict(primitive="sqrt", index=(1,), count=1),
    ),
    "masked log of 0 beside a log of -1": (
        lambda x, m: jnp.where(m, jnp.log(x), 0),
        [A([0, -1, 3]), A([0, 1, 1], bool)],
        dict(cause="log of a negative number", index=(1,)),
    ),
    "masked NaN in an argument": (
        lambda x: jnp.nan_to_num(jnp.sqrt(x)[0]) + jnp.sqrt(x)[1],
        [A([nan, -1, 3])],
        dict(primitive="sqrt", index=(1,)),
    ),
    "absorbed overflow": (
        lambda x: jnp.log(1 / (1 + jnp.exp(x))),
        [A([1, 200, 3])],
        dict(primitive="log", cause="log of 0"),
    ),
    "two origins": (
        lambda x: jnp.log(x[0]) + jnp.sqrt(x[1]),
        [A([0, -1, 3])],
        dict(primitive="log"),
    ),
    "mask that overflowed harmlessly": (
        lambda s, m: jax.nn.softmax(m.astype(f16) + s * s),
        [A([1, 300, 300], f16), A([0, -1e9, 0])],
        dict(primitive="mul"),
    ),
    "additive mask as an argument": (
        lambda s, m: jax.nn.softmax(s + m),
        [np.ones((2, 3), f32), A([[0, 0, -inf], [-inf] * 3])],
        dict(primitive="sub", index=(1, 0)),
    ),
    "-Inf in the data": (
        lambda batch: batch["x"] - batch["x"].mean(),
        [{"x": A([1, -inf, 3])}],
        dict(argument="args[0]['x']"),
    ),
    "NaN as a Python number": (lambda x, r: x * r, [A([1]), nan], dict(argument="args[1]")),
    "mask by multiplication": (
        lambda m: jax.nn.softmax((1 - m) * -inf),
        [A([1, 0, 1])],
        dict(primitive="mul", cause="0 times Inf", count=2),
    ),
    "constant that is selected": (
        lambda x: jnp.where(x > 1, x, nan),
        [A([1, 2, 3])],
        dict(primitive="select_n", cause="a constant NaN", count=1),
    ),
    "constant that is returned": (lambda x: (x, inf), [A([1])], dict(kind="constant")),
    "index out of range": (
        lambda table, ids: jnp.take(table, ids),
        [A([1, 2, 3]), A([0, 7], np.int32)],
        dict(primitive="gather", index=(1,)),
    ),
    "while": (
        lambda x: lax.while_loop(lambda c: c[0] < 9, lambda c: (c[0] + 1, c[1] * c[1]), (0, x))[1],
        [A(10)],
        dict(primitive="mul", iteration=5),  # 10 ** (2 ** 6) is the first beyond 3e38
    ),
    "cond": (
        lambda x: lax.cond(x[0] > 0, jnp.sqrt, jnp.log, x),
        [A([-1, 2, 3])],
        dict(primitive="log", iteration=None),
    ),
    "forward fault under grad and remat": (
        grad(lambda x: jax.checkpoint(lambda x: jnp.sin(jnp.log(x)))(x).sum()),
        [A([-1, 2, 3])],
        dict(primitive="log", direction="forward"),
    ),
    "backward fault under remat": (
        grad(lambda x: jax.checkpoint(jnp.sqrt)(x).sum()),
        [A([0, 2, 3])],
        dict(primitive="div", direction="backward"),
    ),
    "loss that its derivative reuses": (
        grad(lambda x: jnp.exp(x.sum())),
        [A([100, 2, 3])],
        dict(primitive="exp", direction="forward"),
    ),
    "derivative in a scan": (
        grad(lambda d: lax.scan(lambda c, x: (c + jnp.sqrt(x), None), f32(0), d)[0]),
        [A([1, 0, 3])],
        dict(primitive="div", direction="backward", iteration=1),
    ),
    "stacked NaNs of which one is kept": (
        lambda d: lax.map(jnp.sqrt, d)[2],
        [A([-1, -2, -3])],
        dict(primitive="sqrt", iteration=2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_origin_is_the_earliest_bad_value_that_reaches_an_output(name):
    fn, args, expected = CASES[name]
    origin = find_nonfinite(jax.jit(fn), *args)
    if expected is None:
        assert origin is None
    else:
        assert {field: getattr(origin, field) for field in expected} == expected, origin


def test_a_maximum_is_never_an_origin():
    # At this size the CPU's reduce_max drops NaNs.
    def fn(scores):
        masked = jnp.where(jnp.tri(128, dtype=bool), scores * scores, -inf)
        return masked.max(-1) + 1

    assert find_nonfinite(fn, np.full((2, 128, 128), 1e30, f32)).primitive == "mul"


def test_the_answer_reads_well_and_points_at_the_line_of_this_call():
    jax.jit(grad(lambda x: jnp.linalg.norm(x)))(A([1, 1]))  # JAX now remembers this line
    line = inspect.currentframe().f_lineno + 1
    origin = find_nonfinite(grad(lambda x: 2 * jnp.linalg.norm(x)), A([0, 0]))
    assert origin.source == f"{__file__}:{line}"
    assert [operand.value for operand in origin.operands] == [0.5, 0]
    assert str(origin).startswith("Inf made by div (backward, operation ")
    assert "jnp.where" in origin.remedy


def test_it_looks_inside_custom_derivatives():
    @jax.custom_vjp
    def clip(x):
        return jnp.log(x)

    clip.defvjp(lambda x: (x, x), lambda x, g: (g * jnp.sqrt(x),))
    x = A([-1, 2, 3])
    forward, backward = find_nonfinite(clip, x), find_nonfinite(grad(lambda x: clip(x).sum()), x)
    assert (forward.primitive, forward.direction) == ("log", "forward")
    assert (backward.primitive, backward.direction) == ("sqrt", "backward")


@pytest.mark.parametrize(("check_vma", "explicit"), [(True, True), (False, False)])
def test_it_looks_inside_shard_map(check_vma, explicit):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh = make_mesh((4,), ("d",), (kind,))

    def shard(x):
        harmless = jnp.where(x > 0, jnp.log(x), 0)
        roots = lax.map(jnp.sqrt, lax.pmax(x.max(), "d") - 2 * x)
        return lax.psum((harmless + roots).sum(), "d")

    fn = jax.shard_map(
        shard, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P(), check_vma=check_vma
    )
    x = jax.device_put(A([0, 1, 2, 3, 4, 9, 1, 0]), jax.NamedSharding(mesh, jax.P("d")))
    origin = find_nonfinite(jax.jit(lambda x: fn(x) + 1), x)
    assert (origin.primitive, origin.shard, origin.iteration) == ("sqrt", (2,), 1)


def test_explicitly_sharded_arguments_need_no_mesh_context():
    mesh = make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))
    x = jax.device_put(A([1, 2, -3, 4]), jax.NamedSharding(mesh, jax.P("d")))
    assert find_nonfinite(jax.jit(lambda x: jnp.log(x + jnp.ones_like(x))), x).index == (2,)


def test_a_branch_that_only_some_shards_take_is_named_as_a_whole():
    mesh = make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    shard = lambda x: lax.cond(x[0] < 1, jnp.log, jnp.abs, x)
    fn = jax.shard_map(shard, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    origin = find_nonfinite(jax.jit(fn), A([1, 2, 0, 3]))
    assert (origin.primitive, origin.shard, origin.cause) == ("cond", (2,), "it arose inside cond")


def test_a_failure_of_the_compiled_function_alone_is_called_that():
    # x * x rounds up to y, but a fused multiply-add does not round it.
    fn, x = jax.jit(lambda x, y: jnp.sqrt(x * x - y)), A([0.1] * 3)
    assert float(x[0]) ** 2 < float((x * x)[0])
    if np.isfinite(fn(x, x * x)).all():
        pytest.skip("this backend does not fuse a multiply and an add")
    origin = find_nonfinite(fn, x, x * x)
    assert (origin.kind, origin.primitive) == ("compiled", None)
    assert "The compiled function gives NaN, but its replay does not" in str(origin)


def test_arguments_are_neither_donated_nor_updated():
    x = jnp.array([-1.0, 2, 3])
    assert find_nonfinite(jax.jit(jnp.log, donate_argnums=0), x).primitive == "log"
    assert not x.is_deleted()
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    origin = find_nonfinite(lambda norm, x: norm(x).shape[0], norm, A([[3e38] * 3] * 2))
    assert origin.output == "updated NNX variable var"
    assert (norm.mean[...] == 0).all()


def test_outputs_can_be_ignored():
    fn = lambda x: {"best": jnp.minimum(x, inf) + inf, "root": jnp.sqrt(x)}
    assert find_nonfinite(fn, A([1, 2, 3]), ignore="best") is None
    assert find_nonfinite(fn, A([-1, 2, 3]), ignore="best").output == "output['root']"
    with pytest.raises(ValueError, match="ignore='bets' matches nothing"):
        find_nonfinite(fn, A([1, 2, 3]), ignore="bets")


def test_a_clean_call_compiles_nothing_again(caplog):
    step, x = jax.jit(lambda x: jnp.cos(x) + 1), jnp.ones(3)
    step(x)
    with jax.log_compiles():
        assert find_nonfinite(step, x) is None
    assert "Compiling" not in caplog.text


def test_memory_follows_the_live_values(monkeypatch):
    from fp8debug.debug import arrays

    seen, peak, all_finite = [], [0], arrays.all_finite

    def counting(array):
        if isinstance(array, jax.Array):
            seen.append(weakref.ref(array))
            peak[0] = max(peak[0], sum(ref() is not None for ref in seen))
        return all_finite(array)

    monkeypatch.setattr(arrays, "all_finite", counting)
    chain = lambda x: jnp.log(functools.reduce(lambda x, _: jnp.sin(x), range(100), x))
    assert find_nonfinite(chain, A([-1, 2, 3])).number == 100
    assert len(seen) > 100 and peak[0] <= 4


def test_studying_arrays_on_their_device_gives_the_same_answer(monkeypatch):
    fn, args, _ = CASES["masked NaN beside a real one"]
    on_host = str(find_nonfinite(fn, *args))
    monkeypatch.setattr("fp8debug.debug.arrays._is_on_host", lambda array: False)
    assert str(find_nonfinite(fn, *args)) == on_host


def test_what_cannot_be_replayed_is_refused():
    with pytest.raises(TypeError, match=r"fd\.random_inputs makes some"):
        find_nonfinite(jnp.log, jax.ShapeDtypeStruct((3,), f32))
    with pytest.raises(TypeError, match="Call it outside jit"):
        jax.jit(lambda x: find_nonfinite(jnp.log, x))(1.0)
    ref = jax.new_ref(jnp.ones(3))
    with pytest.raises(TypeError, match=r"write to its jax\.Ref again"):
        find_nonfinite(lambda x: ref[...] + x, A(1))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_wider_dtype_is_offered_only_where_it_has_more_range(dtype):
    origin = find_nonfinite(lambda x: x * x, jnp.full(2, jnp.finfo(dtype).max, dtype))
    assert "overflow" in origin.cause
    assert ("in float32" in origin.remedy) == (dtype == "float16")
