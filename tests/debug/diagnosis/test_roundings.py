"""The rounding that is to blame is named, by its line, and its healthy twin is clean."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from debug.diagnosis.lines import error, line_of
from devices import make_mesh
from jax import lax
from reference import normal

import fp8debug as fd

bf16, f16, f32 = jnp.bfloat16, np.float16, np.float32
TABLE = (10000.0 ** (-np.arange(16) / 16)).astype(f32)
POSITIONS = np.arange(8000, 8032, dtype=np.int32)
slow = pytest.mark.slow


def phases(positions, table=TABLE, dtype=bf16):
    where = positions.astype(dtype)  # positions
    return where.astype(f32)[:, None] * table  # phases


def waves(positions, table=TABLE, dtype=bf16):
    return jnp.sin(phases(positions, table, dtype)).astype(bf16)


def test_positions_are_blamed_and_not_the_sine():
    (found,) = fd.diagnose(waves, POSITIONS)
    assert (found.kind, found.source) == ("rounding", line_of(__file__, "positions"))
    exact = np.sin(POSITIONS[:, None] * np.float64(TABLE))
    assert found.size == pytest.approx(error(waves(POSITIONS), exact), rel=0.01)
    assert found.size_without == pytest.approx(error(waves(POSITIONS, dtype=f32), exact), rel=0.1)
    assert found.argument == "args[0]" and "up to" not in found.detail
    assert not fd.diagnose(lambda positions: waves(positions, dtype=f32), POSITIONS)


@pytest.mark.parametrize("given_as", ["constant", "argument"])
def test_a_table_that_came_in_narrow_has_an_estimate_and_no_bound(given_as):
    table = TABLE.astype(bf16)
    args = (POSITIONS, table) if given_as == "argument" else (POSITIONS,)
    (found,) = fd.diagnose(lambda positions, table=table: waves(positions, table, f32), *args)
    assert found.source == line_of(__file__, "phases") and "estimated" in found.detail
    assert found.argument == ("args[1]" if given_as == "argument" else None)
    assert found.is_estimate and not found.is_bound
    assert found.size >= error(waves(POSITIONS, table, f32), waves(POSITIONS, TABLE, f32))


def test_an_estimate_covers_values_that_all_round_one_way():
    gates = 0.9975 + normal(0, 2048, 8, scale=3e-4)
    (found,) = fd.diagnose(lambda gates: gates.astype(f32).prod(0), gates.astype(bf16))
    harm = error(np.float64(gates.astype(bf16)).prod(0), np.float64(gates).prod(0))
    assert found.is_estimate and found.size >= harm > 0.9


def test_a_rounding_that_keeps_its_dtype():
    def fn(x):
        return jnp.sin(lax.reduce_precision(x, 8, 7))  # reduced

    (found,) = fd.diagnose(fn, f32(POSITIONS))
    assert found.source == line_of(__file__, "reduced") and "to bfloat16" in found.title
    assert found.size == pytest.approx(error(fn(f32(POSITIONS)), np.sin(POSITIONS)), rel=1e-3)


def test_what_is_exact_in_16_bits_is_not_suspected():
    counts, mask = np.arange(200).astype(bf16), np.where(np.arange(16) < 20, -1e9, 0).astype(bf16)
    fn = lambda counts, mask: (jnp.sin(counts.astype(f32) * 9), jax.nn.softmax(mask.astype(f32)))
    assert not fd.diagnose(fn, counts, mask)


@slow
def test_two_faults_that_hide_each_other_are_both_found():
    def fn(positions, table):
        narrow = table.astype(bf16)  # table
        return waves(positions, narrow)

    found = fd.diagnose(fn, POSITIONS, TABLE)
    assert {f.source for f in found} == {line_of(__file__, tag) for tag in ("table", "positions")}


def log_probabilities(head, hidden, tokens, dtype):
    logits = jnp.dot(hidden, head["kernel"], preferred_element_type=dtype)  # logits
    chosen = jnp.take_along_axis(logits, tokens[:, None], 1)[:, 0]
    return jnp.exp(chosen - jax.nn.logsumexp(logits, 1))


def test_logits_are_blamed_and_not_what_they_make_narrow():
    head, hidden = {"kernel": normal(0, 64, 256).astype(bf16)}, normal(1, 64, 64).astype(bf16)
    tokens = (f32(hidden) @ f32(head["kernel"])).argmax(1).astype(np.int32)
    (found,) = fd.diagnose(log_probabilities, head, hidden, tokens, bf16)
    assert (found.source, found.layer) == (line_of(__file__, "logits"), "kernel")
    assert "layer kernel" in " ".join(str(found).split())
    assert "preferred_element_type" in found.remedy and found.size_without < 0.001
    assert not fd.diagnose(log_probabilities, head, hidden, tokens, f32)


def in_scan(xs):
    return lax.scan(lambda total, x: (total + x, None), jnp.zeros_like(xs[0]), xs)[0]  # scan


def in_while(xs):
    add = lambda carry: (carry[0] + 1, carry[1] + xs[carry[0]])  # while
    return lax.while_loop(lambda c: c[0] < len(xs), add, (0, jnp.zeros_like(xs[0])))[1]


def in_scatter(xs):
    return jnp.zeros_like(xs[:2]).at[np.zeros(len(xs), int)].add(xs)  # scatter


def in_branch(xs):
    return lax.cond(xs[0, 0] > 0, jax.checkpoint(jax.jit(in_scan)), lambda xs: xs[0], xs)


@pytest.mark.parametrize(
    ("total", "tag"),
    [
        (in_scan, "scan"),
        (in_while, "while"),
        pytest.param(in_scatter, "scatter", marks=slow),
        pytest.param(in_branch, "scan", marks=slow),
    ],
)
def test_a_sum_that_accumulates_in_16_bits(total, tag):
    xs = (1 + normal(0, 1000, 4, scale=0.1)).astype(bf16)
    (found,) = fd.diagnose(total, xs)
    assert found.source == line_of(__file__, tag)
    assert found.size == pytest.approx(error(total(jnp.asarray(xs))[:1].ravel()[0], 1000), abs=0.02)
    assert ("Carry the loop's sum" in found.remedy) == (tag != "scatter")


def test_a_float16_overflow_that_no_output_shows():
    def norm(x):
        return x * lax.rsqrt((x * x).astype(f32).mean(-1, keepdims=True))  # squares

    x = normal(0, 4, 32, scale=300).astype(f16)
    assert not np.any(jax.jit(norm, compiler_options={"xla_allow_excess_precision": False})(x))
    (found,) = fd.diagnose(norm, x)
    assert (found.source, found.size) == (line_of(__file__, "squares"), 1)
    assert found.title.endswith("overflows") and "65504" in found.remedy


@slow
def test_a_loss_scale_is_advised_only_where_a_gradient_is_too_small():
    def remedy(rows, scale):
        loss = lambda table, ids: scale * table.astype(f16)[ids].astype(f32).sum()
        return fd.diagnose(jax.grad(loss), normal(0, 2, 8), np.zeros(rows, np.int32))[0].remedy

    assert remedy(rows=1, scale=1e-8).startswith("Scale the loss")
    assert remedy(rows=4000, scale=1.0).startswith("Look the rows up")


@slow
def test_a_gradient_that_accumulates_in_16_bits():
    def loss(table, ids):
        rows = table.astype(bf16)[ids]  # lookup
        return (rows.astype(f32) ** 2).sum()

    (found,) = fd.diagnose(jax.grad(loss), 1 + normal(0, 4, 8, scale=0.1), np.zeros(1000, np.int32))
    assert found.source == line_of(__file__, "lookup") and "backward" in found.title
    assert "Look the rows up in float32" in found.remedy


def experts(params, x, bias_dtype=f32):
    scores = jax.nn.sigmoid(jnp.dot(x, params["router"], preferred_element_type=f32))
    bias = params["bias"].astype(bias_dtype)  # bias
    _, chosen = lax.top_k(scores + bias, 2)
    return jnp.einsum("td,tkde->te", x, params["experts"][chosen])


def mixture():
    params = {"router": normal(0, 16, 8, scale=0.1), "experts": normal(1, 8, 16, 16)}
    params = jax.tree.map(lambda w: w.astype(bf16), params)
    return {**params, "bias": 40 + normal(2, 8, scale=0.05)}, normal(3, 256, 16).astype(bf16)


def test_a_small_tensor_that_steers_a_choice():
    params, x = mixture()
    (found,) = fd.diagnose(experts, params, x, bf16)
    assert (found.source, found.argument) == (line_of(__file__, "bias"), "args[0]['bias']")
    scores = 1 / (1 + np.exp(-np.float64(x) @ np.float64(params["router"])))
    best = lambda bias: np.argsort(scores + bias)[:, -2:]
    own, exact = best(f32(params["bias"].astype(bf16))), best(params["bias"])
    changed = (own[..., None] != exact[:, None]).all(-1).mean()
    assert (found.stat, found.size) == ("share of choices", pytest.approx(changed, abs=0.02))


@slow
def test_a_near_tie_that_ordinary_rounding_tips_is_no_finding():
    params, x = mixture()
    assert not fd.diagnose(experts, params, x)
    (found,) = fd.diagnose(experts, {**params, "bias": params["bias"].astype(bf16)}, x)
    assert found.argument == "args[0]['bias']" and found.is_estimate


@slow
def test_the_one_layer_with_large_scores_is_named():
    def model(params, x):
        for layer in params:
            scores = jnp.dot(x @ layer["qk"], x.T).astype(bf16)  # scores
            x = x + 0.5 * jax.nn.softmax(scores.astype(f32) + layer["shift"]) @ normal(9, 32, 16)
        return x[:, 1:]

    params = [{"qk": normal(i, 16, 16, scale=0.02), "shift": f32(0)} for i in range(4)]
    x = normal(5, 32, 16)
    x[:, 0] = 30
    for i, layer in enumerate(params):
        layer["qk"][0], layer["qk"][:, 0] = 0, 0
        layer["qk"][0, 0] = i == 2
    (found,) = fd.diagnose(model, params, x)
    assert (found.source, found.layer) == (line_of(__file__, "scores"), "2/qk")


def test_a_mask_does_not_hide_an_error_beside_it():
    fn = lambda positions: jnp.where(np.arange(16) < 8, waves(positions), -1e9)
    assert [f.source for f in fd.diagnose(fn, POSITIONS)] == [line_of(__file__, "positions")]


def test_float32_is_held_against_float64():
    def variance(x):
        return (x * x).mean(1) - x.mean(1) ** 2  # variance

    found = fd.diagnose(variance, 3000 + normal(0, 8, 64))
    assert {f.source for f in found} == {line_of(__file__, "variance")}
    assert "float64" in found[0].remedy


@slow
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_sharded_gradient(how):
    kind = jax.sharding.AxisType.Explicit if how == "explicit" else jax.sharding.AxisType.Auto
    mesh = make_mesh((4,), ("data",), (kind,))

    def loss(w, positions):
        hidden = waves(positions) @ w.astype(bf16) + np.linspace(-1, 1, 8).astype(bf16)
        total = (jax.nn.relu(hidden).astype(f32) ** 2).sum()
        return lax.psum(total, "data") if how == "shard_map" else total

    if how == "shard_map":
        loss = jax.shard_map(loss, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    positions = jax.device_put(POSITIONS, jax.NamedSharding(mesh, jax.P("data")))
    w = jax.device_put(normal(0, 16, 8), jax.NamedSharding(mesh, jax.P()))
    found = fd.diagnose(jax.jit(jax.grad(loss)), w, positions)
    assert [f.source for f in found] == [line_of(__file__, "positions")]


def test_a_search_that_runs_out_gives_no_all_clear():
    (found,) = findings = fd.diagnose(waves, POSITIONS, runs=1)
    exact = np.sin(POSITIONS[:, None] * np.float64(TABLE))
    assert found.size == pytest.approx(error(waves(POSITIONS), exact), rel=0.01)
    assert (found.source, found.remedy) == (None, "Raise runs=.")
    assert any("stopped after 1 run," in note for note in findings.notes)


@slow
def test_an_error_that_many_lines_share_is_noted_or_found():
    def shifted(x):
        return jnp.stack(
            [(x[:n] + 30).astype(bf16).astype(f32)[:200] - 30 for n in range(200, 212)]
        )

    x = normal(0, 212)
    found = fd.diagnose(shifted, x)
    cost = error(shifted(x), np.tile(x[:200], (12, 1)))
    assert not found and f"cost {100 * cost:.2g}%" in found.notes[0]
    assert "no one line is to blame" in found.notes[0]
    (found,) = fd.diagnose(shifted, x / 3)
    assert found.size == pytest.approx(error(shifted(x / 3), np.tile(x[:200] / 3, (12, 1))), 0.01)
    assert found.source is None and not fd.check_accuracy(shifted, x / 3).ok


def test_a_gradient_that_no_output_shows_is_noted():
    step = lambda w, x: w - jnp.sign(jax.grad(lambda w: (x @ w.astype(bf16)).sum())(w))
    notes = fd.diagnose(step, normal(0, 4, 4), normal(1, 2, 4).astype(bf16)).notes
    assert any("Not checked: what roundings cost the gradient" in note for note in notes)
