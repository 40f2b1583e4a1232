"""A layer's identity, and the name that it prints as."""

import dataclasses
import re

_NAME = re.compile(r"(.*?)(?:@(\d+(?:\.\d+)*))?(?:#(\d+))?(?:\[expert (\d+)\])?", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class LayerId:
    """Prints as `blocks/up@3#1`: the second use of the fourth matrix of the leaf `blocks/up`."""

    path: str
    index: tuple[int, ...] = ()  # in a stack of layers
    use: int = 0  # how many earlier sites have the same weight
    expert: int | None = None  # in a record of one expert alone

    def __str__(self) -> str:
        index = f"@{'.'.join(map(str, self.index))}" if self.index else ""
        use = f"#{self.use}" if self.use else ""
        expert = "" if self.expert is None else f"[expert {self.expert}]"
        return self.path + index + use + expert

    @classmethod
    def parse(cls, name: str) -> "LayerId":
        """For names that arrive as text: those that a file holds, or that a user types."""
        match = _NAME.fullmatch(name)
        assert match is not None
        path, index, use, expert = match.groups()
        indices = tuple(map(int, index.split("."))) if index else ()
        return cls(path, indices, int(use or 0), None if expert is None else int(expert))
