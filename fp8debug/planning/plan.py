"""A plan as plain data: what it prints, the config that it is, and its file."""

import collections
import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fp8debug.config.rules import Config, Quantize
from fp8debug.config.yaml_writer import to_yaml
from fp8debug.display import Displayed, Parts, Table, spaced
from fp8debug.files import stored
from fp8debug.numerics import recipes
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.pages.pictures import Dot, Line, Lines
from fp8debug.pages.writer import write_page
from fp8debug.planning import export, files, qwix_rules
from fp8debug.planning.layers import FLOPS, FULL, Layer, bits_by, copies, listed, shares
from fp8debug.planning.training import plan as training
from fp8debug.planning.training.plan import TrainingPlan
from fp8debug.watch.remedies.fitted import STAGES, Calibrated, FittedRecipe
from fp8debug.watch.remedies.static_scale import StaticScale

if TYPE_CHECKING:
    import qwix

FORMAT, VERSION = "fp8debug plan", 3


@dataclasses.dataclass(frozen=True)
class Point:
    """One measured assignment on the trade-off curve."""

    bits: float
    loss_increase: float
    flops_share: Mapping[str | None, float]
    kl: float | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Displayed):
    """A recipe, or None for full precision, for each layer, with the remedies fitted to it.

    `fd.plan` and `fd.load_plan` make one. Every loss and KL in it is measured, and the KLs are None
    without a `logits_fn`.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> loss = lambda w, x: (x @ w).mean()
        >>> w, x = jnp.ones((32, 32)), jnp.ones((8, 32))
        >>> plan = fd.plan(loss, w, batches=[(x,)] * 4, recipes=["mxfp8"], max_bits=8)
        >>> plan.recipes, plan.weight_bytes
        ({'weight': 'mxfp8'}, 1056)
        >>> float(fd.collect(loss, plan.config)(w, x)[0])
        32.0
    """

    layers: tuple[Layer, ...]
    definitions: Mapping[str, AnyRecipe]  # what each name in `recipes` stands for
    loss: float  # with nothing quantized
    loss_increase: float
    standard_error: float | None  # of `loss_increase` over the batches; None for one batch
    validation_loss_increase: float | None
    curve: tuple[Point, ...]  # the dearest first
    notes: tuple[str, ...]  # the warnings that were given
    kl: float | None = None
    validation_kl: float | None = None
    bound: float | None = None  # what the budget was held to: the mean, and the margin
    fitted: Mapping[str, FittedRecipe] = dataclasses.field(default_factory=dict)  # if calibrated
    cost: str = FLOPS
    kv_cache: AnyRecipe | None = None

    @property
    def recipes(self) -> dict[str, str | None]:
        """The name of each layer's recipe, or None for full precision."""
        return {layer.name: layer.recipe for layer in self.layers}

    @property
    def remedies(self) -> dict[str, tuple[str, ...]]:
        """By layer, for those that have any."""
        return {name: own.remedies for name, own in self.fitted.items() if own.remedies}

    @property
    def bits(self) -> float:
        """The cost: the bits of an operand's element, averaged over the matmul FLOPs.

        Under `cost="bytes"`, the bits that a weight's element takes, scales included.
        """
        return bits_by(self.cost, self.layers, self.remedies)

    @property
    def flops_share(self) -> dict[str | None, float]:
        """The share of the forward FLOPs in each recipe. None is full precision."""
        return shares(self.layers, "flops", self.definitions)

    @property
    def weight_bytes_share(self) -> dict[str | None, float]:
        """Of the elements alone."""
        return shares(copies(self.layers, self.remedies), "weight_bytes", self.definitions)

    @property
    def weight_bytes(self) -> int | None:
        """What the layers' weights take, scales included. None for a plan of format 1."""
        if any(layer.scale_bytes is None for layer in self.layers):
            return None
        return round(sum(each.stored_bytes for each in copies(self.layers, self.remedies)))

    @property
    def config(self) -> Config:
        """Quantizes all three GEMMs of each layer. The forward one gets the remedies."""
        return Config(config_of(self.layers, self.definitions, self.fitted), kv_cache=self.kv_cache)

    def to_yaml(self, *, recipes_only: bool = False) -> str:
        """The plan, for `fd.load_config`.

        Args:
            recipes_only: Leaves out what was calibrated. The plan's figures do not hold for that.

        Returns:
            The text of a config file.

        Raises:
            ValueError: If the plan has remedies or calibrated scales, which YAML cannot hold.
        """
        if self.fitted and not recipes_only:
            raise ValueError(
                f"YAML cannot hold {self._lost}, without which the plan's figures do not "
                "hold. plan.save keeps everything; recipes_only=True writes the rest."
            )
        return to_yaml(dataclasses.replace(self, fitted={}).config)

    def to_qwix(self, *, approximate: bool = False) -> list["qwix.QtRule"]:
        """The plan as rules for qwix, which must be installed.

        Args:
            approximate: Gives the nearest rules where qwix cannot do as the plan does. The plan's
                figures do not hold for those.

        Returns:
            Rules for `qwix.QtProvider`, one for each quantized module.

        Raises:
            ValueError: If qwix would compute another model. It has no remedies, no tensor scale in
                NVFP4 and no 2-D blocks. One rule covers a whole module or scanned stack. It does
                not see `jnp.dot` or `@`, and takes no blocks on a convolution or that leave a rest.
        """
        if (self.fitted or self.kv_cache) and not approximate:
            lost = self._lost if self.fitted else "a quantized KV cache"
            raise ValueError(f"qwix's rules cannot hold {lost}. {qwix_rules.OTHERWISE}")
        return qwix_rules.of(self.layers, self.definitions, approximate)

    def export(
        self, params: object, source: str | os.PathLike[str], folder: str | os.PathLike[str]
    ) -> None:
        """Writes the planned model as a compressed-tensors checkpoint, for transformers and vLLM.

        Each layer is paired with the source's by its values. Codes and calibrated scales are
        written as the plan has them. Float scales other than INT8's, and unquantized matrices that
        take smoothing, are rounded to the source's dtype. A tied head that is quantized is stored
        apart. It holds one shard in memory, and the folder appears only once it is whole.

        Args:
            params: The parameters that were planned with. The source must have all their values.
            source: The Hugging Face folder that they came from, with safetensors files.
            folder: A new or empty local folder. It gets the source's tokenizer too.

        Raises:
            ValueError: If the checkpoint would not be the planned model. A plan that was made with
                `target=source` has nothing that a checkpoint cannot hold.
        """
        plain = lambda layer: FittedRecipe(self.definitions[layer.recipe] if layer.recipe else None)
        fitted = [self.fitted.get(layer.name) or plain(layer) for layer in self.layers]
        export.write(self.layers, fitted, self.kv_cache, params, source, folder)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `fd.load_plan`: JSON, or safetensors if anything was calibrated.

        Args:
            path: A path or an fsspec URL.
        """
        data = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        data["layers"] = [dataclasses.asdict(layer) for layer in self.layers]
        data["definitions"] = {name: files.stored_recipe(r) for name, r in self.definitions.items()}
        data["kv_cache"] = self.kv_cache and files.stored_recipe(self.kv_cache)
        data["curve"] = [vars(p) | {"flops_share": [*p.flops_share.items()]} for p in self.curve]
        data[files.FITTED], arrays = files.stored_fitted(data.pop("fitted"))
        text = json.dumps({"format": FORMAT, "version": VERSION, **data}, indent=1)
        stored.write(path, files.joined(f"{text}\n".encode(), arrays))

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs nothing else, with the trade-off and every layer.

        Args:
            path: The file to write, such as `plan.html`, or its URL.
        """
        harm = lambda point: point.loss_increase if point.kl is None else point.kl
        dots = tuple(Dot(point.bits, harm(point)) for point in self.curve)
        picture = Lines(
            "What fewer bits cost",
            (Line("measured assignments", dots),),
            marks=(Dot(self.bits, harm(self), "this plan"),),
            x_label=f"bits of {'an operand' if self.cost == FLOPS else 'a weight'}, on average",
            y_label="loss increase" if self.kl is None else "KL",
        )
        rows = [
            (name, recipe or FULL, ", ".join(self.remedies.get(name, ())))
            for name, recipe in self.recipes.items()
        ]
        verdict, *parts = self._parts()
        every_layer = ["", "Every layer:", Table(("layer", "format", "remedies"), rows, 3)]
        write_page(path, "plan", str(verdict), [*parts, *every_layer], picture)

    @property
    def _calibrated(self) -> dict[str, int]:
        """How many layers have each remedy, or a calibrated scale."""
        counts = collections.Counter(name for own in self.remedies.values() for name in own)
        stages = (stage for own in self.fitted.values() for stage in own.stages)
        counts.update(stage.name for stage in stages if isinstance(stage, StaticScale))
        return {name: counts[name] for name in STAGES if counts[name]}

    @property
    def _lost(self) -> str:
        return ", ".join(self._calibrated) or "the tensor scale that fused layers share in NVFP4"

    def _parts(self) -> Parts:
        flops, weights = self.flops_share, self.weight_bytes_share
        counts = collections.Counter(layer.recipe for layer in self.layers)
        formats = [(k or FULL, counts[k], f"{flops[k]:.1%}", f"{weights[k]:.1%}") for k in flops]
        by_format = Table(("format", "layers", "FLOPs", "weight bytes"), formats)
        fitted = [
            (name, STAGES[name].cost, STAGES[name].in_qwix or "none", count)
            for name, count in self._calibrated.items()
        ]
        by_remedy = Table(("calibrated", "cost at inference", "in qwix", "layers"), fitted, 3)
        tables = [by_format], listed(self.layers), [by_remedy] * bool(fitted), [self._trade_off()]
        return spaced([self._verdict(), *tables, [*self._cautions(), *self.notes]])

    def _verdict(self) -> Parts:
        def validated(value: float | None, spec: str) -> str:
            return "" if value is None else f", and {value:{spec}} on validation"

        error = "" if self.standard_error is None else f" ± {self.standard_error:.2g}"
        yield (
            f"Measured loss increase: {self.loss_increase:+.4g}{error} (from {self.loss:.5g})"
            f"{validated(self.validation_loss_increase, '+.4g')}. "
            f"{'Operands' if self.cost == FLOPS else 'Weights'} average {self.bits:.2f} bits."
        )
        if self.kl is not None:
            yield f"Measured KL: {self.kl:.4g}{validated(self.validation_kl, '.4g')}."
        if self.bound is not None and self.standard_error is not None:  # One batch gets no margin.
            yield f"With the margin for a new batch, it spends {self.bound:.4g} of the budget."
        if self.kv_cache:
            yield f"These figures include a KV cache in {self.kv_cache!r}."
        if self.weight_bytes is not None:
            yield f"The layers' weights take {self.weight_bytes:,} bytes, scales included."

    def _trade_off(self) -> Table:
        names, has_kl = list(self.flops_share), self.kl is not None
        rows = [
            (
                "this plan" if (p.bits, p.loss_increase) == (self.bits, self.loss_increase) else "",
                f"{p.bits:.2f}",
                *(f"{p.flops_share[name]:.1%}" for name in names),
                f"{p.loss_increase:+.4g}",
                *[p.kl] * has_kl,
            )
            for p in self.curve
        ]
        labels = (name or FULL for name in names)
        return Table(("trade-off", "bits", *labels, "loss increase", *["KL"] * has_kl), rows)

    def _cautions(self) -> Parts:
        used = (self.definitions[name] for name in set(self.recipes.values()) if name)
        grids = (recipes.grid(recipe, "weight") for recipe in used if recipe.name == "nvfp4")
        if any(grid and grid.block == (16, 16) for grid in grids):
            yield (
                "nvfp4 has the 16x16 weight blocks of training. A server has 1x16, so for "
                "inference these figures overstate the harm, often twofold. Use nvfp4_serving."
            )
        groups = collections.defaultdict(list)
        for layer in (layer for layer in self.layers if layer.group is not None):
            groups[layer.group].append(layer)
        if split := [own[0].name for own in groups.values() if len({k.recipe for k in own}) > 1]:
            yield (
                f"{', '.join(split)}: a layer with the same input has another format, which a "
                "server that fuses them will refuse."
            )


