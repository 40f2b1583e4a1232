import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax import lax
from reference import normal

import fp8debug as fd
from fp8debug import compat

f16, f32 = np.float16, np.float32
PARAMS = {
    "stack": np.stack([np.eye(2, dtype=f32) * k for k in (2, 3)]),
    "out": np.ones((2, 1), f32),
}
X = np.array([[1, -1]], f32)


def model(params, x):
    x, _ = lax.scan(lambda x, w: (x @ w, None), x, params["stack"])
    return jnp.log(x) @ params["out"]


def test_each_operation_has_a_row():
    rows = fd.trace_ops(jax.jit(model), PARAMS, X)
    assert [(r.number, r.primitive, r.layer, r.iteration, r.max, r.nans) for r in rows] == [
        (0, "dot_general", "stack@0", 0, 2, 0),
        (1, "dot_general", "stack@1", 1, 6, 0),
        (2, "log", "stack@1", None, pytest.approx(np.log(6)), 1),
        (3, "dot_general", "out", None, None, 1),
    ]
    assert (rows[1].shape, rows[1].dtype, rows[1].min, rows[1].infs) == ((1, 2), "float32", -6, 0)
    assert rows[fd.find_nonfinite(model, PARAMS, X).number].primitive == "log"
    assert str(rows).startswith("NaN or Inf in 2 of 4 operations, first in log in layer stack@1")
    assert repr(rows[:2]).startswith("No NaN or Inf in 2 operations.")
    assert str(rows).splitlines()[3].split()[:3] == ["1", "dot_general", "stack@1"]


def test_filters_keep_the_numbers():
    numbers = lambda **options: [r.number for r in fd.trace_ops(model, PARAMS, X, **options)]
    assert numbers(ops=range(1, 3)) == numbers(layers="@1") == [1, 2]
    assert numbers(ops=[3, 0], layers="stack") == [0]
    with pytest.raises(ValueError, match="the call runs 4 operations"):
        numbers(ops=range(10, 20))
    with pytest.raises(ValueError, match="Did you mean 'out'"):
        numbers(layers="outt")
    with pytest.raises(ValueError, match="not a regular expression"):
        numbers(layers="(")


def test_the_matmuls_of_a_backward_pass_belong_to_their_sites():
    params = {name: np.ones((2, 2), f32) for name in "abc"}

    def loss(params, x):
        for name in "abbc":
            x = x @ params[name]
        return x.sum()

    rows = [r for r in fd.trace_ops(jax.grad(loss), params, X) if r.primitive == "dot_general"]
    assert [r.layer for r in rows] == ["a", "b", "b#1", "c", "c", "c", "b#1", "b#1", "b", "b", "a"]
    assert [r.direction for r in rows] == ["forward"] * 4 + ["backward"] * 7


def test_every_analysis_names_layers_as_watching_does():
    def model(params, x):
        for part in jnp.split(params["stack"], 2):
            x = x @ part[0]
        x = jnp.einsum("td,d->td", x, params["gain"])  # It contracts nothing, so it is no layer.
        return jnp.log(x @ jnp.concatenate([params["q"], params["k"]], 1))

    params = {"stack": PARAMS["stack"], "gain": X[0] ** 2, "q": X.T, "k": -X.T}
    records = fd.collect(model, fd.Watch(["max"]))(params, X)[1].records()
    watched = {record.layer for record in records}
    assert len(watched) == 3
    assert {row.layer for row in fd.trace_ops(model, params, X)} - {None} == watched
    assert fd.find_nonfinite(model, params, X).layer == "q+k"
    with pytest.warns(fd.RangeWarning, match="not finite"):
        assert fd.check_range(model, params, X).layers.keys() - {None} == watched


def test_keys_integers_and_inner_refs_are_traced_too():
    def fn(key):
        ref = jax.new_ref(jnp.arange(3))
        ref[0] = 7
        return ref[...], jax.random.split(key)

    rows = {row.primitive: row for row in fd.trace_ops(fn, jax.random.key(0))}
    assert (rows["get"].min, rows["get"].max, rows["random_split"].max) == (1, 7, None)
    assert fd.check_accuracy(fn, jax.random.key(0)).ok


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_a_sound_gradient_is_accurate_in_any_dtype(dtype):
    def loss(params, ids):
        # The shift's gradient is zero on paper, and rounding noise in fact.
        logits = params["table"][ids] @ params["head"] + params["shift"]
        return -jax.nn.log_softmax(logits.astype(f32))[:, 0].mean()

    shapes = {"table": (5, 4), "head": (4, 3), "shift": ()}
    params = fd.random_inputs({k: jax.ShapeDtypeStruct(s, dtype) for k, s in shapes.items()})
    found = fd.check_accuracy(jax.grad(loss), params, np.array([0, 2, 2], np.int32))
    assert found.ok and found.precision.first is None, found
    head = found.precision.outputs[0]
    assert 0 < head.error < 20 * jnp.finfo(dtype).eps
    # A float16 gradient's is the 4% that one line may cost it.
    assert head.tolerance == pytest.approx(
        0.04 if dtype == f16 else jnp.finfo(dtype).eps ** 0.5, 0.01
    )


