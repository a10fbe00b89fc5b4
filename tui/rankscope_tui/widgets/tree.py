"""A table whose rows open to show the rows within them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from textual.binding import Binding, BindingType

from rankscope_tui.widgets.table import Column, Table

_MOST_INDENTED = 12


@dataclass(eq=False)
class Node:
    row: Any
    path: tuple[Hashable, ...]
    """Equal for the same row of another rank or reading."""
    children: "list[Node]" = field(default_factory=list)


def forest(title: str, rows: Iterable[Any], name_of: Callable[[Any], Hashable]) -> list[Node]:
    """From rows in tree order, each with its `depth`. Rows without one make a flat list."""
    ancestors = [Node(None, (title,))]
    for row in rows:
        del ancestors[getattr(row, "depth", 0) + 1 :]
        node = Node(row, (*ancestors[-1].path, name_of(row)))
        ancestors[-1].children.append(node)
        ancestors.append(node)
    return ancestors[0].children


def all_nodes(roots: Sequence[Node]) -> list[Node]:
    nodes = list(roots)
    for node in nodes:
        nodes += node.children
    return nodes


class Tree(Table[Node]):
    """Sorting keeps each row under its parent."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "toggle_row", "Open or fold the row", show=False),
        Binding("a", "toggle_all", "Open or fold all rows", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.opened: set[tuple[Hashable, ...]] = set()
        self._roots: Sequence[Node] = ()

    def plant(self, columns: Sequence[Column[Node]], roots: Sequence[Node]) -> None:
        self._roots = roots
        self.fill(columns, roots, lambda node: node.path)

    def margin(self, node: Node) -> str:
        """What stands before a row's name."""
        sign = ("▾ " if node.path in self.opened else "▸ ") if node.children else "  "
        return " " * min(len(node.path) - 2, _MOST_INDENTED) + sign

    def search(self, needle: str, direction: int) -> bool:
        """It also looks into folded rows, and opens those around a match."""
        nodes = list(self._walk(self._roots, everything=True))
        step, first = direction or 1, nodes.index(self.items[self.cursor]) + direction
        for offset in range(len(nodes)):
            node = nodes[(first + offset * step) % len(nodes)]
            if any(needle in str(column.cell(node)).lower() for column in self._columns):
                self.opened |= {node.path[:depth] for depth in range(len(node.path))}
                self.plant(self._columns, self._roots)
                self.move_to(self.items.index(node))
                return True
        return False

    def action_toggle_row(self) -> None:
        if (node := self.current) and node.children:
            self.opened ^= {node.path}
            self.plant(self._columns, self._roots)
            self.reveal_up_to(self.cursor + len(node.children) * (node.path in self.opened))

    def action_toggle_all(self) -> None:
        parents = {node.path for node in all_nodes(self._roots) if node.children}
        self.opened = self.opened - parents if parents <= self.opened else self.opened | parents
        self.plant(self._columns, self._roots)
        self.post_message(self.Moved())

    def _in_order(self, items: Sequence[Node]) -> list[Node]:
        return list(self._walk(self._roots))

    def _walk(self, roots: Sequence[Node], *, everything: bool = False) -> Iterator[Node]:
        pending = super()._in_order(roots)[::-1]
        while pending:
            node = pending.pop()
            yield node
            if node.children and (everything or node.path in self.opened):
                pending += super()._in_order(node.children)[::-1]