def config_of(
    layers: Sequence[Layer],
    definitions: Mapping[str, AnyRecipe],
    fitted: Mapping[str, FittedRecipe],
) -> Config:
    groups = collections.defaultdict(list)
    for layer in layers:
        # A rule for `proj` also selects `proj#1` and `proj@3`, so these must come later.
        depth = len(layer.id.index) + bool(layer.id.use)
        groups[depth, layer.recipe, layer.name in fitted].append(layer.name)
    in_stacks = {layer.name for layer in layers if layer.id.index and not layer.id.use}

    def rule(name: str | None, selected: list[str]) -> Quantize:
        recipe = name and definitions[name]
        # A bare name selects the later uses of its weight, but one from a stack would not.
        uses = r"(#\d+)?" * bool(in_stacks.intersection(selected))
        pattern = f"^({'|'.join(map(re.escape, selected))}){uses}$"
        if selected[0] not in fitted:
            return Quantize(recipe, layers=pattern)
        return Calibrated(recipe, layers=pattern, fitted={k: fitted[k] for k in selected})

    return Config(*(rule(key[1], groups[key]) for key in sorted(groups, key=lambda k: k[0])))


def load_plan(path: str | os.PathLike[str]) -> Plan | TrainingPlan:
    """Reads what a plan's `save` wrote, in this version or an earlier one.

    Args:
        path: A path or an fsspec URL.

    Returns:
        The plan, with the state of its remedies.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> loss, data = lambda w, x: (x @ w).mean(), [(jnp.ones((8, 32)),)] * 4
        >>> plan = fd.plan(loss, jnp.ones((32, 32)), batches=data, recipes=["mxfp8"], max_bits=8)
        >>> plan.save("memory://plan.json")
        >>> fd.load_plan("memory://plan.json") == plan
        True
    """
    foreign = f"{os.fspath(path)!r} is not a plan that Plan.save wrote"
    content = stored.locate(path).read_bytes()
    try:
        text, arrays = files.split(content)
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{foreign}: {error}.") from None
    if not isinstance(data, dict) or (kind := data.pop("format", None)) not in (
        FORMAT,
        training.FORMAT,
    ):
        raise ValueError(f"{foreign}. For a YAML config use fd.load_config.")
    version, newest = data.pop("version", None), VERSION if kind == FORMAT else training.VERSION
    stored.check_version(repr(os.fspath(path)), "plan", version, newest)
    make = recipes.recipe if float(version) > 2 else recipes.as_first_stored
    try:
        if kind == training.FORMAT:
            return training.read(data)
        data["layers"] = tuple(Layer(**layer) for layer in data["layers"])
        named = data["definitions"] = {k: make(**r) for k, r in data["definitions"].items()}
        data["kv_cache"] = (cache := data.get("kv_cache")) and make(**cache)
        points = (point | {"flops_share": dict(point["flops_share"])} for point in data["curve"])
        data["curve"], data["notes"] = tuple(Point(**p) for p in points), tuple(data["notes"])
        by_layer = {layer.name: named[layer.recipe] for layer in data["layers"] if layer.recipe}
        fitted = files.read_fitted(data.pop(files.FITTED, {}), arrays, by_layer)
        plan = Plan(**data, fitted=fitted)
        repr(plan)  # It reads every field, so damage shows here and not later.
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{foreign}, or it is damaged: {error!r}.") from None
    return plan
