"""Each kind of advice on precision is obeyed, and the loss gap to float32 must shrink."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import normal
from runs.made import findings

import fp8debug as fd

pytestmark = pytest.mark.slow
STEPS, TEACHER = 120, normal(9, 32, 32) / 6
PARAMS = {"wide": normal(0, 32, 32) / 6, "head": normal(1, 32, 32) / 6}


def run(
    rules, watch, *, dtypes=("f4", "f4"), gain=lambda step: 1, scale=1, is_passed=True, rate=1e-2
):
    """The late loss and the findings.

    The weights are stored and used in `dtypes`. `gain` scales the head's input, `scale` the loss.
    """
    config = fd.Config(*rules, fd.Watch(watch, freq=10))
    optimizer = optax.adam(rate, eps=1e-20)

    def loss(params, x, target, gain):
        wide, head = (params[name].astype(dtypes[1]).astype("f4") for name in ("wide", "head"))
        y = (x + 0.1 * jnp.tanh(x @ wide)) * gain @ head / gain
        return scale * jnp.square(y - target).mean()

    def update(params, moments, grads):
        updates, moments = optimizer.update(jax.tree.map(jnp.float32, grads), moments)
        return optax.apply_updates(params, updates), moments

    def train_step(params, moments, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        return *update(params, moments, grads), value

    params, moments = jax.tree.map(lambda w: w.astype(dtypes[0]), PARAMS), optimizer.init(PARAMS)
    scaling = fd.init_scaling(loss, config, params, TEACHER, TEACHER, 1.0)
    whole, apart = fd.collect(jax.jit(train_step), config), fd.value_and_grad(jax.jit(loss), config)
    losses, records, updated = [], [], jax.jit(update)
    for step in range(STEPS):
        batch = (x := normal(100 + step, 32, 32)), x @ TEACHER, np.float32(gain(step))
        if scaling:
            (value, grads), snapshot = apart(params, *batch, step=step, scaling=scaling)
            params, moments = updated(params, moments, grads)
            scaling = snapshot.scaling if is_passed else scaling
        else:
            (params, moments, value), snapshot = whole(params, moments, *batch, step=step)
        losses.append(value / scale)
        records += snapshot.records()
    return float(np.mean(losses[-20:])), findings(records)


def obeying(rules, **changes):
    return run(rules, ["cur_amax"], **changes)[0]


@functools.cache
def exact(rate=1e-2):
    return obeying([], rate=rate)


def rule_in(finding):
    return eval(re.search(r"`(fd\.Quantize.*?)`", finding.remedy)[1], {"fd": fd})


def halves(before, after, rate=1e-2):
    return before > 1.5 * exact(rate) and after - exact(rate) < (before - exact(rate)) / 2


RANGE = ["cur_amax", "underflows%", "overflows%", "sqnr_db"]
DELAYED = fd.Quantize("fp8_delayed_scaling")


def test_widening_the_layers_that_hold_the_error():
    narrow = fd.Quantize("mxfp4")
    before, (found, *_) = run([narrow], ["gradient_error"])
    assert found.kind in ("gradient_error", "error_growth") and rule_in(found).layers == "^head$"
    assert halves(before, obeying([narrow, rule_in(found)]))


def test_passing_the_delayed_scales_on():
    before, (found, *_) = run([DELAYED], RANGE, scale=1e-4, is_passed=False)
    assert "snapshot.scaling" in found.remedy
    assert halves(before, obeying([DELAYED], scale=1e-4))


def test_current_scaling_for_a_scale_that_remembers_a_spike():
    spike = lambda step: 1e7 if step == 10 else 1
    before, (found, *_) = run([DELAYED], RANGE, gain=spike)
    assert found.kind == "stale_scale"
    assert halves(before, obeying([DELAYED, rule_in(found)], gain=spike))


@functools.cache
def unscaled_float16():
    return obeying([fd.Quantize("fp16")])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"scale": 1e-5}, "Raise the loss scale"),
        ({"scale": 1e10}, "Lower the loss scale"),
        ({"gain": lambda step: 1e-8, "scale": 1e-4}, "Scale this tensor up"),
        ({"gain": lambda step: 1e6, "scale": 1e6}, "Scale this tensor down"),
    ],
)
def test_a_scale_and_bfloat16(changes, words):
    before, found = run([fd.Quantize("fp16")], RANGE, **changes)
    assert any(f"{words}; or use bfloat16" in each.remedy for each in found)
    before = np.nan_to_num(before, nan=np.inf)
    assert halves(before, unscaled_float16())
    assert halves(before, obeying([fd.Quantize("bf16")], **changes))


def test_float32_weights_for_updates_that_are_lost():
    before, (found, *_) = run([], ["lost_update%"], dtypes=[jnp.bfloat16] * 2, rate=3e-4)
    assert found.kind == "lost_update" and "float32" in found.remedy
    after = obeying([], dtypes=("f4", jnp.bfloat16), rate=3e-4)
    assert abs(after - exact(3e-4)) < (before - exact(3e-4)) / 10