@pytest.fixture(params=[("gpu", 10), ("tpu", 7)], ids=["TF32", "TPU"])
def coarse_matmuls(request, monkeypatch):
    """Float32 matmuls round their operands, as an accelerator's do unless asked not to."""
    platform, bits = request.param
    bind = compat.bind

    def coarsely(eqn, inputs):
        is_coarse = eqn.params.get("precision", ()) is None and inputs[0].dtype == f32
        return bind(eqn, [lax.reduce_precision(x, 8, bits) if is_coarse else x for x in inputs])

    monkeypatch.setattr(compat, "bind", coarsely)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    with jax.default_matmul_precision(None):
        yield 2.0**-bits


def test_an_accelerators_default_matmul_is_no_fault(coarse_matmuls):
    fn = lambda w, x: x @ w @ w
    w, x = normal(0, 16, 16), normal(1, 4, 16)
    found = fd.check_accuracy(fn, w, x)
    (output,) = found.precision.outputs
    assert found.ok and output.error > 3.5e-4
    assert output.tolerance == pytest.approx(coarse_matmuls**0.5)
    exact = fd.check_accuracy(lambda w, x: jnp.dot(x, w, precision="highest"), w, x)
    assert exact.ok and exact.precision.outputs[0].tolerance == pytest.approx(2**-11.5)


def test_diagnose_blames_a_matmul_that_drops_bits(coarse_matmuls):
    def fn(w, x, precision=None):
        return jnp.dot(x, w, precision=precision) - 1000

    x = 1000 + normal(0, 8, 4) / 4
    (found,) = fd.diagnose(fn, np.eye(4, dtype=f32), x)
    rounded = lax.reduce_precision(x, 8, -int(np.log2(coarse_matmuls)))
    assert found.size == pytest.approx(np.linalg.norm(rounded - x) / np.linalg.norm(x - 1000), 1e-3)
    assert "precision='highest'" in found.remedy
    assert not fd.diagnose(fn, np.eye(4, dtype=f32), x, "highest")


def test_the_reference_multiplies_in_full_precision(coarse_matmuls):
    fn = lambda w, x: x.astype(f32) @ w  # The reference of a float16 function is in float32.
    found = fd.check_accuracy(fn, normal(0, 16, 16), normal(1, 4, 16).astype(f16))
    assert found.precision.outputs[0].error > coarse_matmuls / 10


def test_a_matmuls_algorithm_sets_the_tolerance():
    fn = lambda w, x: jnp.dot(x, w, precision="BF16_BF16_F32")
    found = fd.check_accuracy(fn, normal(0, 16, 16), normal(1, 4, 16))
    assert found.ok and found.precision.outputs[0].tolerance == pytest.approx(2**-3.5)


def test_a_reference_matmul_runs_in_each_shard():
    mesh = make_mesh((2,), ("k",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("k"), jax.P(None, "k")), "out_specs": jax.P()}
    fn = jax.shard_map(lambda w, x: lax.psum(x @ w, "k"), mesh=mesh, **specs)
    found = fd.check_accuracy(fn, normal(0, 16, 16), normal(1, 4, 16))
    assert found.ok and 0 < found.precision.outputs[0].error < 1e-6


def test_cancellation_is_blamed_on_the_subtraction_whose_error_lasts():
    def fn(x):
        lost = (x * x).mean() - x.mean() ** 2
        return x.mean() + 0 * lost, jnp.sqrt(lax.map(jnp.square, x).mean() - x.mean() ** 2 + 1)

    x = np.array([10000, 10001, 10003], f32)
    found = fd.check_accuracy(fn, x).precision
    assert [output.ok for output in found.outputs] == [True, False]
    subtractions = [row.number for row in fd.trace_ops(fn, x) if row.primitive == "sub"]
    assert found.first.number == subtractions[1]
    exact = np.sqrt(x.astype(float).var() + 1)
    own = fd.trace_ops(fn, x)[-1].max
    assert found.outputs[1].error == pytest.approx(abs(own - exact) / exact, 1e-3)
    assert fd.check_accuracy(fn, x, tolerance=100).precision.ok


def test_a_near_tie_that_the_error_leaves_out_is_not_the_first_to_diverge():
    def fn(x):
        tipped = (x + 1e-4 * np.arange(2, dtype=f16)).argmax()  # 0 in float16, and 1 in float32
        return ((x + 4096) - 4096) + tipped.astype(f16)

    x = np.ones(2, f16)
    assert fd.check_accuracy(fn, x).precision.first.primitive == "sub"


def test_a_function_is_traced_once():
    traces = []
    assert fd.check_accuracy(lambda x: traces.append(x) or x + 1, X).ok
    assert len(traces) == 1


