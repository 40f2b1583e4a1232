"""What to try. Code stands between backticks, and is ready to paste."""

import re

from fp8debug.report.limits import Use
from fp8debug.report.timeline import Series

FOR_GROWTH = (
    "The run may be diverging. Lower the learning rate, clip gradients or add a normalisation "
    "before this layer. To see if precision is the cause, run it again without `fd.Quantize` and "
    "compare the two with `fp8debug diff`."
)
FOR_VANISHING = (
    "If the backward pass is in float16, raise the loss scale. Otherwise look between this layer "
    "and the loss for a gradient that underflows, or for dead or saturated units."
)


def _rule(recipe: str | None, series: Series) -> str:
    pattern = re.sub(r"[.^$*+?{}\[\]\\|()]", r"\\\g<0>", series.layer)
    return f"`fd.Quantize({recipe!r}, layers={f'^{pattern}$'!r})`"


def _spare(series: Series) -> str:
    return f"keep this layer in high precision with {_rule(None, series)}"


def for_nonfinite(series: Series) -> str:
    if series.tensor == "weight":
        return (
            "A weight gets this from an update, so replay the step before with "
            "`fd.find_nonfinite(train_step, *args)`. It names the operation that made it."
        )
    return (
        "Replay that step with `fd.find_nonfinite(train_step, *args)`. It names the operation "
        "that made it, or the input that brought it in."
    )


def for_clipping(series: Series, use: Use) -> str:
    if use.recipe == "fp8_delayed_scaling":
        return (
            "Check that each step's `snapshot.scaling` is passed to the next. If it is, leave "
            "headroom with `fd.recipe('fp8_delayed_scaling', margin=2)`, or take the scale from "
            f"the tensor itself with {_rule('fp8_current_scaling', series)}."
        )
    if use.may_lag:
        return (
            "Check that the model's scale and amax history are updated at every step, and restored "
            "with the checkpoint. If they are, give the scale a margin, or use current scaling."
        )
    if use.bits == 16:
        first = "Lower the loss scale" if series.tensor == "gradient" else "Scale this tensor down"
        return f"{first}, or use bfloat16. `fd.check_range` finds the first operation to overflow."
    return f"Round the block scales up, use smaller blocks, or {_spare(series)}."


def for_slack(use: Use) -> str:
    if use.recipe == "program":
        return "Check that the model updates its scale at every step, and shorten its amax history."
    return (
        "Check that each step's `snapshot.scaling` is passed to the next. If it is, let the scale "
        "forget sooner with `fd.recipe('fp8_delayed_scaling', amax_history_len=16)`, or use "
        "`fp8_current_scaling`."
    )


def for_underflow(series: Series, use: Use, better: tuple[float, Use] | None) -> str:
    """`better` is a recipe that was seen to lose less of the same tensor, and its percentage."""
    is_gradient = series.tensor == "gradient"
    if use.bits == 16:
        return (
            f"{'Raise the loss scale' if is_gradient else 'Scale this tensor up'}, or use bfloat16."
        )
    options = []
    if use.may_lag:
        options.append("check that the scale is updated at every step")
    if better:
        share, other = better
        how = f": {_rule(other.recipe, series)}" if use.recipe != "program" else ""
        options.append(f"use {other}, which loses {share:.2g}% of the same values{how}")
    elif use.bits == 8 and not use.is_blocked:
        options.append("give each block its own scale, as `mxfp8` does")
    elif use.bits < 8:
        options.append(f"use 8 bits here with {_rule('mxfp8', series)}")
    if is_gradient and use.format.startswith("e4m3"):
        options.append("give gradients the wider range of e5m2 with `format='hybrid'`")
    options.append(
        "keep this layer in high precision" if use.recipe == "program" else _spare(series)
    )
    text = "; or ".join(options)
    return f"{text[0].upper()}{text[1:]}."


def for_outliers(series: Series, use: Use, is_named: bool) -> str:
    contain = (
        "" if use.is_blocked else f"confine it to its block with {_rule('mxfp8', series)}, or "
    )
    name = "" if is_named else " Watch `top_channel` and `top_channel_ratio` to name the channel."
    return (
        "Look at what feeds it: a norm's gain, a gated MLP, missing weight decay. An outlier sets "
        f"the scale for its neighbours, so meanwhile {contain}{_spare(series)}.{name}"
    )


def for_noise(series: Series) -> str:
    return f"Watch `underflows%` and `overflows%` to see which end is lost, or {_spare(series)}."
