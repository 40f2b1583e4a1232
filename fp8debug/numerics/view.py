"""How a tensor of any rank is seen as a stack of matrices, which is what a recipe quantizes."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from pallas_kernels.tile import Ranks, Stack


@dataclasses.dataclass(frozen=True)
class View:
    """Sorts a tensor's axes into `[batch, rows, columns]`. Rowwise blocks run along the columns.

    No block crosses from one matrix of the batch to the next. Inside a `shard_map`, the three
    `*_mesh` fields name the mesh axes over which each group is split.
    """

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    batch_mesh: tuple[str, ...] = ()
    row_mesh: tuple[str, ...] = ()
    column_mesh: tuple[str, ...] = ()
    # Mesh axes that split an inner axis of their group, the innermost first, each with how many
    # neighbours of the group lie together on a shard. Where the axis is not known, that
    # is negative: a number that divides the run, whichever axis it is.
    runs: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(
        cls, ndim: int, columns: Sequence[int] | None = None, batch: Sequence[int] = ()
    ) -> "View":
        """The view whose rows are all the other axes. The columns default to the last axis."""
        columns = tuple(range(ndim)[-1:] if columns is None else columns)
        rows = tuple(axis for axis in range(ndim) if axis not in (*columns, *batch))
        return cls(tuple(batch), rows, columns)

    @property
    def order(self) -> tuple[int, ...]:
        return self.batch + self.rows + self.columns

    @property
    def ranks(self) -> Ranks:
        return len(self.batch), len(self.rows), len(self.columns)

    @property
    def meshes(self) -> tuple[tuple[str, ...], ...]:
        return self.batch_mesh, self.row_mesh, self.column_mesh

    @property
    def T(self) -> "View":
        turned = self.batch, self.columns, self.rows, self.batch_mesh, self.column_mesh
        return View(*turned, self.row_mesh, self.runs)

    def renumbered(self, order: Sequence[int]) -> "View":
        """The view of `x`, if this is that of `x.transpose(order)`."""
        batch, rows, columns = (
            tuple(order[a] for a in g) for g in (self.batch, self.rows, self.columns)
        )
        return dataclasses.replace(self, batch=batch, rows=rows, columns=columns)

    def splits(self, group: int, shape: Sequence[int]) -> list[tuple[str, int]]:
        """The mesh axes of a group, the innermost first, each with its run in one shard."""
        inner = {name: run for name, run in self.runs if name in self.meshes[group]}
        if unknown := [name for name, run in inner.items() if run < 0]:
            raise ValueError(
                f"Cannot tell which axis of a tensor the mesh axis {unknown[0]!r} splits, so its "
                "shards cannot be put in order. Wrap the function that holds the shard_map, and "
                "let in_specs do the splitting."
            )
        outer = (name for name in reversed(self.meshes[group]) if name not in inner)
        return [*inner.items(), *((name, shape[group]) for name in outer)]

    def cuts(self, group: int, shape: Sequence[int], side: int) -> bool:
        """Whether the edge of a shard of this shape falls inside a block with this side."""
        runs, whole = dict(self.runs), self.shape(shape)[group]
        return any(runs.get(name, whole) % side for name in self.meshes[group])

    @property
    def is_stored_transposed(self) -> bool:
        """Whether the rows are innermost in memory, as in a `[in, out]` kernel."""
        return max(self.rows, default=-1) > max(self.columns, default=-1)

    def shape(self, shape: Sequence[int]) -> tuple[int, int, int]:
        size = lambda axes: math.prod(shape[axis] for axis in axes)
        return size(self.batch), size(self.rows), size(self.columns)

    def stack(self, x: jax.Array) -> Stack:
        return Stack(x.transpose(self.order), self.ranks)

    def matrices(self, x: jax.Array) -> jax.Array:
        return x.transpose(self.order).reshape(self.shape(x.shape))

    def restore(self, matrices: jax.Array, shape: Sequence[int]) -> jax.Array:
        """The inverse of `matrices` or `stack`, for a tensor of this shape."""
        permuted = matrices.reshape([shape[axis] for axis in self.order])
        return permuted.transpose(tuple(np.argsort(self.order).tolist()))
