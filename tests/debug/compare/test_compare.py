"""`fd.compare` on JAX programs. A line that ends in `# NAME` is where that fault lies."""

import dataclasses
import functools
import itertools
import linecache
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from debug.compare import twins

import fp8debug as fd
from fp8debug import cli, testing
from fp8debug.debug.compare.blame import Inquiry
from fp8debug.debug.compare.outputs import error_between
from fp8debug.debug.compare.tape import fingerprint

RNG = np.random.default_rng(0)
X = jnp.asarray(RNG.normal(size=(6, 8)), jnp.float32)
WEIGHTS = [jnp.asarray(RNG.normal(0, 0.4, (8, 8)), jnp.float32) for _ in range(3)]


def mark(source):
    file, _, line = source.rpartition(":")
    return linecache.getline(file, int(line)).rpartition("# ")[2].strip()


def plain(weights=WEIGHTS, x=X):
    h = jnp.tanh(x @ weights[0] * 0.3)  # scaled
    h = h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 0.01)
    h = jnp.tanh(h @ weights[1])
    return x + h @ weights[2]


def port(*faults, weights=WEIGHTS, dtype=jnp.float32):
    def run(params, x):
        h = jnp.einsum("td,hd->th", x, params[0])
        h = jnp.tanh(h * (0.6 if "factor" in faults else 0.3))  # factor
        h = jnp.roll(h, 1, 0) if "shift" in faults else h  # shift
        h = h[np.array([2, 0, 5, 1, 3, 4])] if "permutation" in faults else h  # permutation
        h = h / jnp.sqrt(jnp.square(h).mean(-1, keepdims=True) + 0.01)
        h = h @ (params[1] if "transpose" in faults else params[1].T)  # transpose
        h = jnp.sin(h) if "wave" in faults else jnp.tanh(h)  # wave
        return h @ params[2].T + x

    params = [np.asarray(w).T.astype(dtype) for w in weights]
    return functools.partial(run, params, np.asarray(X).astype(dtype))


def test_a_rewritten_program_agrees():
    findings = fd.compare(plain, port())
    assert not findings and str(findings).startswith("They agree")


@pytest.mark.parametrize(
    ("fault", "relation"),
    [
        ("factor", "2 times the reference's"),
        ("shift", "shifted by one position along axis 0"),
        ("permutation", "a permutation"),
        ("transpose", "the transpose"),
    ],
)
def test_a_difference_has_its_line_and_its_relation(fault, relation):
    (found,) = fd.compare(plain, port(fault))
    assert (found.kind, mark(found.source)) == ("differs", fault)
    assert relation in found.detail and found.reference_source.startswith(__file__)


def test_two_faults_are_both_listed_in_order(tmp_path):
    findings = fd.compare(plain, port("factor", "wave"))
    assert [mark(found.source) for found in findings] == ["factor", "wave"]
    assert mark(findings[0].reference_source) == "scaled"
    findings.write(tmp_path / "page.html")
    assert findings.picture.title in (tmp_path / "page.html").read_text().replace("&#39;", "'")


def test_a_weight_that_differs_is_named():
    changed = [WEIGHTS[0], WEIGHTS[1].at[3, 4].add(0.01), WEIGHTS[2]]
    (found,) = fd.compare(functools.partial(plain, WEIGHTS), port(weights=changed))
    assert found.argument == "params[1]" and "weights[1]" in found.detail


def test_a_loop_s_iteration_is_named():
    def scanned():
        step = lambda x, i: (jnp.tanh(x @ WEIGHTS[0]) * jnp.where(i < 2, 1.5, 1.4), None)  # late
        return jax.lax.scan(step, X, jnp.arange(4))[0]

    unrolled = lambda: functools.reduce(lambda x, _: jnp.tanh(x @ WEIGHTS[0]) * 1.5, range(4), X)
    found = fd.compare(unrolled, scanned)[0]
    assert (mark(found.source), found.iteration) == ("late", 2)


def test_the_gradient_of_a_scan_is_followed_back_to_its_first_step():
    def step(x, w, scale):
        h = jnp.tanh(x @ w)
        h = h * scale  # early
        return jnp.sin(h)

    def unrolled(x):
        return functools.reduce(lambda x, w: step(x, w, 0.7), WEIGHTS, x).sum()

    def scanned(x):
        return jax.lax.scan(lambda x, w: (step(x, w, 0.9), None), x, jnp.stack(WEIGHTS))[0].sum()

    found = fd.compare(lambda: jax.grad(unrolled)(X), lambda: jax.grad(scanned)(X))[0]
    assert (mark(found.source), found.iteration) == ("early", 0)


def test_bfloat16_hides_no_small_fault_and_makes_none():
    testing.assert_same(plain, port(dtype=jnp.bfloat16))
    slightly_more = lambda: plain() * 1.0005
    with pytest.raises(AssertionError, match="They differ"):
        testing.assert_same(slightly_more, port(dtype=jnp.bfloat16))


