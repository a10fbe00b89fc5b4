"""A stack, and the source of the frame under the cursor."""

import functools
from typing import ClassVar

from rich.syntax import Syntax
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical

from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.source_lines import source_file
from rankscope.core.text import printable
from rankscope_tui import code
from rankscope_tui.dialogs.base import Dialog
from rankscope_tui.looks import cut_line, cut_start, fit, plain, rule
from rankscope_tui.widgets.lines import Lines
from rankscope_tui.widgets.panel import Panel
from rankscope_tui.widgets.rows import Rows

_LONGEST_HIGHLIGHTED = 1500  # lines; the highlighter takes about a second for ten thousand
_SHIFT = 20


class SourceDialog(Dialog[None]):
    DEFAULT_CSS = """
    SourceDialog > Vertical { width: 100%; max-width: 140; height: 100%; }
    SourceDialog Rows { height: auto; max-height: 30%; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left,h", "shift(-1)", "Left"),
        Binding("right,l", "shift(1)", "Right"),
    ]

    def __init__(self, title: str, stack: Stack, frame: Frame | None, recorded_at: int) -> None:
        super().__init__()
        self._heading, self._recorded_at = title, recorded_at
        self._frames, self._shift = stack[::-1], 0
        self._list, self._source = Rows(), Lines("source")
        self._path = Panel(self._draw_path)
        first = frame if frame in stack else user_frame(stack)
        self._list.cursor = len(stack) - 1 - stack.index(first or stack[0])

    @property
    def frame(self) -> Frame:
        return self._frames[self._list.cursor]

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title = plain(f"Stack of {self._heading}, outermost first")
            box.border_subtitle = "↑↓ frame · ←→ long lines · tab scroll the source · esc close"
            yield from (self._list, self._path, self._source)

    def on_mount(self) -> None:
        self._list.show(
            len(self._frames), lambda at, width: cut_line(code.frame_label(self._frames[at]), width)
        )
        self.on_rows_moved()

    def on_rows_moved(self) -> None:
        frame = self.frame
        lines = source_file(frame.file, self._recorded_at)
        if 0 < frame.line <= len(lines):
            texts = _highlighted(lines) if len(lines) <= _LONGEST_HIGHLIGHTED else None

            def draw(at: int, width: int) -> Text:
                text = texts[at] if texts else plain(lines[at].expandtabs(4))
                text = text[self._shift :] if self._shift < len(text) else Text()
                return fit(code.numbered(at + 1, text, marked=at + 1 == frame.line), width)

            self._source.show(len(lines), draw)
        else:
            self._source.show_texts([code.why_no_source(frame)])
        self._path.redraw()
        self.call_after_refresh(self._centre)

    def action_shift(self, direction: int) -> None:
        self._shift = max(self._shift + direction * _SHIFT, 0)
        self._source.redraw()

    def _centre(self) -> None:
        self._source.scroll_to_line(self.frame.line - 1 - self._source.page // 2)

    def _draw_path(self, width: int, height: int) -> list[Text]:
        path = plain(f"{self.frame.file}:{self.frame.line}", "bold")
        return [rule(cut_start(path, max(width - 6, 2)), width)]


@functools.lru_cache(maxsize=8)
def _highlighted(lines: tuple[str, ...]) -> list[Text]:
    source = "\n".join(printable(line.expandtabs(4)) for line in lines)
    text = Syntax("", "python", theme="ansi_dark").highlight(source + "\n")
    return list(text.split("\n", allow_blank=True))
