"""Lines with a cursor."""

import bisect
from collections.abc import Callable, Sequence

from textual.message import Message

from rankscope_tui.widgets.lines import HEADER, DrawLine, Lines


class Rows(Lines, inherit_bindings=True):
    class Moved(Message):
        """The cursor is on another row."""

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id)
        self.cursor = 0
        self.shows_cursor = True

    def show(self, count: int, draw: DrawLine, *, header: bool = False) -> None:
        self.cursor = max(min(self.cursor, count - 1), 0)
        super().show(count, draw, header=header)

    def is_cursor(self, index: int) -> bool:
        return index == self.cursor and self.shows_cursor

    def move_to(self, index: int, *, centre: bool = True) -> None:
        index = max(min(index, self.count - 1), 0)
        before, self.cursor = self.cursor, index
        self.reveal(index, centre=centre)
        if index != before:
            self.refresh_line(before + self._header_height)
            self.refresh_line(index + self._header_height)
            self.post_message(self.Moved())

    def centre(self) -> None:
        self.scroll_to_line(self.cursor - self.page // 2)

    def reveal_up_to(self, last: int) -> None:
        """As much from the cursor to that row as fits."""
        self.reveal(last)
        self.reveal(self.cursor)

    def keep_on(self, index: int) -> None:
        """For new content: the cursor's row is now at `index`, and stays where it is on screen."""
        index = max(min(index, self.count - 1), 0)
        if shift := index - self.cursor:
            self.cursor = index
            self.scroll_to_line(self.scroll_offset.y + shift)
            self.reveal(index)
            self.refresh()

    def move_to_match(self, matches: Sequence[int], direction: int) -> bool:
        """`matches` ascend. Direction 0 goes forward, and may stay on the cursor's row."""
        if not matches:
            return False
        if direction < 0:
            position = bisect.bisect_left(matches, self.cursor) - 1
        else:
            position = bisect.bisect_left(matches, self.cursor + direction)
        self.move_to(matches[position % len(matches)])
        return True

    def move_to_next(self, is_match: Callable[[int], bool], direction: int) -> bool:
        """As `move_to_match`, but it looks no further than the nearest."""
        first, step = self.cursor + direction, direction or 1
        rows = ((first + at * step) % self.count for at in range(self.count))
        if (match := next(filter(is_match, rows), None)) is not None:
            self.move_to(match)
        return match is not None

    def action_move(self, lines: int) -> None:
        self.move_to(self.cursor + lines, centre=False)

    def clicked(self, index: int) -> None:
        if index != HEADER:
            self.move_to(index)

    def on_resize(self) -> None:
        if self.size.height:
            self.reveal(self.cursor, centre=True)
