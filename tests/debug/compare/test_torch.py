"""`fd.compare` with PyTorch on one side or both."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from debug.compare.test_compare import mark

import fp8debug as fd
from fp8debug import testing

pytestmark = pytest.mark.slow
X = np.float32(np.random.default_rng(0).normal(size=(6, 8)))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def model(torch):
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.LayerNorm(12), nn.Linear(12, 4))


def weights(model):
    return {name: jnp.asarray(x.numpy().T.copy()) for name, x in model.state_dict().items()}


def port(p, approximate=False):
    h = X @ p["0.weight"] + p["0.bias"]
    h = jax.nn.gelu(h, approximate=approximate)  # gelu
    h = jax.nn.standardize(h, epsilon=1e-5) * p["2.weight"] + p["2.bias"]
    return h @ p["3.weight"] + p["3.bias"]


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "enable_grad"])
def test_the_wrong_gelu_is_found_although_it_costs_little(torch, model, mode):
    reference, p = getattr(torch, mode)()(lambda: model(torch.from_numpy(X))), weights(model)
    assert not fd.compare(reference, lambda: port(p))
    (found,) = fd.compare(reference, lambda: port(p, approximate=True))
    assert mark(found.source) == "gelu" and found.size < 1e-3


def test_a_train_step_with_weights_in_another_layout(torch, model):
    def theirs():
        own = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(own.parameters(), 0.01, weight_decay=0.1)
        own(torch.from_numpy(X)).square().mean().backward()
        optimizer.step()
        return list(own.parameters())

    def ours(decay):
        optimizer = optax.adamw(0.01, weight_decay=decay)
        grads = jax.grad(lambda p: jnp.mean(port(p) ** 2))(p)
        updates, _ = optimizer.update(grads, optimizer.init(p), p)  # decay
        return optax.apply_updates(p, updates)

    p = weights(model)
    assert not fd.compare(theirs, lambda: ours(0.1))
    assert mark(fd.compare(theirs, lambda: ours(0.2))[0].source) == "decay"


def test_a_model_in_bfloat16_differs_by_rounding_and_is_left_as_it_was(torch, model):
    narrow, x = copy.deepcopy(model).bfloat16(), torch.from_numpy(X)
    before = narrow(x.bfloat16())
    findings = fd.compare(lambda: model(x), lambda: narrow(x.bfloat16()))
    assert findings and {found.kind for found in findings} == {"rounding"}
    assert torch.equal(narrow(x.bfloat16()), before)


def test_writes_through_views_are_followed(torch):
    def filled():
        cache, x = torch.zeros(6, 8), torch.from_numpy(X)
        for i in range(6):
            cache[i] = x[i].tanh()
        cache[:, :4].mul_(2)
        return cache.softmax(-1)

    testing.assert_same(filled, lambda: jax.nn.softmax(jnp.tanh(X).at[:, :4].multiply(2)))


def test_dropout_must_be_seeded(torch):
    dropped = lambda: torch.nn.functional.dropout(torch.from_numpy(X).exp())
    with pytest.raises(ValueError, match="not repeatable"):
        fd.compare(dropped, dropped)
    seeded = lambda: (torch.manual_seed(0), dropped())[1]
    testing.assert_same(seeded, seeded)


def test_a_small_step_in_place_is_not_repeatable_in_bfloat16_either(torch):
    w = torch.tensor(X).bfloat16()
    with pytest.raises(ValueError, match="not repeatable"):
        fd.compare(lambda: jnp.tanh(X), lambda: w.sub_(0.003 * w.tanh()).tanh())


def test_an_item_is_followed_and_numpy_is_refused(torch):
    def both(read):
        h = torch.tensor(X).tanh()
        return h, read(h.square().sum())  # summed

    reference = lambda: (h := jnp.tanh(X), jnp.mean(h * h))
    assert mark(fd.compare(reference, lambda: both(torch.Tensor.item))[0].source) == "summed"
    with pytest.raises(ValueError, match=r"out of PyTorch, at .*test_torch\.py"):
        fd.compare(reference, lambda: both(np.asarray))


def test_an_lstm_is_taken_apart_and_widened(torch):
    lstm = torch.nn.LSTM(8, 4)
    run = lambda: lstm(torch.tensor(X)[:, None])[0]
    assert not fd.compare(run, run).notes


def test_a_grouped_matmul_has_no_float64_and_is_a_stated_gap(torch):
    w = np.float32(np.random.default_rng(1).normal(size=(2, 8, 8)))
    ends = torch.tensor([4, 6], dtype=torch.int32)
    grouped = lambda: torch._grouped_mm(torch.tensor(X).tanh(), torch.tensor(w), ends).sin()
    ragged = lambda: jnp.sin(jax.lax.ragged_dot(jnp.tanh(X), w, jnp.array([4, 2])))
    findings = fd.compare(grouped, ragged)
    assert not findings and "_grouped_mm" in findings.notes[0]


def test_an_integer_times_a_float_is_widened_too(torch):
    waves = lambda: (torch.arange(1000, 1016) * 0.1).sin()
    testing.assert_same(waves, lambda: jnp.sin(jnp.arange(1000, 1016) / 10))
