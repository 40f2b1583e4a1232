"""What a config will do, in words."""

import itertools
from collections.abc import Iterator

from fp8debug.config.dumps import DumpHook
from fp8debug.config.rules import Config, ConfigRule, Inspect, Quantize, Watch
from fp8debug.config.schedule import LAST_STEP, Schedule
from fp8debug.config.selectors import Section
from fp8debug.messages import plural
from fp8debug.numerics.recipes import AnyRecipe, Recipe
from fp8debug.numerics.statistics import Statistic, parse


def describe(config: Config) -> Iterator[str]:
    """The lines: a paragraph for each run of rules on the same layers, and then the settings."""
    for layers, rules in itertools.groupby(config.rules, describe_layers):
        yield from (f"{layers}:", *(f"  {_effect(rule)}" for rule in rules), "")
    if config.kv_cache:
        yield f"Attention's keys and values are rounded to {_recipe(config.kv_cache)}."
    elif not config.rules:
        yield "With no rule, the default statistics are watched."
    if config.recipe:
        yield f"On unquantized layers, bare statistics are about {_recipe(config.recipe)}."
    if config.attention:
        yield "Attention's two products count as layers."


def describe_layers(rule: ConfigRule) -> str:
    if isinstance(rule.layers, Section):
        return f"Section {rule.layers.name!r}, for {rule.layers.layers!r}"
    return "Every layer" if rule.layers is None else f"Layers that match {rule.layers!r}"


def _recipe(recipe: AnyRecipe | str) -> str:
    if not isinstance(recipe, Recipe):
        return str(recipe)
    options = ", ".join(f"{key}={value}" for key, value in recipe.options.items())
    return f"{recipe.name} ({options})" if options else recipe.name


def _effect(rule: ConfigRule) -> str:

    if not isinstance(rule, Watch | Quantize | Inspect):
        return "nothing: no feature is in effect"
    tensors = ", ".join(rule.tensors)
    under = getattr(rule, "only_under", None)
    condition = f" (only under {under})" if under else ""
    if isinstance(rule, Quantize):
        operands = f"the {tensors} of {', '.join(rule.gemms)}"
        if not rule.schedule.is_always:
            condition = f" {_steps(rule.schedule)}{condition}"
        if rule.when:
            side = lambda stat: "below" if stat == "sqnr_db" else "above"
            limits = " or ".join(f"{k} is {side(k)} {limit:g}" for k, limit in rule.when.items())
            wide = "full precision" if rule.recipe is None else _recipe(rule.recipe)
            return f"fall back to {wide} while {limits} in {operands}{condition}"
        if rule.recipe is None:
            return f"leave {operands} unquantized{condition}"
        return f"quantize {operands} with {_recipe(rule.recipe)}{condition}"
    if isinstance(rule, Watch):
        by_names: dict[str, list[str]] = {}  # a blockwise range's name depends on the tensor
        for tensor in rule.tensors:
            stats = (s if isinstance(s, Statistic) else parse(s, tensor) for s in rule.stats)
            by_names.setdefault(", ".join(stat.name for stat in stats), []).append(tensor)
        logged = (f"{names} of the {', '.join(of)}" for names, of in by_names.items())
        action = f"log {' and '.join(logged)}"
    elif isinstance(hook := rule.hook, DumpHook):
        saved = ["high-precision"] * hook.high_precision + ["quantized"] * hook.quantized
        action = f"dump the {' and '.join(saved)} {tensors}"
    else:
        action = f"run {hook!r} on the {tensors}"
    return f"{action} {_steps(rule.schedule)}{condition}"


def _steps(schedule: Schedule) -> str:

    spans = []
    for start, end in sorted(schedule.windows):
        steps = range(start + -start % schedule.freq, end + 1, schedule.freq)
        last = steps[-1:] if end < LAST_STEP else []
        spans += [*steps[:2], "...", *last] if steps[4:] else steps
    if spans == [0, 1, "..."]:
        return "at every step"
    if not spans:
        return "at NO step: freq divides none of the steps in its window"
    return f"at {plural('step', len(spans))} {', '.join(map(str, spans))}"
