"""`fp8debug validate FILE`: checks a config file, and says what it will do."""

import argparse
import warnings

from fp8debug.display import as_text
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
    from fp8debug.config.description import describe, describe_layers
    from fp8debug.config.yaml_reader import load_config
    from fp8debug.numerics.statistics import Statistic

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = load_config(
            arguments.file,
            features=dict.fromkeys(arguments.feature, lambda: None),
            statistics=[Statistic(name, abs) for name in arguments.statistic],
        )
    lines = [f"{arguments.file} is valid.", "", *describe(config)]
    lines += [f"Warning: {warning.message}" for warning in caught]
    status = 0
    for name in arguments.layer:
        try:
            names = [LayerId.parse(name).path, name]
            owners = dict.fromkeys(describe_layers(r) for r in config.rules if r.selects(names))
            lines.append(f"{name}: {'; '.join(owners) or 'not selected'}")
        except ValueError as error:
            lines.append(str(error))
            status = 1
    print(as_text(lines).rstrip())
    return status
