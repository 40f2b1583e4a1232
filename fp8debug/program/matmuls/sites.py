"""The public account of a function's matmuls: which are watched, and which are not and why."""

import collections
import dataclasses
import math
from collections.abc import Callable

import numpy as np

from fp8debug.display import Displayed, Listing, Parts, Table
from fp8debug.messages import at, plural, printable, typed
from fp8debug.program.matmuls import reasons
from fp8debug.program.matmuls.inventory import Matmuls
from fp8debug.program.matmuls.matmul import Matmul

Warn = Callable[[str], None]
_LISTED = 5  # in the one warning


@dataclasses.dataclass(frozen=True)
class Site:
    """A matmul that can be watched. Shapes are as the program has them, for one layer."""

    name: str
    layers: tuple[str, ...]  # the names in records: one for each layer of a scanned stack
    primitive: str
    activation_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    activation_dtype: np.dtype
    weight_dtype: np.dtype
    output_dtype: np.dtype
    flops: int  # of the forward product, for one layer
    wgrad_partial: bool  # a record's wgrad describes parts of the weight's gradient, not their sum
    source: str


@dataclasses.dataclass(frozen=True)
class Skipped:
    """A matmul that is not watched."""

    name: str
    primitive: str
    reason: str
    source: str

    def __str__(self) -> str:
        return printable(f"{self.name or self.primitive}{at(self.source)}: {self.reason}")


@dataclasses.dataclass(frozen=True, repr=False)
class Sites(Displayed, Listing[Site]):
    """The sites of a function in trace order, and the matmuls that were `skipped`.

    `coverage` is the share of weight-matmul FLOPs that is watched, from 0 to 1.
    """

    found: tuple[Site, ...]
    skipped: tuple[Skipped, ...]
    coverage: float

    def _parts(self) -> Parts:
        rows = [
            (
                site.name,
                typed(site.activation_dtype, site.activation_shape),
                typed(site.weight_dtype, site.weight_shape),
                len(site.layers),
            )
            for site in self
        ]
        skipped = f" {len(self.skipped):,} {plural('matmul', len(self.skipped))} cannot."
        yield (
            f"{len(self):,} {plural('site', len(self))} can be watched, with "
            f"{_percent(self.coverage)} of the weight-matmul FLOPs.{skipped * bool(self.skipped)}"
        )
        yield Table(("site", "activation", "weight", "layers"), rows, text_columns=3)
        yield from (f"skipped {skipped}" for skipped in self.skipped)


def describe(found: Matmuls) -> Sites:
    wgrads = [gemm for gemm in found.watchable if gemm.role == "wgrad"]
    # Under vmap, a backward pass gives each example a gradient of its own.
    apart = {g.site for g in wgrads if g.tensors["wgrad"].size > g.tensors["weight"].size}
    # A second derivative, as of a gradient penalty, makes one from several products.
    apart |= {site for site, n in collections.Counter(g.site for g in wgrads).items() if n > 1}
    sites = tuple(_site(gemm.site, gemm.site in apart) for gemm in found.sites)
    return Sites(sites, tuple(map(_skipped, _unwatched(found))), _coverage(found))


def check(found: Matmuls, warn: Warn, strict: bool = False) -> None:
    """Refuses a function that has no site, and sums up what goes unwatched."""
    unwatched = _unwatched(found)
    if not found.sites:
        raise ValueError(
            "Found no matmul of a weight. The parameters are looked for in argument params_argnum "
            "(the first, by default); pass closed-over ones as params=."
            + "".join(f"\n  skipped {_skipped(matmul)}" for matmul in unwatched[:10])
        )
    if not (gaps := [matmul for matmul in unwatched if matmul.reason and matmul.reason.is_gap]):
        return
    gaps.sort(key=lambda matmul: -_flops(matmul))
    lines = [
        f"Not watching or quantizing {len(gaps)} {plural('matmul', len(gaps))}, which leaves "
        f"{_percent(_coverage(found))} of weight-matmul FLOPs covered:",
        *(f"  {_skipped(matmul)}." for matmul in gaps[:_LISTED]),
        *[f"  fd.sites lists the other {len(gaps) - _LISTED}."] * (len(gaps) > _LISTED),
    ]
    if strict:
        raise ValueError("\n".join([*lines, "Mend these, or drop strict=True."]))
    warn("\n".join(lines))


def _percent(share: float) -> str:
    """Rounded down, so that a gap never reads as 100%."""
    return f"{math.floor(1000 * share) / 10:g}%"


def _unwatched(found: Matmuls) -> list[Matmul]:
    matmuls = [*(gemm.site for gemm in found.forward), *found.others]
    listed = (m for m in matmuls if m.reason and m.reason is not reasons.NOT_A_GEMM)
    return sorted(listed, key=lambda matmul: matmul.path)


def _flops(matmul: Matmul) -> int:
    return matmul.flops * math.prod(loop.length for loop in matmul.loops)


def _coverage(found: Matmuls) -> float:
    fates = [(gemm.matmul, gemm.site) for gemm in found.gemms]
    fates += [(matmul, matmul) for matmul in found.others]
    watched = sum(_flops(m) for m, site in fates if not site.reason and not site.is_attention)
    missed = sum(_flops(m) for m, site in fates if site.reason and site.reason.is_gap)
    return watched / (watched + missed) if watched + missed else float(bool(found.sites))


def _skipped(matmul: Matmul) -> Skipped:
    assert matmul.reason
    name = "" if matmul.reason is reasons.UNPAIRED else str(matmul.id())
    return Skipped(name, matmul.eqn.primitive.name, matmul.reason.text, matmul.scope.source)


def _site(matmul: Matmul, has_parts: bool) -> Site:
    x, w = (matmul.operand(side).aval for side in (1 - matmul.side, matmul.side))
    y = matmul.eqn.outvars[0].aval
    is_picked = bool(matmul.weight and not matmul.is_attention and not matmul.weight.is_one_matrix)
    return Site(
        name=str(matmul.id()),
        layers=tuple(map(str, matmul.layers)),
        primitive=matmul.eqn.primitive.name,
        activation_shape=x.shape,
        weight_shape=w.shape,
        output_shape=y.shape,
        activation_dtype=x.dtype,
        weight_dtype=w.dtype,
        output_dtype=y.dtype,
        flops=_flops(matmul) // max(len(matmul.layers), 1),
        wgrad_partial=matmul.is_repeated or is_picked or has_parts,
        source=matmul.scope.source,
    )
