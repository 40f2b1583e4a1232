"""What to try. Code stands between backticks, as in Markdown, and is ready to paste.

No remedy may be in force already. Records name their recipe but not its options, so an option is
advised by its direction ("a larger margin") and never by a value.
"""

import dataclasses
import re
from collections.abc import Sequence

from fp8debug.report.limits import Use, use_of
from fp8debug.report.timeline import Series, site_of

FOR_ATTENTION = (
    "Normalise queries and keys, or cap the scores. If the softmax gets them in 16 bits, compute "
    "them in float32."
)
_PASS_ON = "Check that each step's `snapshot.scaling` is passed to the next. If it is, "


def _rule(recipe: str, series: Series) -> str:
    """`recipe` is Python source."""
    name = site_of(series.layer).removeprefix(series.prefix)
    pattern = re.sub(r"[.^$*+?{}\[\]\\|()]", r"\\\g<0>", name)
    fence = "`" * (1 + max(map(len, re.findall("`+", pattern)), default=0))
    return f"{fence}fd.Quantize({recipe}, layers={f'^{pattern}$'!r}){fence}"


def _using(words: str, recipe: str | None, series: Series, format: str = "") -> str:
    """With the rule that does it, unless the model quantizes itself and takes no such rule."""
    if use_of(series, None).recipe == "program":
        return words
    formats = {series.tensor: format}
    source = f"fd.recipe({recipe!r}, format={formats!r})" if format else repr(recipe)
    return f"{words} with {_rule(source, series)}"


def _spare(series: Series) -> str:
    return _using("keep this layer in high precision", None, series)


def _any_of(options: Sequence[str]) -> str:
    text = "; or ".join(options)
    return f"{text[0].upper()}{text[1:]}."


def _for_a_what_if(use: Use, instead: str = "") -> str:
    adopt = f"If you adopt it, leave the layer out{instead}."
    return f"Nothing yet, as this tensor does not use {use}. {adopt}"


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
    if use.recipe == "fp8_delayed_scaling":
        current = _using("take the scale from the tensor itself", "fp8_current_scaling", series)
        return f"{_PASS_ON}leave headroom with a larger `margin` in `fd.recipe`, or {current}."
    if use.may_lag:
        return (
            "Check that the model's scale and amax history are updated at every step, and restored "
            "with the checkpoint. If they are, give the scale more margin, or use current scaling."
        )
    if use.bits == 16:
        lower = "lower the loss scale" if series.is_backward else "scale this tensor down"
        found = _any_of([lower, "use bfloat16"] if use.format == "fp16" else [lower])
        return f"{found} `fd.check_range` finds the first operation to overflow."
    # MXFP8 clips only where its scales round down.
    up = ["round the block scales up with `scale_rounding='up'`"] if use.recipe == "mxfp8" else []
    return _any_of([*up, _spare(series)])


def for_slack(series: Series, use: Use) -> str:
    if not use.is_real:
        return _for_a_what_if(use)
    if use.recipe == "program":
        return "Check that the model updates its scale at every step, and shorten its amax history."
    current = _using("take the scale from the tensor itself", "fp8_current_scaling", series)
    return f"{_PASS_ON}let the scale forget sooner with a shorter `amax_history_len`, or {current}."


def for_underflow(series: Series, use: Use, better: tuple[float, Use] | None) -> str:
    """`better` is a recipe that was seen to lose less of the same tensor, and its percentage."""
    seen = better and f"use {better[1]}, which loses {better[0]:.2g}% of the same values"
    if not use.is_real:
        return _for_a_what_if(use, f", or {seen}" if seen else "")
    if use.bits == 16:
        higher = "raise the loss scale" if series.is_backward else "scale this tensor up"
        return _any_of([higher, "use bfloat16"] if use.format == "fp16" else [higher])
    options = ["check that the scale is updated at every step"] if use.may_lag else []
    if better:
        other = better[1]  # An FP8 what-if is measured in the layer's format, not in its own.
        plain = use_of(dataclasses.replace(series, recipe="", quantized=False), other.recipe)
        format = "" if other.format == plain.format else other.format
        options.append(_using(f"{seen},", other.recipe, series, format).removesuffix(","))
    elif use.bits == 8 and not use.is_blocked:
        options.append(_using("give each block its own scale", "mxfp8", series))
    elif use.bits < 8:
        options.append(_using("use an 8-bit float here", "mxfp8", series))
    if series.is_backward and use.format.startswith("e4m3"):
        options.append("give gradients the wider range of e5m2 with `format='hybrid'`")
    return _any_of([*options, _spare(series)])


def for_outliers(series: Series, is_named: bool) -> str:
    text = "Look at what feeds it: a norm's gain, a gated MLP, missing weight decay."
    use = use_of(series, None)
    if use.is_real and use.bits < 16:
        confine = f"{_using('confine it to its block', 'mxfp8', series)}, or "
        meanwhile = ("" if use.is_blocked else confine) + _spare(series)
        text += f" An outlier sets the scale for its neighbours, so meanwhile {meanwhile}."
    return text if is_named else f"{text} Watch `top_channel` to name the channel."


def for_noise(series: Series, use: Use, unwatched: Sequence[str]) -> str:
    if not use.is_real:
        return _for_a_what_if(use)
    watch = f"watch {' and '.join(f'`{stat}`' for stat in unwatched)} to see which end is lost"
    return _any_of([watch, _spare(series)] if unwatched else [_spare(series)])
