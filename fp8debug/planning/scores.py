"""What `sensitivity` returns, and how it prints."""

import dataclasses
import math
from collections.abc import Mapping

from fp8debug.display import Displayed, Parts, Table, as_text, spaced
from fp8debug.messages import check_name, percent
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.planning.causes import Cause, advised

SHOWN = 10  # layers in each printed table


@dataclasses.dataclass(frozen=True)
class GradientHarm:
    """What quantizing a layer's two backward GEMMs does to their results.

    An error is `|quantized - exact| / |exact|`. A bias is its part along the exact gradient, which
    no averaging removes: at -0.05 the gradient is 5% too short.
    """

    dgrad_error: float
    dgrad_bias: float
    wgrad_error: float
    wgrad_bias: float


@dataclasses.dataclass(frozen=True, repr=False)
class Sensitivity(Displayed):
    """The harm of quantizing each layer alone. Each mapping is by recipe, then by layer."""

    metric: str  # what a score is
    scores: Mapping[str, Mapping[str, float]]  # of the forward GEMM; larger is worse
    causes: Mapping[str, Mapping[str, Cause]]  # empty with `exact=True`
    gradients: Mapping[str, Mapping[str, GradientHarm]]  # empty without `training=True`
    definitions: Mapping[str, AnyRecipe]  # what each recipe's name stands for
    # By recipe, layer and remedy: the harm without it over the harm with it. Below 1 it does harm.
    gains: Mapping[str, Mapping[str, Mapping[str, float]]] = dataclasses.field(default_factory=dict)

    def ranking(self, recipe: str) -> list[str]:
        """Orders the layers by their harm.

        Args:
            recipe: The name of one that was scored.

        Returns:
            Their names, the most harmed first.
        """
        check_name("recipe", recipe, self.scores)
        return sorted(self.scores[recipe], key=lambda layer: -self.scores[recipe][layer])

    def report(self, top: int | None = None) -> str:
        """Lays the scores out as tables.

        Args:
            top: How many layers to show for each recipe. By default, all.

        Returns:
            The text.
        """
        return as_text(self._parts(top))

    def _parts(self, top: int | None = SHOWN) -> Parts:
        sections = [self._forward, *[self._backward] * bool(self.gradients)]
        sections += [self._gains] * bool(self.gains)
        tables = [section(recipe, top) for recipe in self.scores for section in sections]
        return spaced([map(self._verdict, self.scores), *tables, self._remedies(top)])

    def _verdict(self, recipe: str) -> str:
        harms = {layer: score for layer, score in self.scores[recipe].items() if not score <= 0}
        if not harms:
            return f"{recipe} does no layer any measured harm."
        worst, total = self.ranking(recipe)[0], sum(harms.values())
        share = f", with {percent(harms[worst] / total)} of the harm" if total < math.inf else ""
        return f"{recipe} harms {worst} most{share}."

    def _forward(self, recipe: str, top: int | None) -> Parts:
        scores, ranking = self.scores[recipe], self.ranking(recipe)
        total = sum(max(score, 0) for score in scores.values())
        share = lambda score: f"{max(score, 0) / total:.1%}" if 0 < total < math.inf else ""
        header, rows = ["layer", "score", "share"], []
        for layer in ranking[:top]:
            rows.append([layer, f"{scores[layer]:.3g}", share(scores[layer])])
            if self.causes:
                cause = self.causes[recipe][layer]
                parts = (f"{part:.0%}" for part in (cause.weight, cause.activation))
                rows[-1] += [*parts, cause.pattern]
        header += ["weight", "activation", "pattern"] if self.causes else []
        yield f"{recipe}: {self.metric}"
        yield Table(header, rows)
        if hidden := ranking[len(rows) :]:
            yield f"and {len(hidden)} more; .report() lists them all"
        if unscored := [layer for layer in hidden if self._pattern(recipe, layer) == "no gradient"]:
            yield f"no gradient reaches {', '.join(unscored)}"

    def _backward(self, recipe: str, top: int | None) -> Parts:
        harms = self.gradients[recipe]
        worst = sorted(harms, key=lambda k: -max(harms[k].dgrad_error, harms[k].wgrad_error))
        specs = (".2%", "+.2%") * 2
        rows = [(k, *map(format, dataclasses.astuple(harms[k]), specs)) for k in worst[:top]]
        header = ("layer", "dgrad error", "dgrad bias", "wgrad error", "wgrad bias")
        return [f"{recipe}: the backward GEMMs", Table(header, rows)]

    def _gains(self, recipe: str, top: int | None) -> Parts:
        gains = self.gains[recipe]
        tried = list(dict.fromkeys(name for own in gains.values() for name in own))
        cells = lambda own: (f"{own[name]:.3g}x" if name in own else "" for name in tried)
        rows = [
            (k, *cells(gains[k]), advised(gains[k]) or "none") for k in self.ranking(recipe)[:top]
        ]
        yield f"{recipe}: how many times less harm each remedy leaves, alone"
        yield Table(("layer", *tried, "advice"), rows)

    def _pattern(self, recipe: str, layer: str) -> str | None:
        return self.causes[recipe][layer].pattern if self.causes else None

    def _remedies(self, top: int | None) -> Parts:
        shown = (causes[k] for r, causes in self.causes.items() for k in self.ranking(r)[:top])
        return dict.fromkeys(
            f"{cause.pattern}: {cause.remedy}" for cause in shown if not cause.gains
        )
