"""An area that does not scroll, and whose lines are drawn to fit it."""

from collections.abc import Callable, Sequence

from rich.text import Text
from textual.geometry import Size
from textual.strip import Strip
from textual.widget import Widget

from rankscope_tui.widgets.strips import strip_of


class Panel(Widget):
    DEFAULT_CSS = "Panel { height: 1; padding: 0 1; }"

    def __init__(self, draw: Callable[[int, int], Sequence[Text]], id: str | None = None) -> None:
        """`draw` is given the width and the height."""
        super().__init__(id=id)
        self._draw = draw
        self._drawn: tuple[Size, Sequence[Text]] | None = None

    def redraw(self) -> None:
        self._drawn = None
        self.refresh()

    def render_line(self, y: int) -> Strip:
        if self._drawn is None or self._drawn[0] != self.size:
            self._drawn = self.size, self._draw(*self.size)
        lines = self._drawn[1]
        return strip_of(lines[y] if y < len(lines) else Text(), self.size.width, self.rich_style)
