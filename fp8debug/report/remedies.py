"""What to try. Code stands between backticks, as in Markdown, and is ready to paste.

A recipe is advised only where it was measured to help, since what cures a tensor's underflow or
clipping can make training worse. Which layers to widen comes from their shares of the gradient's
error. tests/report/test_obeying.py obeys each kind of advice on precision. No remedy may be in
force already.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

from fp8debug.report import limits
from fp8debug.report.limits import Use, use_of
from fp8debug.report.timeline import Series, site_of

FOR_ATTENTION = (
    "Normalise queries and keys, or cap the scores. If the softmax gets them in 16 bits, compute "
    "them in float32."
)
_PASS_ON = "Check that each step's `snapshot.scaling` is passed to the next. If it is, "
FOR_LOST_UPDATE = "Store and update the weights in float32, and cast them only where they are used."
_PLAN = (
    "`fd.plan(train_step, state, batches=..., recipes=..., max_bits=..., training=True)` chooses "
    "what to widen within a budget."
)


def _rule(recipe: str | None, layers: Sequence[Series]) -> str:
    names = dict.fromkeys(site_of(each.layer).removeprefix(each.prefix) for each in layers)
    pattern = "|".join("^{}$".format(re.sub(r"[.^$*+?{}\[\]\\|()]", r"\\\g<0>", n)) for n in names)
    fence = "`" * (1 + max(map(len, re.findall("`+", pattern)), default=0))
    return f"{fence}fd.Quantize({recipe!r}, layers={pattern!r}){fence}"


def _for_a_stale_scale(series: Series, use: Use) -> str:
    if use.recipe == "program":
        return (
            "Check that the model's scale and amax history are updated at every step, and restored "
            "with the checkpoint. If they are, use current scaling."
        )
    current = _rule("fp8_current_scaling", [series])
    return f"{_PASS_ON}take the scale from the tensor itself with {current}."


def _any_of(options: Sequence[str]) -> str:
    text = "; or ".join(options)
    return f"{text[0].upper()}{text[1:]}."


def _for_a_what_if(use: Use) -> str:
    return f"Nothing yet, as this tensor does not use {use}. `fd.plan` measures if it could."


def for_a_past_recipe(latest: Series, since: str) -> str:
    now = f"uses {use_of(latest, None)}" if latest.quantized else "is not quantized"
    return f"The recipe has changed: from {since}, the tensor {now}. See if that has cured it."


def for_nonfinite(series: Series, is_float16: bool) -> str:
    replay = "`fd.find_nonfinite(train_step, *args)`. It names the operation that made it"
    if series.tensor == "weight":
        return f"A weight gets this from an update, so replay the step before with {replay}."
    scale = " In float16, check that the loss scale falls after an overflow."
    scale = scale if is_float16 and series.is_backward else ""
    return f"Replay that step with {replay}, or the input that brought it in.{scale}"


def for_growth(series: Series) -> str:
    text = (
        "The run may be diverging. Look at that step's batch, lower the learning rate, clip "
        "gradients or add a normalisation before this layer."
    )
    if series.quantized:
        text += (
            " To see if precision is the cause, run it again in high precision and compare the "
            "two with `fp8debug diff`."
        )
    return text


def for_zeros(series: Series, is_float16: bool) -> str:
    if not series.is_backward:
        return (
            "Look at what feeds it: a gate, mask or ReLU that is always shut, or weights that are "
            "all zero. Of layers that multiply each other, at most one may start at zero."
        )
    look = "look between this layer and the loss for dead or saturated units, or a factor of zero"
    return _any_of(["raise the loss scale", look] if is_float16 else [look])


def for_clipping(series: Series, use: Use) -> str:
    if not use.is_real:
        return _for_a_what_if(use)
    if use.may_lag:
        return _for_a_stale_scale(series, use)
    if use.bits == 16:
        lower = "lower the loss scale" if series.is_backward else "scale this tensor down"
        found = _any_of([lower, "use bfloat16"] if use.format == "fp16" else [lower])
        return f"{found} `fd.check_range` finds the first operation to overflow."
    return ""


def for_slack(series: Series, use: Use) -> str:
    return _for_a_stale_scale(series, use) if use.is_real else _for_a_what_if(use)


def for_underflow(series: Series, use: Use) -> str:
    if not use.is_real:
        return _for_a_what_if(use)
    if use.bits == 16:
        higher = "raise the loss scale" if series.is_backward else "scale this tensor up"
        return _any_of([higher, "use bfloat16"] if use.format == "fp16" else [higher])
    return "Check that the scale is updated at every step." * use.may_lag


def for_outliers(is_named: bool) -> str:
    text = "Look at what feeds it: a norm's gain, a gated MLP, missing weight decay."
    return text if is_named else f"{text} Watch `top_channel` to name the channel."


def for_noise(use: Use, unwatched: Sequence[str]) -> str:
    if not use.is_real:
        return _for_a_what_if(use)
    stats = " and ".join(f"`{stat}`" for stat in unwatched)
    return f"Watch {stats} to see which end is lost." * bool(unwatched)


def unmeasured(use: Use, is_training: bool) -> str:
    """For a fault of a recipe in use, in a run that did not log the gradient's error."""
    if use.recipe == "program":
        return (
            "To see if it does harm, run again without the model's casts, and compare the two with "
            "`fp8debug diff`."
        )
    if is_training:
        return f"To see if it harms training, watch `gradient_error`. {_PLAN}"
    return "To see if it does harm, use `fd.sensitivity`. `fd.plan` chooses the layers to widen."


def most_of(shares: Mapping[Series, float]) -> list[Series]:
    """The first few of these layers, the largest first, that hold much of the gradient's error."""
    before = itertools.accumulate(shares.values(), initial=0)
    needed = (s for s, held in zip(shares, before, strict=False) if held < limits.ADVISED_SHARE)
    needed = (series for series in needed if shares[series])
    return [*itertools.islice(needed, limits.MOST_ADVISED)]


def by_share(series: Series, shares: Mapping[Series, float], what_if: str | None = None) -> str:
    """For a fault of `series`, from each layer's share of the gradient's error."""
    worst = [each for each in most_of(shares) if each.prefix == series.prefix]
    if not worst:
        return _PLAN
    bits = max(use_of(each, what_if).bits for each in worst)
    is_narrow = 0 < bits < 8 and (what_if or all(each.quantized for each in worst))
    which = "this layer" if [s.layer for s in worst] == [series.layer] else "what matters most"
    held = f"{sum(shares[each] for each in worst):.0f}% of the gradient's error"
    widen = f"widen {which}, with {held}: {_rule('mxfp8' if is_narrow else None, worst)}."
    return f"{f'If you adopt {what_if}, {widen}' if what_if else _any_of([widen[:-1]])} {_PLAN}"
