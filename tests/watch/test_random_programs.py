"""Outputs, gradients and all six tensors of random programs. FP8DEBUG_PROGRAMS=500 runs more."""

import os
import re

import jax
import numpy as np
import pytest
from devices import exact_jit, make_mesh
from reference import TENSORS, mxfp8
from watch import programs

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
QUICK, COUNT = 6, int(os.environ.get("FP8DEBUG_PROGRAMS", 24))
# A zero tangent's product in a branch; two rules on one input; a shard_map hoisted out of a scan;
# a gradient for each example, on shards of the examples.
RARE = [140, 247, 262, 497]
SEEDS = [pytest.param(i, marks=[pytest.mark.slow] * (i >= QUICK)) for i in {*range(COUNT), *RARE}]
OPERANDS = ("activation", "weight", "gradient")


def by_value_and_grad(loss, config, *args):
    (value, grads), snapshot = fd.value_and_grad(exact_jit(loss), config)(*args)
    return value, grads, snapshot.records()


def by_instrument(loss, config, *args):
    records = []
    value, grads = exact_jit(jax.value_and_grad(fd.instrument(loss, config, records.extend)))(*args)
    jax.effects_barrier()
    return value, grads, records


def by_whole_step(loss, config, *args):
    def step(params, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        return jax.tree.map(lambda w, g: w - g, params, grads), value, grads

    (_, value, grads), snapshot = fd.collect(exact_jit(step), config)(*args)
    return value, grads, snapshot.records()


def differentiable_program(rng, may_freeze):
    """JAX itself refuses some nests of a custom VJP in a custom JVP."""
    program = programs.generate(rng, may_freeze)
    if re.search("custom_jvp.*vjp", repr(program)):
        params = programs.stored(program, programs.initial(program, np.random.default_rng(0)))
        x, flags = np.ones((programs.ROWS, programs.WIDTH), np.float32), np.ones(2, bool)
        try:
            jax.eval_shape(jax.grad(lambda *args: program(*args).sum(), (0, 1)), params, x, flags)
        except TypeError as error:
            assert "forward-mode" in str(error)
            return differentiable_program(rng, may_freeze)
    return program


@pytest.mark.filterwarnings("ignore:Cannot give")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_agrees_with_its_oracle(seed):
    rng = np.random.default_rng(seed)
    way = [by_value_and_grad, by_instrument, by_whole_step][seed % 3]
    # A train step has no backward pass for a frozen first layer, so a gain is trained before it.
    has_gain, is_quantized = rng.random() < 0.5, bool(seed % 2)
    program = differentiable_program(rng, may_freeze=has_gain or way is not by_whole_step)
    matrices, flags = programs.initial(program, rng), rng.random(2) < 0.5
    x, target = (programs.coarse(rng, (programs.ROWS, programs.WIDTH), 1 / 16) for _ in range(2))

    taps, wanted = programs.Taps(is_quantized, flags), jax.tree.map(np.zeros_like, matrices)
    y, backward = program.oracle(matrices, wanted, x, taps, ())
    backward(target)

    def loss(params, x, target, flags):
        return (program(params, x * params["gain"] if has_gain else x, flags) * target).sum()

    params = programs.stored(program, matrices) | {"gain": np.ones((), np.float32)}
    mesh = make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    is_narrow = "bfloat16" in repr(program)
    spec = [None, jax.P("x"), jax.P() if is_narrow else jax.P(None, "x")][rng.integers(3)]
    given = x.astype(np.float32)
    given = given if spec is None else jax.device_put(given, jax.NamedSharding(mesh, spec))
    rules = [fd.Watch(["cur_amax", "l1_norm"], tensors=TENSORS), fd.Watch("mxfp8_mse")]
    config = fd.Config(*rules, *[fd.Quantize("mxfp8")] * is_quantized, strict=True)
    value, grads, records = way(loss, config, params, given, target.astype(np.float32), flags)

    rtol = 1e-2 if is_narrow else 1e-4
    about = f"{way.__name__} {program}"
    assert value == pytest.approx((y * target).sum(), abs=rtol * np.linalg.norm(y)), about
    for name, want in programs.stored(program, wanted).items():
        error = np.linalg.norm(np.asarray(grads[name]) - want)
        assert error <= rtol * np.linalg.norm(want), (name, about)
    assert sorted((r.layer, r.tensor) for r in records) == sorted(taps.seen), about
    for record in records:
        if record.unavailable:  # The program lacks this GEMM, and does not keep its operands.
            is_step, is_frozen = way is by_whole_step, not wanted[record.layer[:2]].any()
            has_rule = "vjp" in about or "jvp" in about
            may_lack = {
                "wgrad": is_frozen and (is_step or has_rule),
                "dgrad": is_step and not has_gain,
            }
            assert may_lack[record.tensor], (record, about)
            continue
        want = np.concatenate(taps.seen[record.layer, record.tensor])
        stats = {"cur_amax": np.abs(want).max(), "l1_norm": np.abs(want).sum()}
        assert record.count == want.size, (record, about)
        assert {k: record.stats[k] for k in stats} == pytest.approx(stats, rtol), (record, about)
        if record.tensor in OPERANDS:
            mse = np.mean((mxfp8(want) - want) ** 2)
            assert record.stats["mxfp8_mse"] == pytest.approx(mse, 3 * rtol), (record, about)
