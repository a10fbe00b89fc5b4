"""Rows in sortable columns."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from rich.text import Text
from textual.binding import Binding, BindingType

from rankscope_tui.looks import HEADING, concatenated, fitted_parts, plain
from rankscope_tui.widgets.lines import HEADER, Lines
from rankscope_tui.widgets.rows import Rows

T = TypeVar("T")

_GAP = 2


@dataclass(frozen=True)
class Column(Generic[T]):
    title: str
    width: int
    cell: Callable[[T], Text | str]
    number: Callable[[T], float] | None = None
    """A column of numbers stands to the right, and sorts by this with the largest first."""
    grows: bool = False
    """`width` is its least, and it shares what the others leave."""
    optional: int = 0
    """On a narrow screen, columns with a lower number get room first. 0 always stays."""
    smallest_first: bool = False
    cut: Callable[[Text, int], Text] | None = None
    """Shortens a cell whose end matters."""


class Table(Rows, Generic[T]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "sort_next", "Sort", tooltip="Sort by the next column (or click a title)"),
        Binding("S", "reverse", "Reverse the order", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.items: list[T] = []
        self._columns: Sequence[Column[T]] = ()
        self._identity: Callable[[T], Hashable] = lambda item: None
        self._layouts: dict[int, list[tuple[Column[T], int]]] = {}
        self._sorted_by: str | None = None
        self._reversed = False

    @property
    def current(self) -> T | None:
        return self.items[self.cursor] if self.items else None

    def fill(
        self, columns: Sequence[Column[T]], items: Sequence[T], identity: Callable[[T], Hashable]
    ) -> None:
        """Keeps the order that the user chose, and the cursor on its item."""
        was_on = self._identity(self.items[self.cursor]) if self.items else None
        self._columns, self._identity, self._layouts = columns, identity, {}
        self.items = self._in_order(items)
        self.show(len(self.items), self._line, header=True)
        self.keep_on(self.index_of(was_on) or 0)

    def index_of(self, key: Hashable) -> int | None:
        matches = (at for at, item in enumerate(self.items) if self._identity(item) == key)
        return next(matches, None)

    def search(self, needle: str, direction: int) -> bool:
        def is_match(index: int) -> bool:
            cells = (column.cell(self.items[index]) for column in self._columns)
            return any(needle in str(cell).lower() for cell in cells)

        return self.move_to_next(is_match, direction)

    def action_sort_next(self) -> None:
        titles = [column.title for column, _ in self._layout(self.line_width)]
        if titles:
            at = titles.index(self._sorted_by) + 1 if self._sorted_by in titles else 0
            self._sort(titles[at % len(titles)], reverse=False)

    def action_reverse(self) -> None:
        if column := self._sorted_column:
            self._sort(column.title, reverse=not self._reversed)
        elif self._columns:
            self._sort(self._columns[0].title, reverse=True)

    def on_lines_clicked(self, event: Lines.Clicked) -> None:
        if event.index == HEADER:
            event.stop()
            layout = self._layout(self.line_width)
            ends = itertools.accumulate(width + _GAP for _, width in layout)
            for (column, _), end in zip(layout, ends, strict=True):
                if event.x < end:
                    again = column.title == self._sorted_by and not self._reversed
                    self._sort(column.title, reverse=again)
                    return

    def _sort(self, title: str, *, reverse: bool) -> None:
        self._sorted_by, self._reversed = title, reverse
        self.items = self._in_order(self.items)
        self.cursor = 0
        self.scroll_to_line(0)
        self.redraw()
        self.post_message(self.Moved())

    @property
    def _sorted_column(self) -> Column[T] | None:
        """The user may have chosen it before the table was filled with other columns."""
        return next((column for column in self._columns if column.title == self._sorted_by), None)

    def _in_order(self, items: Sequence[T]) -> list[T]:
        column = self._sorted_column
        if column is None:
            return list(items)
        cell = column.cell
        key: Callable[[T], Any] = column.number or (lambda item: str(cell(item)).lower())
        return sorted(items, key=key, reverse=self._descends(column))

    def _descends(self, column: Column[T]) -> bool:
        return (column.number is not None and not column.smallest_first) != self._reversed

    def _layout(self, width: int) -> list[tuple[Column[T], int]]:
        spare, fitting = width + _GAP, set()
        for column in sorted(self._columns, key=lambda column: column.optional):
            if not column.optional or column.width + _GAP <= spare:
                spare -= column.width + _GAP
                fitting.add(column.title)
        columns = [column for column in self._columns if column.title in fitting]
        extra = spare // max(sum(column.grows for column in columns), 1)
        return [
            (column, max(column.width + extra * column.grows, min(column.width, 8)))
            for column in columns
        ]

    def _line(self, index: int, width: int) -> Text:
        if width not in self._layouts:
            self._layouts = {width: self._layout(width)}
        parts: list[Text | str] = []
        for column, room in self._layouts[width]:
            cell = self._title(column) if index == HEADER else column.cell(self.items[index])
            if column.cut and len(cell) > room:
                cell = column.cut(plain(cell) if isinstance(cell, str) else cell, room)
            parts += (*fitted_parts(cell, room, right=column.number is not None), " " * _GAP)
        return concatenated(parts[:-1])

    def _title(self, column: Column[T]) -> Text:
        if column.title != self._sorted_by:
            return Text(column.title, HEADING)
        return Text(f"{column.title}{'↓' if self._descends(column) else '↑'}", "bold underline")
