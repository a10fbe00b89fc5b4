"""Asks for a line of text, at the bottom of the screen."""

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Input, Label

from rankscope_tui.dialogs.base import Dialog


class Prompt(Dialog[str]):
    DEFAULT_CSS = """
    Prompt { align: left bottom; background: transparent; }
    Prompt > Horizontal { height: 1; background: $surface; }
    Prompt Label { padding: 0 1; text-style: bold; }
    Prompt Input { width: 1fr; }
    """

    def __init__(self, label: str, example: str) -> None:
        super().__init__()
        self._label, self._example = label, example

    def compose(self) -> ComposeResult:
        with Horizontal():
            yield Label(self._label, markup=False)
            yield Input(placeholder=self._example, compact=True)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip())
