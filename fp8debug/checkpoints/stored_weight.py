"""A weight of a checkpoint, with the tensors that belong to it and whether their shapes agree."""

import dataclasses
import math
from functools import cached_property

import numpy as np

from fp8debug.checkpoints import layouts
from fp8debug.checkpoints.declared import Declared
from fp8debug.checkpoints.layouts import ALL, WeightLayout
from fp8debug.checkpoints.packing import Packing
from fp8debug.checkpoints.tensor_files import Stored
from pallas_kernels.tile import Block


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """A tensor to audit. One with a `layout` is quantized, though its scales may be missing."""

    key: str  # its name in the unquantized model
    stored: Stored
    layout: WeightLayout | None = None
    scale: Stored | None = None
    tensor_scale: Stored | None = None
    input_scale: Stored | None = None
    zero_point: Stored | None = None
    declared: Declared = dataclasses.field(default_factory=Declared)
    groups: Stored | None = None  # the block of each column, where columns were taken out of order
    stated_shape: tuple[int, ...] | None = None  # where the words do not show it
    scale_of_scales: Stored | None = None  # where `scale` was itself decoded from codes
    others: tuple[Stored, ...] = ()  # that belong to it too
    bias_shape: tuple[int, ...] | None = None
    is_in_out: bool = False  # though its name does not say so
    is_stacked_inside: bool = False  # its layers lie along axis 1
    idle_scale: Stored | None = None  # beside a weight that is not stored as codes

    @property
    def name(self) -> str:
        return self.stored.name

    @cached_property
    def packing(self) -> Packing:
        """Without a layout, each word is a value."""
        found = self.layout and layouts.packing_of(self.stored.dtype, self.layout.packings)
        return found or Packing(self.stored.dtype)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape
        if self.layout and self.layout.has_block_axis:
            shape = *shape[:-2], shape[-2] * shape[-1]
        return self.stated_shape or (self.packing.shape(shape) if self.layout else shape)

    @cached_property
    def blocked_shape(self) -> tuple[int, ...]:
        """Its shape, or one of the same size in which no block runs from one row into the next."""
        if not (self.layout and self.layout.is_flat and self.declared.block):
            return self.shape
        size, width = math.prod(self.shape), self.declared.block[1]
        if len(self.shape) > 1 and self.shape[-1] % width == 0:
            return self.shape
        return (1, size) if size % width else (size // width, width)

    @cached_property
    def blocks_to_try(self) -> tuple[Block, ...]:
        assert self.layout is not None
        if self.declared.block and not self.layout.has_fixed_block:
            return (self.declared.block,)
        if self.layout.blocks:
            return self.layout.blocks
        if self.groups and (width := int(np.count_nonzero(self.groups.read() == 0))):
            return ((1, width),)
        count = self.scale.shape[-1] if self.scale and len(self.scale.shape) > 1 else 1
        is_even = count > 1 and self.shape[-1] % count == 0
        return (ALL, ALL), (1, ALL), (1, self.shape[-1] // count if is_even else 128)

    @cached_property
    def block(self) -> Block | None:
        """None if the scales are missing, or fit no block."""
        shape = self.blocked_shape
        fits = lambda block: self.scale and layouts.fits(self.scale.shape, block, shape)
        return next(filter(fits, self.blocks_to_try), None)

    @property
    def has_its_tensor_scale(self) -> bool:
        if self.tensor_scale is None:
            return not (self.layout and self.layout.tensor_scale)
        return layouts.fits(self.tensor_scale.shape, (ALL, ALL), self.shape)

    @property
    def zero_point_packing(self) -> Packing | None:
        if not (self.layout and self.zero_point):
            return None
        return layouts.packing_of(self.zero_point.dtype, self.layout.zero_point_packings)

    @property
    def has_its_zero_points(self) -> bool:
        assert self.layout is not None
        if self.zero_point is None:
            return not (self.layout.needs_zero_points or self.declared.has_zero_points)
        if not ((packing := self.zero_point_packing) and self.block):
            return True
        return layouts.fits(self.zero_point.shape, self.block, self.shape, packing)

    @cached_property
    def has_its_groups(self) -> bool:
        """Whether its columns, sorted by their groups, fill one block after another."""
        if self.groups is None or self.block is None:
            return self.groups is not None or not self.declared.has_groups
        groups = self.groups.read()
        in_order = np.arange(self.shape[-1]) // self.block[1]
        return bool(np.all(groups == -1)) or np.array_equal(np.sort(groups, None), in_order)

    @property
    def is_well_formed(self) -> bool:
        """Going by shapes alone."""
        return bool(self.block) and self.has_its_tensor_scale and self.has_its_zero_points

    @property
    def scales(self) -> list[Stored]:
        found = self.scale, self.scale_of_scales, self.tensor_scale, self.input_scale
        return [scale for scale in found if scale]

    @property
    def tensors(self) -> list[Stored]:
        """All that belong to it."""
        found = self.stored, *self.scales, self.zero_point, self.groups, *self.others
        return [tensor for tensor in found if tensor]
