"""A plan for training as plain data: what it prints, the config that it is, and its file."""

import collections
import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fp8debug.config.rules import GEMMS, Config, Quantize
from fp8debug.config.yaml_writer import to_yaml
from fp8debug.display import Displayed, Parts, Table, spaced
from fp8debug.files import stored
from fp8debug.messages import percent
from fp8debug.names import LayerId
from fp8debug.numerics import recipes
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.pages.pictures import Bar, Bars
from fp8debug.pages.writer import write_page
from fp8debug.planning import files

FORMAT, VERSION = "fp8debug training plan", 1


@dataclasses.dataclass(frozen=True)
class PlannedGemm:
    layer: str
    role: str
    recipes: tuple[str | None, ...]  # of its two operands, in the order of `GEMMS`
    bits: float  # of an element, as the mean of the two
    flops: float


@dataclasses.dataclass(frozen=True)
class TrialRun:
    """One plan's real steps."""

    forward_weight: float  # how much the errors of the forward pass counted in its choice
    steps: int
    loss: float  # the mean of the second half


@dataclasses.dataclass(frozen=True, repr=False)
class TrainingPlan(Displayed):
    """A recipe, or None for full precision, for each operand of each layer's three GEMMs.

    `fd.plan(..., training=True)` and `fd.load_plan` make one. Its errors are measured on the
    batches, as shares of the norm of a batch's exact gradient. They promise no loss.

    Attributes:
        gemms: Each GEMM of the step, with its recipes and its cost.
        definitions: What each recipe's name stands for.
        baseline: The name of the narrowest recipe that was offered.
        gradient_error: Under the plan.
        gradient_bias: The part of it that the batches share, which no averaging removes. It is
            None for one batch.
        baseline_error: The error with the baseline in every GEMM.
        baseline_bias: Its bias.
        trials: The plans that got real steps, this one first.
        notes: The warnings that were given.
    """

    gemms: tuple[PlannedGemm, ...]
    definitions: Mapping[str, AnyRecipe]
    baseline: str
    gradient_error: float
    gradient_bias: float | None
    baseline_error: float
    baseline_bias: float | None
    trials: tuple[TrialRun, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def recipes(self) -> dict[str, dict[str, dict[str, str | None]]]:
        """The name of each recipe, by layer, GEMM and operand."""
        found = collections.defaultdict(dict)
        for gemm in self.gemms:
            found[gemm.layer][gemm.role] = dict(zip(GEMMS[gemm.role], gemm.recipes, strict=True))
        return dict(found)

    @property
    def bits(self) -> float:
        """The cost: the bits of an operand's element, averaged over the FLOPs of all GEMMs."""
        return average_bits(self.gemms)

    @property
    def config(self) -> Config:
        """The baseline for every layer, and then the exceptions."""
        return rules_for(self.gemms, self.definitions, self.baseline)

    def to_yaml(self) -> str:
        """The plan's rules, for `fd.load_config`.

        Returns:
            The text of a config file.
        """
        return to_yaml(self.config)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one JSON file for `fd.load_plan`.

        Args:
            path: A path or an fsspec URL.
        """
        named = {name: files.stored_recipe(own) for name, own in self.definitions.items()}
        data = dataclasses.asdict(dataclasses.replace(self, definitions=named))
        text = json.dumps({"format": FORMAT, "version": VERSION, **data}, indent=1)
        stored.write(path, f"{text}\n".encode())

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs nothing else, with the plan against its baseline.

        Args:
            path: The file to write, such as `plan.html`, or its URL.
        """
        bars = (
            Bar("this plan", (self.gradient_error, self.gradient_bias)),
            Bar(f"{self.baseline} throughout", (self.baseline_error, self.baseline_bias)),
        )
        series = () if self.gradient_bias is None else ("error", "its bias")
        verdict, *parts = self._parts()
        picture = Bars("The gradient's error", bars, series, is_percent=True)
        write_page(path, "plan", str(verdict), parts, picture)

    def _parts(self) -> Parts:
        def figures(error: float, bias: float | None) -> str:
            return percent(error) + ("" if bias is None else f", with a bias of {percent(bias)}")

        verdict = [
            f"At {self.bits:.2f} bits the gradient's error is "
            f"{figures(self.gradient_error, self.gradient_bias)}.",
            f"With {self.baseline} throughout it is "
            f"{figures(self.baseline_error, self.baseline_bias)}.",
            "A smaller error tends to leave a smaller gap in the loss. Only a run tells how small.",
        ]
        cells = collections.defaultdict(dict)
        for gemm in (gemm for gemm in self.gemms if set(gemm.recipes) != {self.baseline}):
            names = dict.fromkeys(name or "full" for name in gemm.recipes)
            cells[gemm.layer][gemm.role] = ", ".join(names)
        rows = [
            (layer, *(own.get(role, self.baseline) for role in GEMMS))
            for layer, own in cells.items()
        ]
        header = ["layer", *(f"{role} ({', '.join(GEMMS[role])})" for role in GEMMS)]
        table = [Table(header, rows, text_columns=4)] * bool(rows)
        rest = f"{self.baseline}: {'the rest' if rows else 'all GEMMs'}"
        runs = [
            ("" if i else "this plan", run.forward_weight, run.steps, f"{run.loss:.5g}")
            for i, run in enumerate(self.trials)
        ]
        trials = [Table(("trial", "weight of fprop", "steps", "loss"), runs)] * bool(runs)
        return spaced([verdict, [*table, rest], trials, self.notes])


def read(data: dict[str, Any]) -> TrainingPlan:
    gemms = (own | {"recipes": tuple(own["recipes"])} for own in data["gemms"])
    parts: dict[str, Any] = {
        "gemms": tuple(PlannedGemm(**own) for own in gemms),
        "definitions": {name: recipes.recipe(**own) for name, own in data["definitions"].items()},
        "trials": tuple(TrialRun(**own) for own in data["trials"]),
        "notes": tuple(data["notes"]),
    }
    plan = TrainingPlan(**data | parts)
    repr((plan, plan.config))  # That reads every field, so damage shows here and not later.
    return plan


def average_bits(gemms: Sequence[PlannedGemm]) -> float:
    return sum(gemm.bits * gemm.flops for gemm in gemms) / sum(gemm.flops for gemm in gemms)


def rules_for(
    gemms: Sequence[PlannedGemm], definitions: Mapping[str, AnyRecipe], baseline: str
) -> Config:
    changed = {(gemm.layer, gemm.role) for gemm in gemms if set(gemm.recipes) != {baseline}}
    groups = collections.defaultdict(list)
    for gemm in gemms:
        # A rule for `proj` also selects `proj#1`, so that one gets a later rule of its own.
        path, operands = LayerId.parse(gemm.layer).path, [*GEMMS[gemm.role]]
        is_covered = path != gemm.layer and (path, gemm.role) in changed
        for name in dict.fromkeys(k for k in gemm.recipes if k != baseline or is_covered):
            own = tuple(t for t, k in zip(operands, gemm.recipes, strict=True) if k == name)
            groups[path != gemm.layer, name, gemm.role, own].append(re.escape(gemm.layer))
    rules = [
        Quantize(name and definitions[name], layers=f"^({'|'.join(layers)})$", gemms=g, tensors=t)
        for (_, name, g, t), layers in sorted(groups.items(), key=lambda item: item[0][0])
    ]
    return Config(Quantize(definitions[baseline]), *rules)
