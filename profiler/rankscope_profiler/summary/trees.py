"""Trees as tables: each row comes before the rows below it, and says how deep it lies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

Name = TypeVar("Name")


class Branch(Protocol):
    @property
    def depth(self) -> int: ...


BranchT = TypeVar("BranchT", bound=Branch)


def in_tree_order(weights: Mapping[tuple[Name, ...], float]) -> Iterator[tuple[Name, ...]]:
    """The paths, with the heaviest of each level first. A path without its parent is left out."""
    children: dict[tuple[Name, ...], list[tuple[Name, ...]]] = {}
    for path in sorted(weights, key=lambda path: -weights[path]):
        children.setdefault(path[:-1], []).append(path)
    pending = children.get((), [])[::-1]
    while pending:
        path = pending.pop()
        yield path
        pending += children.get(path, [])[::-1]


def heaviest(
    rows: Sequence[BranchT], count: int, weight: Callable[[BranchT], float]
) -> list[BranchT]:
    """That many rows, with the rows above them."""
    chosen = set(sorted(range(len(rows)), key=lambda index: -weight(rows[index]))[:count])
    above: list[int] = []
    for index, row in enumerate(rows):
        above[row.depth :] = [index]
        if index in chosen:
            chosen.update(above)
    return [rows[index] for index in sorted(chosen)]
