"""What a plan gave each layer, the sums over those, and how many of them print."""

import collections
import dataclasses
import math
import re
from collections.abc import Container, Iterable, Sequence

from fp8debug.display import Parts, Table
from fp8debug.names import LayerId

FULL = "full precision"
FLOPS, BYTES = COSTS = "flops", "bytes"
_IN_A_LIST = 12  # More layers than this print as a grid.


@dataclasses.dataclass(frozen=True)
class Layer:
    """What one layer was given, and its size. Earlier formats lack the fields with defaults."""

    name: str
    recipe: str | None
    bits: float  # of an operand's element, the mean of the activation's and the weight's
    flops: float
    weight_bytes: float  # in its format, without the scales
    module: str  # the path of the Flax module that holds the weight
    scale_bytes: int | None = None  # of the weight
    group: int | None = None  # the same for layers that share an input
    shape: tuple[int, ...] = ()  # of the weight, as `[matrices, outputs, inputs]`
    sketch: tuple[float, ...] = ()  # of its values, if the plan may be exported
    product: str | None = None  # its kind, as `qwix_rules` tells them apart

    def __post_init__(self) -> None:
        vars(self).update(shape=tuple(self.shape), sketch=tuple(self.sketch))  # JSON has lists.

    @property
    def id(self) -> LayerId:
        """From the name, which is what a plan's file holds."""
        return LayerId.parse(self.name)

    @property
    def matrix(self) -> LayerId:
        """The same for all the uses of one weight."""
        return dataclasses.replace(self.id, use=0)

    @property
    def stored_bytes(self) -> float:
        return self.weight_bytes + (self.scale_bytes or 0)


def mean_bits(layers: Sequence[Layer]) -> float:
    return sum(layer.bits * layer.flops for layer in layers) / sum(each.flops for each in layers)


def copies(layers: Sequence[Layer], apart: Container[str]) -> list[Layer]:
    """Several uses of one weight in one format count once, unless remedies set them `apart`."""
    return list({(k.name if k.name in apart else k.matrix, k.recipe): k for k in layers}.values())


def elements(layers: Sequence[Layer]) -> int:
    return sum({layer.matrix: math.prod(layer.shape) for layer in layers}.values())


def bits_by(cost: str, layers: Sequence[Layer], apart: Container[str]) -> float:
    if cost == FLOPS:
        return mean_bits(layers)
    return 8 * sum(layer.stored_bytes for layer in copies(layers, apart)) / elements(layers)


def shares(layers: Sequence[Layer], field: str, names: Iterable[str]) -> dict[str | None, float]:
    totals: dict[str | None, float] = dict.fromkeys([None, *names], 0.0)
    for layer in layers:
        totals[layer.recipe] += getattr(layer, field)
    return {name: total / sum(totals.values()) for name, total in totals.items()}


def listed(layers: Sequence[Layer]) -> Parts:
    """A grid of blocks by kinds of layer for each stack, and then the layers outside those."""
    stacks = collections.defaultdict(lambda: collections.defaultdict(dict))
    for layer in layers if len(layers) > _IN_A_LIST else ():
        if place := _place(layer.id):
            stacks[place[0]][place[1]][place[2]] = layer
    shown = set()
    for stack, blocks in ((stack, blocks) for stack, blocks in stacks.items() if len(blocks) > 1):
        kinds = list(dict.fromkeys(kind for block in blocks.values() for kind in block))
        ends = [kind.rpartition("/")[2] for kind in kinds]
        labels = ends if len(set(ends)) == len(kinds) else kinds
        rows = [
            (number, *((own[kind].recipe or "full") if kind in own else "" for kind in kinds))
            for number, own in blocks.items()
        ]
        yield Table((stack or "block", *labels), rows, text_columns=1 + len(kinds))
        shown |= {layer for block in blocks.values() for layer in block.values()}
    named = collections.defaultdict(list)
    for layer in (layer for layer in layers if layer not in shown):
        named[layer.recipe or FULL].append(layer.name)
    commonest = None if shown else max(named, key=lambda name: len(named[name]))
    yield from (f"{name}: {', '.join(own)}" for name, own in named.items() if name != commonest)
    if commonest:
        yield f"{commonest}: {'the rest' if len(named) > 1 else 'all layers'}"


def _place(layer: LayerId) -> tuple[str, str, str] | None:
    """Its stack, its block and its kind: by its index, or by the first number in its path."""
    use = f"#{layer.use}" if layer.use else ""
    if layer.index:
        stack, _, kind = layer.path.partition("/")
        return (stack if kind else ""), ".".join(map(str, layer.index)), (kind or stack) + use
    found = re.fullmatch(r"(.*?)[/._]?(\d+)[/.](.+)", layer.path, re.DOTALL)
    return found and (found[1], found[2], found[3] + use)
