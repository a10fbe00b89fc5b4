"""The list of keys."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical

from rankscope_tui.dialogs.base import Dialog
from rankscope_tui.looks import ACCENT, HEADING, fit
from rankscope_tui.widgets.lines import Lines

_KEY_WIDTH = 16


class KeysDialog(Dialog[None]):
    DEFAULT_CSS = "KeysDialog Lines { height: auto; max-height: 100%; }"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("question_mark", "dismiss", "Close")]

    def __init__(self, sections: dict[str, Sequence[tuple[str, str]]]) -> None:
        """Each section has keys and what they do."""
        super().__init__()
        self._sections = sections

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_title, box.border_subtitle = "Keys", "↑↓ scroll · esc close"
            yield Lines()

    def on_mount(self) -> None:
        lines: list[Text] = []
        for title, keys in self._sections.items():
            lines += [Text(), Text(title, HEADING)]
            lines += [Text.assemble(fit(Text(key, ACCENT), _KEY_WIDTH), what) for key, what in keys]
        self.query_one(Lines).show_texts(lines[1:])
