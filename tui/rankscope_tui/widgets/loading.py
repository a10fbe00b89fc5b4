"""What is on screen until the input has been read."""

from rich.text import Text

from rankscope_tui.looks import ACCENT, MUTED, fit, plain
from rankscope_tui.widgets.panel import Panel

_REDRAW_S = 0.3
_WIDEST = 60


class Loading(Panel):
    DEFAULT_CSS = "Loading { height: 3; margin-top: 6; }"

    def __init__(self, source: str) -> None:
        super().__init__(self._draw_progress)
        self._source = source
        self._progress = self._shown = ("", 0.0)

    def report(self, what: str, done: int, total: int) -> None:
        """Any thread may call it."""
        self._progress = what, min(done / max(total, 1), 1)

    def on_mount(self) -> None:
        self.set_interval(_REDRAW_S, self._redraw_if_changed)

    def _redraw_if_changed(self) -> None:
        """Drawing takes the GIL from the reader, and on a busy host most of its processor time."""
        if self._shown != self._progress:
            self._shown = self._progress
            self.redraw()

    def _draw_progress(self, width: int, height: int) -> list[Text]:
        what, share = self._progress
        room = min(width, _WIDEST)
        filled = round(share * (room - 5))
        lines = [
            plain(f"Reading {self._source}", "bold"),
            Text.assemble(
                ("━" * filled, ACCENT), ("┄" * (room - 5 - filled), MUTED), f"{share:5.0%}"
            ),
            plain(what[-room:], MUTED),
        ]
        margin = " " * ((width - room) // 2)
        return [Text.assemble(margin, fit(one, room)) for one in lines]
