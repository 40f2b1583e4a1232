"""`fp8debug validate FILE`: checks a config file, and says what it will do."""

import argparse
import itertools
import warnings
from typing import Any

from fp8debug.display import as_text
from fp8debug.messages import plural
from fp8debug.names import LayerId


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a YAML file, in Transformer Engine's format or fp8debug's")
    for option, text in {
        "--layer": "also say which sections select this layer",
        "--feature": "accept this name as a feature of your own",
        "--statistic": "accept this name as a statistic of your own",
    }.items():
        parser.add_argument(option, action="append", default=[], metavar="NAME", help=text)


def run(arguments: argparse.Namespace) -> int:
    from fp8debug.config.yaml_reader import load_config
    from fp8debug.numerics.statistics import Statistic

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = load_config(
            arguments.file,
            features=dict.fromkeys(arguments.feature, lambda: None),
            statistics=[Statistic(name, abs) for name in arguments.statistic],
        )
    lines = [f"{arguments.file} is valid."]
    for layers, rules in itertools.groupby(config.rules, lambda rule: rule.layers):
        lines += ["", f"{_layers(layers)}:", *(f"  {_effect(rule)}" for rule in rules)]
    notes = [] if config.rules else ["With no rule, the default statistics are watched."]
    if config.recipe:
        notes.append(f"On unquantized layers, bare statistics are about {_recipe(config.recipe)}.")
    if config.attention:
        notes.append("Attention's two products count as layers.")
    notes += [f"Warning: {warning.message}" for warning in caught]
    status = 0
    for name in arguments.layer:
        try:
            names = [LayerId.parse(name).path, name]
            owners = dict.fromkeys(_layers(r.layers) for r in config.rules if r.selects(names))
            notes.append(f"{name}: {'; '.join(owners) or 'not selected'}")
        except ValueError as error:
            notes.append(str(error))
            status = 1
    print(as_text([*lines, "", *notes]).rstrip())
    return status


def _layers(layers: Any) -> str:
    from fp8debug.config.selectors import Section

    if isinstance(layers, Section):
        return f"Section {layers.name!r}, for {layers.layers!r}"
    return "Every layer" if layers is None else f"Layers that match {layers!r}"


def _recipe(recipe: Any) -> str:
    options = ", ".join(f"{key}={value}" for key, value in recipe.options.items())
    return f"{recipe.name} ({options})" if options else recipe.name


def _effect(rule: Any) -> str:
    from fp8debug.config.dumps import DumpHook
    from fp8debug.config.rules import Inspect, Quantize, Watch
    from fp8debug.numerics.statistics import Statistic, parse

    if not isinstance(rule, Watch | Quantize | Inspect):
        return "nothing: no feature is in effect"
    tensors = ", ".join(rule.tensors)
    under = getattr(rule, "only_under", None)
    condition = f" (only under {under})" if under else ""
    if isinstance(rule, Quantize):
        operands = f"the {tensors} of {', '.join(rule.gemms)}"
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


def _steps(schedule: Any) -> str:
    from fp8debug.config.schedule import LAST_STEP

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
