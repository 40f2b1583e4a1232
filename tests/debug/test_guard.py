import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import fp8debug as fd
from fp8debug.debug.inputs import save_inputs


def step(state, batch, rate=0.5):
    loss, grad = jax.value_and_grad(lambda w: jnp.log(batch @ w).sum())(state["w"])
    return {"w": state["w"] + rate * grad}, loss


GOOD = np.ones((1, 2), np.float32)


def start():
    return {"w": jnp.ones((2, 1))}


def test_the_first_bad_step_raises_with_the_last_good_state_although_it_was_donated(tmp_path):
    guarded, state = fd.guard(jax.jit(step, donate_argnums=0), tmp_path), start()
    with pytest.raises(fd.NonFiniteError, match=r"(?s)Step 1 gave.*log in layer w") as raised:
        for batch in (GOOD, -GOOD, GOOD):
            state, _ = guarded(state, batch)
    error = raised.value
    assert (error.step, error.origin.primitive, error.origin.output) == (1, "log", "output[1]")
    np.testing.assert_array_equal(error.inputs[0]["w"], 1.25)  # 1 + 0.5 * (1 / 2)
    np.testing.assert_array_equal(state["w"], 1.25)
    assert list(tmp_path.iterdir()) == [error.path]
    replayed = fd.find_nonfinite(step, *fd.load_inputs(error.path, (start(), GOOD)))
    assert (replayed.primitive, replayed.source) == ("log", error.origin.source)
    assert pickle.loads(pickle.dumps(error)).origin.primitive == "log"


def test_numbers_are_traced_and_other_leaves_are_static():
    traces = []

    def fn(x, count, rate, *, mode):
        traces.append(mode)
        return x[:count] / rate

    guarded = fd.guard(fn, None, static_argnums=1)
    assert [guarded(np.ones(3), 2, rate, mode="a").sum() for rate in (1.0, 2.0)] == [2, 1]
    assert traces == ["a"]
    with pytest.raises(fd.NonFiniteError, match="division by zero") as raised:
        guarded(np.ones(3), 2, 0.0, mode="b")
    assert raised.value.inputs[1:] == (2, 0.0, {"mode": "b"}) and raised.value.path is None


def test_nnx_objects_change_only_on_good_steps(tmp_path):
    norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    guarded = fd.guard(nnx.jit(lambda norm, x: norm(x).size), tmp_path)
    guarded(norm, np.full((2, 1), 4, np.float32))
    with pytest.raises(fd.NonFiniteError, match="overflow") as raised:
        guarded(norm, np.full((2, 1), 3e38, np.float32))
    assert norm.mean[...] == 2
    fresh = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    assert fd.load_inputs(raised.value.path, (fresh, np.ones(1)))[0].mean[...] == 2


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16, jnp.float8_e5m2])
def test_one_bad_element_is_enough_and_large_values_are_not(dtype):
    guarded, x = fd.guard(lambda x: x, None), np.full(5000, jnp.finfo(dtype).max, dtype)
    guarded(x)
    for bad in (np.nan, np.inf, -np.inf):
        with pytest.raises(fd.NonFiniteError, match=r"argument args\[0\]"):
            guarded(np.where(np.arange(5000) == 4321, np.array(bad, dtype), x))


@pytest.mark.parametrize(
    "absorb",
    [
        lambda y: 1 / y,
        lambda y: jnp.exp(-y) + 1,
        lambda y: (y * 2)[:1],
        lambda y: jax.lax.cond(y[0] < 0, lambda: y + 1, lambda: jnp.ones(2)),
        lambda y: y + 1,
    ],
)
def test_an_output_is_checked_whether_or_not_it_spoils_another(absorb):
    guarded = fd.guard(lambda x: (absorb(y := x * x), y), None)
    with pytest.raises(fd.NonFiniteError, match="made by mul"):
        guarded(np.array([1, 1e30], np.float32))


def test_an_overflow_in_the_last_cast_is_seen():
    with pytest.raises(fd.NonFiniteError, match="overflow in a cast"):
        fd.guard(lambda x: (2 * x).astype(jnp.float16), None)(np.full(3, 4e4, np.float32))


def test_an_output_that_is_infinite_on_purpose_can_be_ignored():
    assert fd.guard(lambda x: {"best": jnp.inf, "x": x}, None, ignore="best")(1.0)["x"] == 1


def test_a_failure_to_save_does_not_hide_the_origin(tmp_path):
    guarded = fd.guard(step, tmp_path / "later")
    (tmp_path / "later").write_text("in the way")
    with pytest.raises(fd.NonFiniteError, match=r"(?s)made by log.*could not be saved"):
        guarded(start(), -GOOD)
    with pytest.raises(ValueError, match="is not a folder that can be written"):
        fd.guard(step, tmp_path / "later" / "inputs")


def test_a_guard_cannot_be_traced():
    with pytest.raises(TypeError, match="Put jit, scan and grad inside it"):
        jax.jit(fd.guard(jnp.sin, None))(1.0)


def test_saved_inputs_come_back_bit_for_bit(tmp_path):
    dtypes = (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float4_e2m1fn, jnp.int4, bool, jnp.complex64)
    arrays = [np.arange(6).reshape(2, 3).astype(dtype).T for dtype in dtypes]
    arrays += [np.float32(np.nan), np.zeros((0, 2), np.float32)]
    args = arrays, jax.random.key(7), jnp.asarray(0.5), {"n": 3, "f": len, "r": np.inf}
    like = [0] * len(arrays), 0, 0, {"n": 0, "f": abs, "r": 0}
    loaded, key, weak, rest = fd.load_inputs(save_inputs(args, tmp_path, "x"), like)
    for before, after in zip(arrays, loaded, strict=True):
        assert (after.dtype, after.shape) == (before.dtype, before.shape)
        assert np.asarray(after).tobytes() == before.tobytes()
    assert key == args[1] and weak.weak_type and rest == {"n": 3, "f": abs, "r": np.inf}


def test_files_that_do_not_fit_are_refused(tmp_path):
    path = save_inputs(({"a": GOOD},), tmp_path, "x")
    with pytest.raises(ValueError, match=r"the file lacks args\[0\]\['b'\]"):
        fd.load_inputs(path, ({"b": GOOD},))
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match="is damaged"):
        fd.load_inputs(path, ({"a": GOOD},))
    save_file({"a": GOOD}, path)
    with pytest.raises(ValueError, match=r"not one that fd\.guard saved"):
        fd.load_inputs(path, ())
    save_file({}, path, {"format": "fp8debug-inputs", "version": "2"})
    with pytest.raises(ValueError, match="has inputs format 2"):
        fd.load_inputs(path, ())
