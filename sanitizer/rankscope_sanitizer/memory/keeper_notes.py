"""What the leaks sanitizer tells the analyzer."""

import enum
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rankscope.core.model.run import Rank

NOTE = "keepers"


class Keeping(str, enum.Enum):
    DIRECT = "direct"
    GRAPH = "graph"
    """The path leads to tensors whose autograd graph has saved the leaked ones."""
    CYCLE = "cycle"
    NATIVE = "native"
    NODES = "nodes"
    """This and DATA explain growth outside tensors."""
    DATA = "data"


class Keeper(NamedTuple):
    how: Keeping
    path: str
    bytes: int
    objects: int
    step: int = 0


def keepers_of(rank: "Rank") -> list[Keeper]:
    """Those of the latest search."""
    for note in reversed(rank.notes):
        if note.kind == NOTE:
            try:
                return [
                    Keeper(Keeping(how), str(path), int(size), int(count), note.step)
                    for how, path, size, count, *_ in note.data["found"]
                ]
            except (KeyError, OverflowError, TypeError, ValueError):
                continue
    return []
