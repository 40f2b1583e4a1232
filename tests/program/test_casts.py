"""The one recognizer of casts, as `diagnose` and the audit of a model's own casts use it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax import lax
from reference import cast, normal

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
E4M3, X = jnp.float8_e4m3fn, normal(0, 4, 32)


def on_shards(fn):
    mesh = make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))


def by_rows(fn):
    return lambda x: lax.map(fn, x)


def clipped(x):
    return jnp.clip(x, -448, 448)


def narrowed(x):
    return x.astype(E4M3).astype(jnp.float32)


def found(fn, *args):
    return [(each.kind, each.size) for each in fd.diagnose(fn, *args)]


@pytest.mark.parametrize("container", [on_shards, by_rows])
def test_a_clip_is_the_casts_from_outside_a_container(container):
    x = 1000 * X
    error = np.linalg.norm(x - x.clip(-448, 448)) / np.linalg.norm(x)
    overflow = [("overflow", pytest.approx(error, rel=1e-4))]
    assert found(lambda x: container(narrowed)(clipped(x)), x) == overflow


@pytest.mark.parametrize("container", [on_shards, by_rows])
def test_a_rounding_is_the_casts_from_inside_a_container(container):
    ((kind, _),) = found(lambda x: container(jnp.round)(x).astype(jnp.int8), 0.3 * X)
    assert kind == "underflow"


def test_a_delayed_scale_is_warmed_up_from_outside_a_shard_map():
    def step(state, x):
        y = on_shards(lambda x: narrowed(clipped(x)))(x / state["scale"]) * state["scale"]
        return {"scale": abs(x).max() / 448}, y

    assert found(step, {"scale": jnp.float32(1)}, 1000 * X) == []


def test_a_single_number_is_not_taken_for_its_bound():
    fn = lambda x: narrowed(clipped(x))
    assert found(fn, jnp.float32(256)) == []
    assert found(fn, jnp.float32(4480)) == [("overflow", pytest.approx(0.9))]


def test_a_relu_ahead_of_a_cast_with_no_scale_is_the_models():
    watched = fd.collect(
        lambda w, x: narrowed(jnp.maximum(x, 0)) @ w,
        fd.Watch(["mse", "overflows%"], tensors="activation"),
    )
    (record,), x = watched(normal(1, 32, 4), X)[1].records(), np.maximum(X, 0)
    mse = np.mean((cast(x, E4M3) - x) ** 2)
    assert record.stats == pytest.approx({"mse": mse, "overflows%": 0}, rel=1e-4)


def test_a_deep_stream_that_stays_in_codes_is_followed():
    """Were each cast to recognize the earlier ones again, this would overflow the stack."""

    def model(weights, codes):
        for w in weights:
            x = codes.astype(jnp.float32)
            codes = (x + x @ w).astype(E4M3)
        return codes

    assert len(fd.sites(model, [np.eye(4, dtype=np.float32)] * 250, np.ones((2, 4), E4M3))) == 250
