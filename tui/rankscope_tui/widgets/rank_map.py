"""Every rank as one sign, in a block for each host."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from rankscope.core.text import rank_ranges
from rankscope_tui.looks import MUTED, STATES, concatenated, fitted_parts, plain
from rankscope_tui.models.rank_rows import RankRow
from rankscope_tui.widgets.lines import Lines

_LONGEST_HOST = 16
_HOSTLESS_BLOCK = 8
_GAP = 2


class _Block(NamedTuple):
    label: str
    ranks: Sequence[RankRow]


class RankMap(Lines):
    DEFAULT_CSS = "RankMap { height: auto; max-height: 35%; }"

    def __init__(self) -> None:
        super().__init__(can_focus=False)
        self._rows: Sequence[RankRow] = ()
        self._lines: list[list[_Block]] = []
        self._line_of: dict[int, int] = {}
        self._current = -1
        self._label_width = self._block_width = self._laid_out_for = 0

    def fill(self, rows: Sequence[RankRow]) -> None:
        self._rows = rows
        self._lay_out()

    def point_at(self, number: int) -> None:
        before, self._current = self._current, number
        for line in {self._line_of.get(before), self._line_of.get(number)}:
            if line is not None:
                self.redraw_line(line)
        self.reveal(self._line_of.get(number, 0))

    def rank_at(self, line: int, x: int) -> int | None:
        block, within = divmod(x, self._block_width)
        blocks, position = self._lines[line], within - self._label_width - 1
        if 0 <= block < len(blocks) and 0 <= position < len(blocks[block].ranks):
            return blocks[block].ranks[position].number
        return None

    def on_resize(self) -> None:
        if self._laid_out_for != self.size.width:
            self._lay_out()
        self.reveal(self._line_of.get(self._current, 0), centre=True)

    def _lay_out(self) -> None:
        self._laid_out_for = self.size.width
        width = (self.size.width or self.app.size.width) - 3  # the gutter and a scrollbar
        blocks = list(_blocks(self._rows, max(width - _LONGEST_HOST - 1, 1)))
        longest = max((len(block.label) for block in blocks), default=0)
        self._label_width = min(longest, _LONGEST_HOST)
        most = max((len(block.ranks) for block in blocks), default=0)
        self._block_width = self._label_width + 1 + most + _GAP
        across = max((width + _GAP) // self._block_width, 1)
        self._lines = [blocks[at : at + across] for at in range(0, len(blocks), across)]
        self._line_of = {
            rank.number: index
            for index, line in enumerate(self._lines)
            for block in line
            for rank in block.ranks
        }
        self.show(len(self._lines), self._line)

    def _line(self, index: int, width: int) -> Text:
        parts: list[Text | str] = []
        for label, ranks in self._lines[index]:
            # Hosts differ at the end of their names.
            label = label if len(label) <= _LONGEST_HOST else f"…{label[1 - _LONGEST_HOST :]}"
            parts += fitted_parts(plain(label, MUTED), self._label_width, right=True)
            gap = " " * (self._block_width - self._label_width - 1 - len(ranks))
            parts += (" ", self._signs(ranks), gap)
        return concatenated(parts)

    def _signs(self, ranks: Sequence[RankRow]) -> Text:
        signs = Text()
        runs = itertools.groupby(ranks, lambda rank: (rank.state, rank.number == self._current))
        for (state, is_current), alike in runs:
            sign, style = STATES[state]
            signs.append(sign * len(list(alike)), f"{style} reverse" if is_current else style)
        return signs


def _blocks(rows: Sequence[RankRow], longest: int) -> Iterator[_Block]:
    on_host: dict[str, list[RankRow]] = {}
    for row in rows:
        on_host.setdefault(row.host, []).append(row)
    for host, ranks in on_host.items():
        size = longest if host else _HOSTLESS_BLOCK
        for at in range(0, len(ranks), size):
            part = ranks[at : at + size]
            yield _Block(_short(host) or rank_ranges(row.number for row in part), part)


def _short(host: str) -> str:
    name = host.partition(".")[0]
    return host if name.isdigit() else name
