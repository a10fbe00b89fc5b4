"""What is on screen until the input has been read."""

from rich.text import Text

from rankscope_tui.looks import ACCENT, MUTED, cut_start, fit, plain
from rankscope_tui.widgets.panel import Panel

_REDRAW_S = 0.3
_WIDEST = 60


class Loading(Panel):
    DEFAULT_CSS = "Loading { height: 3; margin-top: 6; }"

    def __init__(self, source: str) -> None:
        super().__init__(self._draw_progress)
        self._source = source
        self._progress = self._shown = ("", 0.0)
        self._obstacle = ""

    def wait(self, obstacle: str) -> None:
        self._obstacle = obstacle
        self.redraw()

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
        bar = Text.assemble(("━" * filled, ACCENT), ("┄" * (room - 5 - filled), MUTED))
        title, below = "Reading ", [bar.append(f"{share:5.0%}"), plain(what, MUTED)]
        if self._obstacle:
            title = "Waiting for the first dump in "
            below = [plain(self._obstacle, MUTED), Text("q quits.", MUTED)]
        name = cut_start(plain(self._source), room - len(title))
        lines = [Text.assemble(title, name, style="bold"), *below]
        margin = " " * ((width - room) // 2)
        return [Text.assemble(margin, fit(cut_start(line, room), room)) for line in lines]
