"""A matrix product as the program has it, and the layer that it is at each iteration."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from fp8debug.compat import Eqn
from fp8debug.names import LayerId
from fp8debug.program.ir import containers
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.expressions import Expression
from fp8debug.program.ir.flow import Scope
from fp8debug.program.matmuls.forms import Convolution, Form, Views
from fp8debug.program.matmuls.origins import Origin, Weight
from fp8debug.program.matmuls.reasons import Reason
from fp8debug.program.matmuls.splits import Splits

Iteration = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Loop:
    """A scan or a shard_map around a matmul."""

    path: Path
    length: int
    mesh: tuple[tuple[str, int], ...] = ()  # a shard_map's axes, with their sizes

    def shard(self, index: int) -> dict[str, range]:
        """Each mesh axis as `range(the shard's coordinate, the axis's size)`."""
        coordinates = np.unravel_index(index, [size for _, size in self.mesh]) if self.mesh else ()
        return {a: range(int(i), size) for (a, size), i in zip(self.mesh, coordinates, strict=True)}


def loops_around(scope: Scope) -> tuple[Loop, ...]:
    def loop(path: Path, eqn: Eqn) -> Loop:
        if "length" in eqn.params:
            return Loop(path, eqn.params["length"])
        mesh = tuple((axis, eqn.params["mesh"].shape[axis]) for axis in containers.shard_axes(eqn))
        return Loop(path, math.prod(size for _, size in mesh), mesh)

    return tuple(loop(f.path, f.eqn) for f in scope.within(Control.SCAN, Control.SHARDS))


@dataclasses.dataclass(frozen=True, eq=False)
class Matmul:
    """One in a forward pass is a site, unless it has a `reason` not to be."""

    scope: Scope
    form: Form | None  # None for a call that cannot be read
    inputs: Sequence[Expression]  # the equation's
    origins: tuple[Origin, ...]  # of the two operands
    side: int  # which operand has the weight's role
    reason: Reason | None
    weight: Weight | None  # None for a product of two activations, until it is named
    flops: int  # of one run on one shard
    use: int = 0  # how many earlier sites have this weight
    is_attention: bool = False
    summed_over: frozenset[str] = frozenset()  # mesh axes that split the contraction
    splits: tuple[Splits, ...] = ({}, {})  # of the two operands, inside a `shard_map`

    @property
    def path(self) -> Path:
        return self.scope.path

    @property
    def eqn(self) -> Eqn:
        return self.scope.eqn

    @property
    def views(self) -> Views:
        views = self.form and self.form.views(self.side)
        assert views
        return views

    def operand(self, side: int) -> Expression:
        assert self.form
        return self.inputs[self.form.operands[side]]

    @functools.cached_property
    def loops(self) -> tuple[Loop, ...]:
        return loops_around(self.scope)

    def iterations(self) -> Iterator[Iteration]:
        return itertools.product(*(range(loop.length) for loop in self.loops))

    @functools.cached_property
    def stack_loops(self) -> frozenset[Path]:
        """The loops whose iterations have different matrices of the weight."""
        levels = self.weight.levels if self.weight else ()
        splits = (level.axis.split for level in levels)
        stages = {split.loop for split in splits if split and split.is_pipeline}
        return frozenset({level.loop for level in levels if level.loop} | stages)

    @property
    def stage_axes(self) -> frozenset[str]:
        """The mesh axes whose shards are stages of a pipeline, with layers of their own."""
        splits = (level.axis.split for level in (self.weight.levels if self.weight else ()))
        return frozenset(
            a for split in splits if split and split.is_pipeline for a in split.mesh_axes
        )

    def id(self, iteration: dict[Path, int] | None = None) -> LayerId:
        """The layer at an iteration of the loops; with None, the stack of all."""
        if not self.weight:
            return LayerId("")
        at = iteration or {}
        shards = (loop.shard(at[loop.path]) for loop in self.loops if loop.path in at)
        shard = {axis: place for each in shards for axis, place in each.items()}
        places = [level.place(at, shard) for level in self.weight.levels]
        if iteration is not None and None in places:  # What follows would read as another's index.
            places = places[: places.index(None)]
        return LayerId(self.weight.name, tuple(i for i in places if i is not None), self.use)

    @functools.cached_property
    def layers(self) -> tuple[LayerId, ...]:
        lengths = [loop.length if loop.path in self.stack_loops else 1 for loop in self.loops]
        paths = [loop.path for loop in self.loops]
        every = itertools.product(*map(range, lengths))
        return tuple(dict.fromkeys(self.id(dict(zip(paths, i, strict=True))) for i in every))

    @property
    def key(self) -> str:
        """Unique, even where two scans share a stack: one that starts late has its first name."""
        stack = self.id()
        starts_late = self.layers and any(self.layers[0].index[len(stack.index) :])
        return str(self.layers[0] if starts_late else stack)

    @property
    def is_tiled(self) -> bool:
        """Whether its batch axis counts pieces of the contraction, which are summed later."""
        if not (weight := self.origins[self.side].weight):
            return False
        view = self.views.second
        batch, columns = (
            {weight.axes[i].leaf for i in axes} for axes in (view.batch, view.columns)
        )
        return self.origins[self.side].is_rounded and bool(batch & columns - {None})

    @property
    def is_repeated(self) -> bool:
        """Whether a loop applies the same weight several times."""
        scans = (loop for loop in self.loops if not loop.mesh)
        repeats = any(loop.path not in self.stack_loops for loop in scans)
        return repeats or bool(self.scope.within(Control.WHILE))


def flops_of(eqn: Eqn, form: Form, side: int, inputs: Sequence[Expression]) -> int:
    if not (views := form.views(side) or form.views(1 - side)):
        return 0
    second = inputs[form.operands[side if form.views(side) else 1 - side]]
    taps, _, depth = views.second.shape(second.aval.shape)
    size = math.prod(eqn.outvars[0].aval.shape)
    return 2 * size * depth * (taps if isinstance(form, Convolution) else 1)
