"""Asks for one of a list."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical

from rankscope_tui.dialogs.base import Dialog
from rankscope_tui.looks import fit
from rankscope_tui.widgets.rows import Rows


class Picker(Dialog[int]):
    DEFAULT_CSS = """
    Picker > Vertical { width: 100; }
    Picker Rows { height: auto; max-height: 100%; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "pick", "Pick")]

    def __init__(self, title: str, options: Sequence[Text], current: int) -> None:
        super().__init__()
        self._heading, self._options, self._list = title, options, Rows()
        self._list.cursor = current

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title, box.border_subtitle = self._heading, "enter pick · esc close"
            yield self._list

    def on_mount(self) -> None:
        self._list.show(len(self._options), lambda at, width: fit(self._options[at], width))

    def action_pick(self) -> None:
        self.dismiss(self._list.cursor)

    def on_lines_clicked(self) -> None:
        self.action_pick()