def test_an_overflow_is_an_infinite_error():
    found = fd.check_accuracy(lambda x: jnp.sqrt(x * x), np.array([300], f16))
    assert (found.precision.first.primitive, found.precision.first.error) == ("mul", np.inf)
    assert "Own precision against float32: 1 of 1 outputs differ" in str(found)
    assert str(found).startswith("Not accurate.")


@pytest.mark.parametrize("tap_bytes", [1 << 20, 4])
def test_what_the_compiler_changes_is_located(monkeypatch, tap_bytes):
    monkeypatch.setattr("fp8debug.debug.accuracy.api._TAP_BYTES", tap_bytes)
    # A fused multiply-add does not round the product, so the difference is not zero.
    fn = lambda x, y: lax.cond(x[0] > 0, lambda: jnp.sin(x * x - y), lambda: x)
    x = np.full(3, 0.1, f32)
    if not jax.jit(fn)(x, x * x).any():
        pytest.skip("this backend does not fuse a multiply and an add")
    found = fd.check_accuracy(fn, x, x * x).compiled
    assert found.first.primitive == "sub" and not found.ok


def test_random_inputs_are_seeded_and_valid():
    like = {
        "ids": np.array([[3, 9]] * 50, np.int32),
        "mask": jax.ShapeDtypeStruct((100,), bool),
        "key": jax.eval_shape(jax.random.key, 0),
        "old key": jax.random.PRNGKey(0),
        "fp8": jax.ShapeDtypeStruct((100,), jnp.float8_e4m3fn),
        "variance": np.ones(100, f32),
        "weight": np.linspace(-1e-3, 1e-3, 1000, dtype=f32),
        "train": True,
    }
    made, again, other = (fd.random_inputs(like, seed) for seed in (1, 1, 2))
    assert made.pop("train") is True
    for name, array in made.items():
        assert (array.shape, array.dtype) == (like[name].shape, like[name].dtype)
        assert (array == again[name]).all() and not (array == other[name]).all()
    assert set(np.unique(made["ids"])) == set(range(3, 10))
    assert 30 < made["mask"].sum() < 70 and made["variance"].min() >= 0
    assert np.std(np.asarray(made["weight"])) == pytest.approx(like["weight"].std(), 0.1)
    assert set(np.unique(fd.random_inputs(like["ids"], integers=(0, 3)))) == {0, 1, 2}
    with pytest.raises(ValueError, match="does not fit an argument of dtype int8"):
        fd.random_inputs(np.zeros(1, np.int8), integers=(0, 300))


def test_a_narrow_constant_that_matters_is_not_called_agreement():
    table = np.array([0.7, 0.3], jnp.bfloat16)
    waves = lambda positions: jnp.sin(positions[:, None] * table.astype(jnp.bfloat16))
    found = fd.check_accuracy(waves, np.array([8000, 8001], f32)).precision
    assert not found.ok and "cannot tell" in str(found) and "agree" not in str(found)
    assert fd.check_accuracy(waves, np.array([1, 2], f32)).ok


def test_a_mask_does_not_hide_the_error_beside_it():
    fn = lambda x: jnp.where(np.array([True, False]), (x + 1e8) - 1e8, -1e9)
    (output,) = fd.check_accuracy(fn, np.ones(2, f32)).precision.outputs
    assert output.error == 1 and not output.ok


@pytest.mark.parametrize(("length", "is_sound"), [(256, True), (270, False)])
def test_check_accuracy_and_diagnose_measure_and_judge_alike(length, is_sound):
    table = f32(10000 ** (-np.arange(16) / 16))
    fn = lambda positions: jnp.sin(positions.astype(jnp.bfloat16)[:, None] * table)
    positions = np.arange(length)
    exact = np.sin(np.outer(positions, table))
    error = np.linalg.norm(fn(positions) - exact) / np.linalg.norm(exact)
    accuracy, findings = fd.check_accuracy(fn, positions), fd.diagnose(fn, positions)
    assert accuracy.ok == accuracy.precision.ok == (not findings) == is_sound
    assert accuracy.findings == tuple(findings)
    assert accuracy.precision.outputs[0].error == pytest.approx(error, abs=1e-4) and error < 0.08


@pytest.mark.parametrize(
    ("fn", "x", "kind"),
    [
        (lambda x: (x + 1e4) - 1e4, f32([0.1, 0.2]), "rounding"),  # by 0.4%, in float32
        (lambda x: (x + 1e8) - 1e8 - x, f32([1, 2]), "rounding"),  # where 0 is right
        (lambda w: w - 1e-3, np.ones(8, jnp.bfloat16), "lost_update"),
        (jnp.log, f32([1, -1]), "nonfinite"),
    ],
)
def test_whatever_diagnose_finds_fails_check_accuracy(fn, x, kind):
    found = fd.check_accuracy(fn, x)
    assert not found.ok and [f.kind for f in found.findings] == [kind]
    assert found.findings == tuple(fd.diagnose(fn, x)) and found.findings[0].title in str(found)


def test_an_output_that_is_infinite_on_purpose_can_be_ignored():
    assert fd.check_accuracy(lambda x: {"y": x / 3, "best": x / 0}, X, ignore="best").ok
