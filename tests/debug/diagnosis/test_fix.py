"""`fix` gives what the cure promised, against float64 NumPy, wherever the function is used."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from debug.diagnosis.lines import error
from devices import exact_jit, make_mesh
from flax import nnx
from reference import normal

import fp8debug as fd

bf16, f16, f32, fp8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn


def normalize(x):
    mean = x.mean(0)
    variance = (x * x).mean(0) - mean * mean
    return (x - mean) / jnp.sqrt(jnp.maximum(variance, 0) + 1e-5)


def normalized(x):
    x = np.float64(x)
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)


def shifted(seed, *shape, spread=0.6):
    return jnp.asarray(5 + normal(seed, *shape, scale=spread), bf16)


@pytest.fixture(scope="module")
def found():
    return fd.diagnose(normalize, shifted(0, 256, 32))


def test_the_figures_of_a_cure_are_those_of_the_fixed_function(found):
    x, cure = shifted(0, 256, 32), found[0].cure
    fixed = fd.fix(normalize, found)(x)
    assert fixed.dtype == bf16
    assert cure.before == pytest.approx(error(exact_jit(normalize)(x), normalized(x)), rel=0.02)
    assert cure.after == pytest.approx(error(fixed, normalized(x)), rel=0.02)
    assert cure.after < 0.01 < 0.1 < cure.before
    assert f"> {found[0].code}" in str(found) and "mean" in found[0].code


def test_a_cure_holds_for_other_shapes_and_under_transforms(found):
    fixed, x = fd.fix(normalize, found), shifted(1, 3, 64, 8)
    assert error(jax.jit(jax.vmap(fixed))(x), [*map(normalized, x)]) < 0.01
    weights = normal(2, 64, 8)
    gradient = lambda fn, x: jax.jit(jax.grad(lambda x: (fn(x) * weights).sum()))(x)
    exact = gradient(normalize, x[0].astype(f32))
    assert error(gradient(fixed, x[0]), exact) < 0.02 < error(gradient(normalize, x[0]), exact)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_cure_keeps_shardings(found, kind):
    mesh = make_mesh((2,), ("rows",), (kind,))
    x = jax.device_put(shifted(1, 64, 8), jax.NamedSharding(mesh, jax.P("rows")))
    fixed = fd.fix(normalize, found)
    with jax.set_mesh(mesh):
        got = jax.jit(fixed)(x)
        each = jax.jit(jax.shard_map(fixed, in_specs=jax.P("rows"), out_specs=jax.P("rows")))(x)
    assert got.sharding.is_equivalent_to(x.sharding, 2) and error(got, normalized(x)) < 0.01
    assert error(each, np.concatenate([*map(normalized, np.split(np.asarray(x), 2))])) < 0.01


def test_a_loop_carries_its_sum_wide_and_nothing_else():
    def total(rows):
        return jax.lax.scan(lambda sum, row: (sum + row, None), jnp.zeros(8, bf16), rows)[0]

    rows = (1 + normal(0, 1000, 8, scale=0.1)).astype(bf16)
    fixed = fd.fix(total, fd.diagnose(total, rows))
    assert error(fixed(rows), np.float64(rows).sum(0)) < 0.004
    assert "f32[1000,8]" not in str(jax.make_jaxpr(fixed)(rows))


@pytest.mark.slow
def test_a_fault_of_the_backward_pass_is_cured_in_the_loss():
    def loss(params, ids):
        rows = params["table"].astype(bf16)[ids]
        return (rows @ params["out"].astype(bf16)).astype(f32).mean()

    params = {"table": jnp.asarray(normal(0, 2, 8)), "out": normal(1, 8, 4)}
    ids = np.arange(4000) % 2
    found = fd.diagnose(loss, params, ids)
    exact = np.tile(np.float64(params["out"].astype(bf16)).mean(1) / 2, (2, 1))
    assert error(jax.grad(loss)(params, ids)["table"], exact) > 0.5
    assert error(jax.grad(fd.fix(loss, found))(params, ids)["table"], exact) < 0.01
    assert "matmul" not in found[0].cure.change


def test_an_overflow_of_float16_is_cured():
    def norm(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True)) + (x * x * 0).sum()

    x = jnp.asarray(normal(0, 4, 32, scale=300), f16)
    found, exact = fd.diagnose(norm, x), np.float64(x)
    assert found[0].kind == "nonfinite" and "from NaN or Inf to" in str(found[0].cure)
    assert error(fd.fix(norm, found)(x), exact / np.sqrt((exact**2).mean(-1, keepdims=True))) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("size", [2000, 1e-4])
def test_a_scale_that_fits_keeps_the_matmul_in_fp8(size):
    def linear(w, x):
        cast = lambda x: jnp.clip(x, -448, 448).astype(fp8)
        return jnp.dot(cast(x), cast(w), preferred_element_type=f32)

    w, x = normal(0, 64, 16), normal(1, 32, 64, scale=size)
    found = fd.diagnose(linear, w, x)
    fixed = fd.fix(linear, found)
    assert "Scale the tensor" in found[0].cure.change
    assert error(fixed(w, 3 * x), 3 * np.float64(x) @ np.float64(w)) < 0.05
    (product,) = (e for e in jax.make_jaxpr(fixed)(w, x).eqns if e.primitive.name == "dot_general")
    assert {atom.aval.dtype for atom in product.invars} == {jnp.dtype(fp8)}


@pytest.mark.slow
def test_a_cast_that_no_scale_can_fit_is_dropped():
    def linear(w, x):
        scale = abs(x).max() / 127
        return (jnp.round(x / scale).astype(jnp.int8) * scale) @ w

    w, x = normal(0, 64, 16), normal(1, 32, 64)
    w[0], x[:, 0] = 0, 1000
    found = fd.diagnose(linear, w, x)
    assert "Drop the cast" in found[0].cure.change
    assert error(fd.fix(linear, found)(w, x), np.float64(x) @ np.float64(w)) < 1e-5


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(32, dtype=bf16, bias_init=nn.initializers.constant(6), name="proj")(x)
        norm = nn.BatchNorm(False, dtype=bf16, force_float32_reductions=False, name="norm")
        return nn.Dense(8, dtype=bf16, name="head")(nn.relu(norm(x)))


@pytest.mark.slow
def test_a_fault_inside_flax_names_the_module_and_is_cured_there():
    x = normal(0, 128, 32)
    variables = jax.jit(Net().init)(jax.random.key(0), x)
    apply = lambda variables, x: Net().apply(variables, x, mutable="batch_stats")[0]
    (found,) = fd.diagnose(apply, variables, x)
    p = jax.tree.map(np.float64, variables["params"])
    exact = np.maximum(normalized(np.float64(x) @ p["proj"]["kernel"]), 0) @ p["head"]["kernel"]
    assert found.layer == "norm" and "norm(x)" in found.code
    assert (
        error(fd.fix(apply, found)(variables, x), exact) < 0.02 < error(apply(variables, x), exact)
    )


def test_state_comes_with_the_change_to_make_and_is_never_passed_over():
    def step(w, x):
        return (w - 1e-4 * x.mean(0)).astype(bf16), normalize(x)

    w, x = jnp.ones(32, bf16), shifted(0, 256, 32)
    found = fd.diagnose(step, w, x)
    (lost,) = (finding for finding in found if finding.kind == "lost_update")
    assert lost.cure.needs_edit and (lost.cure.before, lost.cure.after) == (1, 0)
    assert (
        f"Pass args[0] as .astype(jnp.float32), and drop the cast at {__file__}" in lost.cure.change
    )
    with pytest.warns(UserWarning, match=r"Pass args\[0\] as"):
        new, y = fd.fix(step, found)(w, x)
    assert new.dtype == bf16 and error(y, normalized(x)) < 0.01
    with pytest.raises(ValueError, match=r"(?s)No rewrite cures.*Pass args\[0\] as"):
        fd.fix(step, lost)


def test_float32_weights_that_pass_through_16_bits_are_cured_by_a_rewrite():
    step = lambda w, g: optax.apply_updates(w.astype(bf16), -1e-4 * g).astype(f32)
    w = jnp.ones(64)
    np.testing.assert_allclose(fd.fix(step, fd.diagnose(step, w, w))(w, w), 1 - 1e-4, rtol=1e-6)


def test_what_a_fixed_function_writes_to_a_module_is_kept():
    def step(counter, x):
        counter[...] += 1
        return normalize(x)

    counter, x = nnx.Variable(jnp.zeros((), jnp.int32)), shifted(0, 256, 32)
    fd.fix(step, fd.diagnose(step, counter, x))(counter, x)
    assert counter[...] == 1


def test_the_wrong_function_or_the_wrong_findings_are_refused(found):
    with pytest.raises(ValueError, match="does not run what the cure"):
        fd.fix(jnp.exp, found)(jnp.ones(3, bf16))
    with pytest.raises(TypeError, match="diagnose returned"):
        fd.fix(normalize, "rounding")
    assert fd.fix(jnp.negative, [])(jnp.ones(())) == -1


def test_a_python_number_is_restored_with_its_line():
    wave = jax.jit(lambda t: jnp.sin(t.astype(bf16) * 0.7371))
    t = np.arange(1000, 1256, dtype=f32)
    wave(t)  # JAX now holds a trace in which the number is rounded.
    found = fd.diagnose(wave, t)
    true = error(fd.fix(wave, found)(t), np.sin(np.float64(t) * 0.7371))
    assert true < 0.01 and found[0].cure.after == pytest.approx(true, rel=0.05)


def test_an_epsilon_that_float16_loses_is_cured():
    unit = lambda x: x / jnp.sqrt((x * x).sum() + 1e-12)
    zeros = jnp.zeros(8, f16)
    assert not fd.fix(unit, fd.diagnose(unit, zeros))(zeros).any()


def test_a_cure_reaches_branches_and_layers_that_were_not_diagnosed():
    class Wave(nn.Module):
        def __call__(self, t, is_sine):
            angles = t.astype(bf16)
            return jnp.sin(angles) if is_sine else jnp.cos(angles)

    def waves(t, kinds=(True,)):
        return [Wave(name=f"wave{i}").apply({}, t, kind) for i, kind in enumerate(kinds)]

    t = np.arange(4000, 4064, dtype=f32)
    fixed = fd.fix(waves, fd.diagnose(waves, t))
    assert error(fixed(t, (False, True)), [np.cos(t), np.sin(t)]) < 0.01


def test_a_cure_reaches_a_custom_derivative():
    def forward(x):
        scale = jax.lax.rsqrt((x * x).mean())
        return x * scale, (x * scale, scale)

    norm = jax.custom_vjp(lambda x: forward(x)[0])
    norm.defvjp(forward, lambda kept, g: (kept[1] * (g - kept[0] * (g * kept[0]).mean()),))
    x, weights = jnp.asarray(normal(0, 16, scale=300), f16), normal(1, 16)
    gradient = lambda fn, x: jax.jit(jax.grad(lambda x: (fn(x) * weights).sum()))(x)
    fixed = fd.fix(norm, fd.diagnose(norm, x))
    assert error(gradient(fixed, x), gradient(norm, x.astype(f32))) < 0.01


@pytest.mark.slow
def test_cures_of_one_cast_agree_with_each_other():
    def product(x, w):
        x = x.astype(fp8)
        w = w.astype(fp8)
        return jnp.dot(x, w, preferred_element_type=f32)

    x, w = normal(0, 16, 32, scale=300), normal(1, 32, 32, scale=1e-3)
    found = fd.diagnose(product, x, w)
    true = error(fd.fix(product, found[::-1])(x, w), np.float64(x) @ w)
    assert [each.cure.after for each in found] == pytest.approx([true] * 3, rel=0.05)
    assert true < 0.05 and all("Scale" in each.cure.change for each in found)


def test_a_scale_that_already_fits_is_no_cure():
    def restored(x):
        scale = abs(x).max() / 127
        return jnp.round(x / scale).astype(jnp.int8) * scale

    x = jnp.asarray(normal(0, 32, 16)).at[0, 0].set(1000)
    assert error(fd.fix(restored, fd.diagnose(restored, x))(x)[1:], x[1:]) < 0.01


def test_a_jit_may_reshard_its_result(found):
    mesh = make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
    x = jax.device_put(shifted(1, 64, 8), jax.NamedSharding(mesh, jax.P("rows")))
    columns = jax.NamedSharding(mesh, jax.P(None, "rows"))
    with jax.set_mesh(mesh):
        got = fd.fix(jax.jit(normalize, out_shardings=columns), found)(x)
    assert got.sharding == columns and error(got, normalized(x)) < 0.01
