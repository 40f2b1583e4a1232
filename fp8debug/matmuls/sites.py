"""Finds the matmuls of a traced function, and names the ones that can be watched."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

import jax
import numpy as np

from fp8debug import compat
from fp8debug.compat import Eqn
from fp8debug.display import Displayed, Parts, Table
from fp8debug.ir.walker import Path
from fp8debug.matmuls.audit import Audit
from fp8debug.matmuls.forms import MATMULS, Views
from fp8debug.matmuls.origins import Origin, Weight
from fp8debug.messages import printable, typed


@dataclasses.dataclass(frozen=True)
class Loop:
    """A scan or a shard_map around a matmul."""

    path: Path
    length: int
    mesh_axes: tuple[str, ...] = ()  # empty for a scan
    mesh_sizes: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Matmul:
    """One matrix product of a jaxpr. It is a site unless `why_skipped` says otherwise."""

    path: Path
    eqn: Eqn
    operands: tuple[Origin, Origin]
    loops: tuple[Loop, ...]
    side: int  # which operand has the weight's role
    why_skipped: str
    weight: Weight | None  # None for a product of two activations, until it is named
    use: int = 0  # how many earlier sites have this weight
    is_attention: bool = False
    summed_over: frozenset[str] = frozenset()  # mesh axes that split the contraction
    audit: Audit | None = None  # if the program quantizes it itself

    @property
    def tap_path(self) -> Path:
        """The equation to tap: the product, or the call with a custom derivative that holds it."""
        return self.audit.path if self.audit else self.path

    @property
    def views(self) -> Views:
        views = MATMULS[self.eqn.primitive.name](self.eqn, self.side)
        assert views is not None
        return views

    @property
    def stack(self) -> tuple[int | Path, ...]:
        return self.weight.index if self.weight else ()

    def layer(self, iteration: Sequence[int] | None = None) -> str:
        """The name at one iteration of `loops`, as in `up@3`; with None, the stack's name."""
        at: dict[Any, int] = dict(
            zip((loop.path for loop in self.loops), iteration or (), strict=False)
        )
        strides = self.weight.strides if self.weight else ()
        index = [
            str(i if isinstance(i, int) else first + stride * at[i])
            for i, (first, stride) in zip(self.stack, strides, strict=False)
            if isinstance(i, int) or i in at
        ]
        suffix = f"@{'.'.join(index)}" if index else ""
        return f"{self.bare_name}{suffix}#{self.use}" if self.use else self.bare_name + suffix

    @property
    def key(self) -> str:
        """Unique, even where two scans share a stack: one that starts late has its first name."""
        starts_late = self.weight and any(first for first, _ in self.weight.strides[:-1])
        return self.layer([0] * len(self.loops) if starts_late else None)

    @property
    def bare_name(self) -> str:
        return self.weight.name if self.weight else ""

    def iterations(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*(range(loop.length) for loop in self.loops))

    @property
    def is_repeated(self) -> bool:
        """Whether a scan applies the same weight several times."""
        return any(not loop.mesh_axes and loop.path not in self.stack for loop in self.loops)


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
        where = f" at {self.source}" if self.source else ""
        return printable(f"{self.name or self.primitive}{where}: {self.reason}")


@dataclasses.dataclass(frozen=True, repr=False)
class Sites(Displayed, Sequence[Site]):
    """The sites of a function in trace order, and the matmuls that were `skipped`."""

    found: tuple[Site, ...]
    skipped: tuple[Skipped, ...]

    @overload
    def __getitem__(self, index: int) -> Site: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Site]: ...
    def __getitem__(self, index: int | slice) -> Site | Sequence[Site]:
        return self.found[index]

    def __len__(self) -> int:
        return len(self.found)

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
        yield Table(("site", "activation", "weight", "layers"), rows, text_columns=3)
        yield from (f"skipped {skipped}" for skipped in self.skipped)


def describe(matmuls: Sequence[Matmul]) -> Sites:
    """The public account of a function's matmuls."""
    skipped = [
        Skipped(m.layer(), m.eqn.primitive.name, m.why_skipped, compat.source_of(m.eqn))
        for m in matmuls
        if m.why_skipped
    ]
    return Sites(tuple(_site(m) for m in matmuls if not m.why_skipped), tuple(skipped))


def _site(matmul: Matmul) -> Site:
    eqn = matmul.eqn
    atoms = eqn.invars[1 - matmul.side], eqn.invars[matmul.side], eqn.outvars[0]
    x, w, y = (jax.ShapeDtypeStruct(a.aval.shape, a.aval.dtype) for a in atoms)  # pyright: ignore
    layers = tuple(dict.fromkeys(map(matmul.layer, matmul.iterations())))
    taps, _, depth = matmul.views.weight.shape(w.shape)
    depth *= taps if eqn.primitive.name == "conv_general_dilated" else 1
    runs = math.prod(loop.length for loop in matmul.loops) // max(len(layers), 1)
    partial = matmul.is_repeated or bool(matmul.weight and matmul.weight.selected)
    return Site(
        *(matmul.layer(), layers, eqn.primitive.name),
        *(x.shape, w.shape, y.shape),
        *(x.dtype, w.dtype, y.dtype),
        flops=2 * y.size * depth * runs,
        wgrad_partial=partial,
        source=compat.source_of(eqn),
    )
