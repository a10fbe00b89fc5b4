"""The top line: the screens, and whether the job is being followed."""

from dataclasses import dataclass

from rich.text import Text
from textual import events
from textual.message import Message

from rankscope_tui.looks import cut_start
from rankscope_tui.widgets.panel import Panel

TABS = ("verdict", "ranks", "collectives", "stacks", "timeline", "profile", "memory", "steps")
_SPACED_FROM = 88
_PADDED_FROM = 116
_SHORTEST_SOURCE = 12


class TabBar(Panel):
    DEFAULT_CSS = "TabBar { dock: top; padding: 0; background: $panel; }"

    @dataclass
    class Picked(Message):
        tab: str

    def __init__(self) -> None:
        super().__init__(self._draw_tabs)
        self._current, self._source, self._status = TABS[0], Text(), Text()
        self._ends: list[int] = []

    def set(self, current: str, source: Text, status: Text) -> None:
        if (current, source, status) != (self._current, self._source, self._status):
            self._current, self._source, self._status = current, source, status
            self.redraw()

    def on_click(self, event: events.Click) -> None:
        for tab, end in zip(TABS, self._ends, strict=False):
            if event.x < end:
                self.post_message(self.Picked(tab))
                return

    def _draw_tabs(self, width: int, height: int) -> list[Text]:
        line, self._ends = Text(), []
        gap, pad = " " * (width >= _SPACED_FROM), " " * (width >= _PADDED_FROM)
        for number, tab in enumerate(TABS, 1):
            label = Text.assemble((f"{pad}{number}{gap}", "yellow"), f"{tab.capitalize()}{pad}")
            line.append("" if pad else " ")
            line.append_text(Text(label.plain, "bold reverse") if tab == self._current else label)
            self._ends.append(line.cell_len)
        right, room = self._status, width - line.cell_len - self._status.cell_len - 6
        if room >= min(self._source.cell_len, _SHORTEST_SOURCE):
            right = Text.assemble(cut_start(self._source, room), "  ", self._status, " ")
        return [Text.assemble(line, " " * max(width - line.cell_len - right.cell_len, 1), right)]