def test_a_literal_that_bfloat16_rounds_to_one_is_no_difference():
    narrow = X.astype(jnp.bfloat16)
    testing.assert_same(lambda: jnp.tanh(X * 0.999), lambda: jnp.tanh(narrow * 0.999))


@pytest.mark.parametrize(
    ("right", "wrong"), [(0.99, 1.0), (0.3, 0.305), (0.3, 0.3005), (1.503, 1.5), (1000, 1001)]
)
def test_a_wrong_literal_in_bfloat16_is_a_difference_of_its_true_size(right, wrong):
    narrow = X.astype(jnp.bfloat16)
    scaled = lambda factor: lambda: jnp.tanh(narrow) * factor  # literal
    (found,) = fd.compare(scaled(right), scaled(wrong), tolerance=0.02)
    assert (found.kind, mark(found.source)) == ("differs", "literal")
    assert found.size == pytest.approx(abs(wrong / right - 1), rel=1e-3)


def test_one_less_a_rounded_literal_is_no_difference():
    narrow, decay = X.astype(jnp.bfloat16), jnp.bfloat16(0.99)
    exact = lambda: 0.99 * narrow + 0.01 * jnp.tanh(narrow) * 50
    findings = fd.compare(exact, lambda: decay * narrow + (1 - decay) * jnp.tanh(narrow) * 50)
    assert {found.kind for found in findings} == {"rounding"}


def test_a_stale_weight_in_bfloat16_is_named():
    changed = [WEIGHTS[0], WEIGHTS[1].at[3, 4].add(0.05), WEIGHTS[2]]
    (found,) = fd.compare(plain, port(weights=changed, dtype=jnp.bfloat16))
    assert (found.kind, found.argument) == ("differs", "params[1]")


def test_an_adapter_merged_in_bfloat16_is_no_difference_and_no_all_clear():
    x, w, a = (y.astype(jnp.bfloat16) for y in (X, WEIGHTS[0], WEIGHTS[1][:, :2] / 16))
    merged = w + a @ a.T
    findings = fd.compare(lambda: x @ w + x @ a @ a.T, lambda: x @ merged, tolerance=1)
    assert not findings and "such as" in findings.notes[0] and "merged" in findings.notes[0]
    with pytest.raises(AssertionError, match=r"such as.*merged.*compare the two in float32"):
        testing.assert_same(lambda: x @ w + x @ a @ a.T, lambda: x @ merged)


def test_rounding_is_diagnosed_and_can_be_fixed():
    positions = jnp.arange(4001, 4065)

    def narrow():
        return jnp.sin(positions.astype(jnp.bfloat16).astype(jnp.float32))  # narrow

    exact = lambda: jnp.sin(positions * 1.0)
    findings = fd.compare(exact, narrow)
    assert "differ by rounding" in findings.verdict
    assert [(found.kind, mark(found.source)) for found in findings] == [("rounding", "narrow")]
    np.testing.assert_allclose(fd.fix(narrow, findings)(), np.sin(np.arange(4001, 4065)), atol=1e-5)


def test_outputs_are_paired_whatever_their_names_and_layouts():
    findings = fd.compare(lambda: {"a": X * 2, "b": X * 3}, lambda: [(X * 3).T, (X * 2).ravel()])
    assert not findings and "paired by their values" in findings.verdict
    assert fd.compare(lambda: (X * 2, X * 3), lambda: (X * 3, X * 2))[0].kind == "differs"


def test_pairing_by_values_hides_no_swap_and_no_transpose():
    named = lambda k, v, w: lambda: {"k": X * k, "v": X * v, "w": w + 1}
    assert fd.compare(named(2, 3, X), named(3, 2, X.T))[0].kind == "differs"
    square = WEIGHTS[0]
    assert "transposed" in fd.compare(lambda: {"y": square * 2}, lambda: square.T * 2).verdict


@dataclasses.dataclass
class Box:
    held: object


@pytest.mark.parametrize("wrap", [lambda n: Box(X * n), lambda n: n])
def test_a_dataclass_and_an_integer_are_outputs_too(wrap):
    assert fd.compare(lambda: (X * 2, wrap(3)), lambda: (X * 2, wrap(4)))[0].kind == "differs"


@pytest.mark.parametrize(
    ("rest", "note"), [(object, "is no tensor"), (lambda: X * jnp.nan, "NaN or an Inf in both")]
)
def test_an_output_that_cannot_be_compared_is_a_stated_gap(rest, note):
    with pytest.raises(AssertionError, match=rf"Not all could be checked.*output\[1\].*{note}"):
        testing.assert_same(lambda: (X * 2, rest()), lambda: (X * 2, rest()))


@pytest.mark.parametrize(
    ("first", "other", "is_mask"),
    [(-1e4, -9984, True), (-65504, -np.inf, True), (1e4, 1.01e4, False), (-2e4, -2.01e4, False)],
)
def test_only_masks_are_left_out_of_an_error(first, other, is_mask):
    error = error_between(np.array([other, 1, 2.0]), np.array([first, 1, 2.0]))
    assert (error == 0) == is_mask
    assert error_between(np.array([-2e12, -4e12]), np.array([-1e12, -2e12])) == pytest.approx(1)


