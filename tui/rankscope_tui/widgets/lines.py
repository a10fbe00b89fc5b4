"""A scrolling list of any length that asks for a line only when it comes into view."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.color import Color
from textual.filter import LineFilter
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from rankscope_tui.looks import ACCENT, MUTED, concatenated, fitted_parts
from rankscope_tui.widgets.strips import strip_of

DrawLine = Callable[[int, int], Text]
"""From a line's index and the width."""

GUTTER = 2
HEADER = -1
_MOST_CACHED = 512
_CURSOR, _THUMB = Text("▶ ", ACCENT), Text("▐", MUTED)


def _filtered(filters: Sequence[LineFilter], background: Color, style: Style) -> Style:
    """By style and not by segment: a page has hundreds of segments and a handful of styles."""
    segments = [Segment(" ", style)]
    for line_filter in filters:
        segments = line_filter.apply(segments, background)
    return segments[0].style or style


class Lines(ScrollView, can_focus=True, inherit_bindings=False):
    DEFAULT_CSS = """
    Lines { height: 1fr; overflow-x: hidden; scrollbar-size: 0 0; }
    Lines > .lines--cursor { background: $primary 25%; }
    Lines:ansi > .lines--cursor { background: ansi_default; text-style: bold; }
    """
    COMPONENT_CLASSES: ClassVar[set[str]] = {"lines--cursor"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", "edge(-1)", show=False),
        Binding("end", "edge(1)", show=False),
    ]

    @dataclass
    class Clicked(Message):
        lines: "Lines"
        index: int
        """HEADER for the header."""
        x: int
        twice: bool

    @dataclass
    class Wheeled(Message):
        """The wheel turned with ctrl or shift held."""

        direction: int
        x: int
        zooms: bool

    class Scrolled(Message):
        """The wheel turned."""

    def __init__(self, id: str | None = None, *, can_focus: bool = True) -> None:
        super().__init__(id=id)
        self.can_focus = can_focus
        self.count = 0
        self._draw: DrawLine = lambda index, width: Text()
        self._header_height = 0
        self._strips: dict[tuple[int, int, bool, bool], Strip] = {}

    @property
    def line_width(self) -> int:
        return max(self.size.width - GUTTER - 1, 1)

    @property
    def page(self) -> int:
        return max(self.size.height - self._header_height, 1)

    def show(self, count: int, draw: DrawLine, *, header: bool = False) -> None:
        """With a header, `draw` is also asked for the line HEADER, which does not scroll."""
        self.count, self._draw, self._header_height = count, draw, int(header)
        self.virtual_size = Size(1, count + self._header_height)
        self.redraw()

    def show_texts(self, texts: Sequence[Text]) -> None:
        self.show(len(texts), lambda index, width: texts[index])

    def redraw(self) -> None:
        self._strips.clear()
        self.refresh()

    def redraw_line(self, index: int) -> None:
        self._strips = {key: strip for key, strip in self._strips.items() if key[0] != index}
        self.refresh_line(index + self._header_height)

    def scroll_to_line(self, top: int) -> None:
        self.scroll_to(y=max(top, 0), animate=False, immediate=True, force=True)

    def reveal(self, index: int, *, centre: bool = False) -> None:
        top = self.scroll_offset.y
        if not top <= index < top + self.page:
            nearest = index if index < top else index - self.page + 1
            self.scroll_to_line(index - self.page // 2 if centre else nearest)

    def is_cursor(self, index: int) -> bool:
        return False

    def action_move(self, lines: int) -> None:
        self.scroll_to_line(self.scroll_offset.y + lines)

    def action_page(self, direction: int) -> None:
        self.action_move(direction * self.page)

    def action_edge(self, direction: int) -> None:
        self.action_move(direction * self.count)

    def render_lines(self, crop: Region) -> list[Strip]:
        """Textual's own way, with borders and a scrollbar widget, doubles the cost of a page."""
        if not self.is_attached:  # a dialog's backdrop can outlast the screen that it shows
            return [Strip.blank(crop.width)] * crop.height
        width, base, top, thumb = self.line_width, self.rich_style, self._index_at(0), self._thumb
        filtered = functools.cache(
            functools.partial(_filtered, self.get_line_filters(), self.background_colors[1])
        )
        if len(self._strips) > _MOST_CACHED:
            self._strips.clear()
        strips = []
        for y in crop.line_range:
            index = HEADER if y < self._header_height else min(top + y, self.count)
            is_cursor = index < self.count and self.is_cursor(index)
            key = (index, width, is_cursor, y in thumb)
            if key not in self._strips:
                style = self.get_component_rich_style("lines--cursor") if is_cursor else base
                line = self._line_with_margins(*key)
                self._strips[key] = strip_of(line, GUTTER + width + 1, style, filtered)
            strips.append(self._strips[key].crop(crop.x, crop.right))
        return strips

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._strips.clear()

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and not self._is_on_scrollbar(event):
            index = HEADER if offset.y < self._header_height else self._index_at(offset.y)
            if index < self.count:
                self.clicked(index)
                self.post_message(self.Clicked(self, index, offset.x - GUTTER, event.chain > 1))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if self._is_on_scrollbar(event):
            self.capture_mouse()
            self.on_mouse_move(event)

    def on_mouse_move(self, event: events.MouseEvent) -> None:
        if self.app.mouse_captured is self:
            share = (event.y - self._header_height) / max(self.page - 1, 1)
            self.scroll_to_line(round(share * (self.count - self.page)))

    def on_mouse_up(self) -> None:
        self.release_mouse()

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._wheel(event, 1)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._wheel(event, -1)

    def _wheel(self, event: events.MouseEvent, direction: int) -> None:
        self.post_message(self.Scrolled())
        if event.ctrl or event.shift:
            event.stop().prevent_default()
            self.post_message(self.Wheeled(direction, event.x - GUTTER, zooms=event.ctrl))

    def clicked(self, index: int) -> None:
        """For subclasses, before the message goes out."""

    @property
    def _thumb(self) -> range:
        """The scrollbar's lines on screen."""
        page, hidden = self.page, self.count - self.page
        if hidden <= 0:
            return range(0)
        length = max(page * page // self.count, 1)
        first = self._header_height + round(self.scroll_offset.y * (page - length) / hidden)
        return range(first, first + length)

    def _is_on_scrollbar(self, event: events.MouseEvent) -> bool:
        return event.x == self.size.width - 1 and bool(self._thumb)

    def _line_with_margins(self, index: int, width: int, is_cursor: bool, has_thumb: bool) -> Text:
        line = self._draw(index, width) if index < self.count else ""
        parts = (*fitted_parts(line, width), _THUMB) if has_thumb else (line,)
        return concatenated((_CURSOR if is_cursor else "  ", *parts))

    def _index_at(self, y: int) -> int:
        return self.scroll_offset.y + y - self._header_height
