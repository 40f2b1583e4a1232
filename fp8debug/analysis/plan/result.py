"""A plan as plain data: what it prints, the config that it is, and its file."""

import collections
import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from fp8debug.analysis.plan import qwix_rules
from fp8debug.config.rules import Config, Quantize
from fp8debug.config.yaml_writer import to_yaml
from fp8debug.display import Displayed, Parts, Table, spaced
from fp8debug.files import stored
from fp8debug.numerics.recipes import AnyRecipe, Recipe, recipe

FORMAT, VERSION = "fp8debug plan", 1
FULL = "full precision"


@dataclasses.dataclass(frozen=True)
class Layer:
    """What one layer was given, and how large it is."""

    name: str
    recipe: str | None
    bits: float  # of an operand's element, the mean of the activation's and the weight's
    flops: float
    weight_bytes: float  # in its format, without the scales
    module: str  # the path of the Flax module that holds the weight


@dataclasses.dataclass(frozen=True)
class Point:
    """One measured assignment on the trade-off curve."""

    bits: float
    loss_increase: float
    flops_share: Mapping[str | None, float]


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Displayed):
    """A recipe, or None for full precision, for each layer. Every loss figure is measured."""

    layers: tuple[Layer, ...]
    definitions: Mapping[str, AnyRecipe]  # what each name in `recipes` stands for
    loss: float  # with nothing quantized
    loss_increase: float
    standard_error: float | None  # of `loss_increase` over the batches; None for one batch
    validation_loss_increase: float | None
    curve: tuple[Point, ...]  # the dearest first
    notes: tuple[str, ...]  # the warnings that were given

    @property
    def recipes(self) -> dict[str, str | None]:
        return {layer.name: layer.recipe for layer in self.layers}

    @property
    def bits(self) -> float:
        """The cost: the bits of an operand's element, averaged over the matmul FLOPs."""
        return mean_bits(self.layers)

    @property
    def flops_share(self) -> dict[str | None, float]:
        return shares(self.layers, "flops", self.definitions)

    @property
    def weight_bytes_share(self) -> dict[str | None, float]:
        """Several uses of one weight in one format count once."""
        copies = {(re.sub(r"#\d+$", "", each.name), each.recipe): each for each in self.layers}
        return shares(tuple(copies.values()), "weight_bytes", self.definitions)

    @property
    def config(self) -> Config:
        """Quantizes all three GEMMs of each layer."""
        groups = collections.defaultdict(list)
        for layer in self.layers:
            # A rule for `proj` also selects `proj#1` and `proj@3`, so these must come later.
            suffix = re.search(r"(@[\d.]+)?(#\d+)?$", layer.name)
            depth = len(re.findall(r"\d+", suffix[0] if suffix else ""))
            groups[depth, layer.recipe].append(re.escape(layer.name))
        return Config(
            *(
                Quantize(name and self.definitions[name], layers=f"^({'|'.join(layers)})$")
                for (_, name), layers in sorted(groups.items(), key=lambda item: item[0][0])
            )
        )

    def to_yaml(self) -> str:
        """The text of a config file, for `fd.load_config`."""
        return to_yaml(self.config)

    def to_qwix(self) -> list[Any]:
        """Rules for `qwix.QtProvider`, one for each quantized module. This needs qwix."""
        return qwix_rules.of(self.layers, self.definitions)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, for `fd.load_plan`."""
        data = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        data["layers"] = [dataclasses.asdict(layer) for layer in self.layers]
        data["definitions"] = {name: _stored(r) for name, r in self.definitions.items()}
        data["curve"] = [vars(p) | {"flops_share": [*p.flops_share.items()]} for p in self.curve]
        text = json.dumps({"format": FORMAT, "version": VERSION, **data}, indent=1)
        stored.write(path, f"{text}\n".encode())

    def _parts(self) -> Parts:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.2g}"
        head = f"Measured loss increase: {self.loss_increase:+.4g}{error} (from {self.loss:.5g})"
        if self.validation_loss_increase is not None:
            head += f", and {self.validation_loss_increase:+.4g} on validation"
        flops, weights = self.flops_share, self.weight_bytes_share
        named = {name: [k for k, v in self.recipes.items() if v == name] for name in flops}
        formats = [
            (name or FULL, len(named[name]), f"{flops[name]:.1%}", f"{weights[name]:.1%}")
            for name in flops
        ]
        commonest = max(named, key=lambda name: len(named[name]))
        listed = [
            f"{name or FULL}: {', '.join(layers)}"
            for name, layers in named.items()
            if layers and name != commonest
        ]
        listed.append(f"{commonest or FULL}: {'the rest' if listed else 'all layers'}")
        curve = [
            (
                "this plan" if (p.bits, p.loss_increase) == (self.bits, self.loss_increase) else "",
                f"{p.bits:.2f}",
                *(f"{p.flops_share[name]:.1%}" for name in flops),
                f"{p.loss_increase:+.4g}",
            )
            for p in self.curve
        ]
        columns = ("trade-off", "bits", *(name or FULL for name in flops), "loss increase")
        verdict = f"{head}. Operands average {self.bits:.2f} bits."
        by_format = Table(("format", "layers", "FLOPs", "weight bytes"), formats)
        return spaced([[verdict], [by_format], listed, [Table(columns, curve)], self.notes])


def mean_bits(layers: tuple[Layer, ...]) -> float:
    return sum(layer.bits * layer.flops for layer in layers) / sum(each.flops for each in layers)


def shares(layers: tuple[Layer, ...], field: str, names: Any) -> dict[str | None, float]:
    totals: dict[str | None, float] = dict.fromkeys([None, *names], 0.0)
    for layer in layers:
        totals[layer.recipe] += getattr(layer, field)
    return {name: total / sum(totals.values()) for name, total in totals.items()}


def _stored(definition: AnyRecipe) -> dict[str, Any]:
    if not isinstance(definition, Recipe):
        raise ValueError(
            f"A plan's file holds no code, so it cannot hold the scheme {definition.name}. "
            "Store plan.recipes yourself."
        )
    return {"name": definition.name, **definition.options}


def load_plan(path: str | os.PathLike[str]) -> Plan:
    """Reads what `Plan.save` wrote."""
    foreign = f"{os.fspath(path)!r} is not a plan that Plan.save wrote"
    content = stored.locate(path).read_bytes()
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{foreign}: {error}.") from None
    if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
        raise ValueError(f"{foreign}. For a YAML config use fd.load_config.")
    stored.check_version(repr(os.fspath(path)), "plan", data.pop("version", None), VERSION)
    try:
        data["layers"] = tuple(Layer(**layer) for layer in data["layers"])
        data["definitions"] = {name: recipe(**r) for name, r in data["definitions"].items()}
        points = (point | {"flops_share": dict(point["flops_share"])} for point in data["curve"])
        data["curve"], data["notes"] = tuple(Point(**p) for p in points), tuple(data["notes"])
        plan = Plan(**data)
        repr(plan)  # It reads every field, so damage shows here and not later.
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{foreign}, or it is damaged: {error!r}.") from None
    return plan