def test_what_has_no_float64_is_a_stated_gap():
    square = lambda x: jax.pure_callback(np.square, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    findings = fd.compare(lambda: jnp.tanh(X) ** 2, lambda: square(jnp.tanh(X)))
    assert not findings and "Not all could be checked" in findings.verdict
    assert "pure_callback" in findings.notes[0]
    with pytest.raises(AssertionError, match=r"pure_callback.*Compare what comes before"):
        testing.assert_same(lambda: jnp.tanh(X) ** 2, lambda: square(jnp.tanh(X)))


@pytest.mark.parametrize(
    ("candidate", "error", "message"),
    [
        (lambda: plain()[:2], ValueError, r"cannot be paired.*shape \[2, 8\]"),
        (lambda: (plain(), plain()), ValueError, "cannot be paired"),
        (lambda n=itertools.count(): plain() + next(n), ValueError, "not repeatable"),  # noqa: B008
        (lambda: np.asarray(plain()), ValueError, "no JAX array and no PyTorch tensor"),
        (lambda: jnp.asarray(np.asarray(plain())), TypeError, "leave out np.asarray"),
        (lambda: X, ValueError, "No JAX operation"),
        (X, TypeError, "callables without arguments"),
    ],
)
def test_what_cannot_be_compared_is_refused(candidate, error, message):
    with pytest.raises(error, match=message):
        fd.compare(plain, candidate)


def test_an_output_that_is_zero_on_paper_is_not_noise_to_report():
    by_softmax = lambda: (jnp.tanh(X), jax.nn.softmax(X).sum(-1) - 1)
    by_logarithm = lambda: (jnp.tanh(X), jnp.exp(jax.nn.log_softmax(X)).sum(-1) - 1)
    assert not np.array_equal(by_softmax()[1], by_logarithm()[1])
    assert not fd.compare(by_softmax, by_logarithm)


def test_two_nans_are_no_agreement():
    with pytest.raises(ValueError, match="No output of either is finite"):
        fd.compare(lambda: X * jnp.nan, lambda: X * jnp.nan)


def test_a_fingerprint_ignores_order_repetition_zeros_and_masks():
    x = RNG.normal(size=(5, 7))
    whole = fingerprint(x)[0]
    for same in (x.T, np.tile(x, 3), np.pad(x, 2), np.pad(x, 1, constant_values=-np.inf)):
        np.testing.assert_allclose(fingerprint(same)[0], whole, atol=1e-12)
    np.testing.assert_allclose(fingerprint(3 * x)[0] - whole, [0, 0, np.log(3)], atol=1e-12)


def test_the_command_exits_with_one_for_a_difference(tmp_path, capsys):
    (tmp_path / "pairs.py").write_text(
        "import jax.numpy as jnp\nx = jnp.linspace(1, 2, 8)\n"
        "same = lambda: (lambda: x * x, lambda: x**2)\n"
        "other = lambda: (lambda: x * x, lambda: x**3)\n"
        "one = lambda: x\n"
    )
    path = sys.path.copy()
    statuses = [cli.main(["compare", f"{tmp_path}/pairs.py:{n}"]) for n in ("same", "other", "one")]
    sys.path[:] = path
    printed = capsys.readouterr()
    assert statuses == [0, 1, 2]
    assert "pairs.py:4" in printed.out and "two callables" in printed.err


def test_a_sharded_program_is_followed_into_its_shards():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")

    def sharded(collect):
        def shard(x, w):
            part = x @ w
            return jnp.tanh(collect(part, "d"))  # collected

        specs = {"in_specs": (jax.P(None, "d"), jax.P("d")), "out_specs": jax.P()}
        return lambda: jax.jit(jax.shard_map(shard, mesh=mesh, **specs))(X, WEIGHTS[0])

    whole = lambda: jnp.tanh(X @ WEIGHTS[0])
    assert not fd.compare(whole, sharded(jax.lax.psum))
    assert mark(fd.compare(whole, sharded(jax.lax.pmean))[0].source) == "collected"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, 10, 15])
def test_a_random_program_against_its_twin(seed, tmp_path):
    healthy, faulty = (twins.make(seed, tmp_path, changes) for changes in (0, 1))
    assert not fd.compare(healthy.reference, healthy.candidate, tolerance=1)
    assert fd.compare(faulty.reference, faulty.candidate)[0].source == faulty.lines[0]


def test_rows_that_one_number_dominates_show_no_factor():
    def value(array):
        whole, rows, _ = fingerprint(array, with_rows=True)
        return types.SimpleNamespace(whole=whole, rows=rows, size=array.size)

    inquiry = types.SimpleNamespace(_slack=lambda got, want: [1e-6] * 3)
    factor = lambda got, want: Inquiry._factor(inquiry, value(got), value(want))
    peaked, spread = np.tile([1, 1e-6], (6, 1)), abs(RNG.normal(size=(6, 8)))
    assert factor(np.tile([-5, -1e-5], (4, 1)), peaked) is None
    assert factor(-5 * spread[:4], spread) == pytest.approx(-5)
