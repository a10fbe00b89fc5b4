"""The bottom line: the main keys. Unlike Textual's footer it fits any width, and mounts nothing."""

from rich.text import Text
from textual import events
from textual.binding import Binding

from rankscope_tui.widgets.panel import Panel

_ALWAYS_SHOWN = 2  # the last ones: the list of keys, and quitting


class KeyBar(Panel):
    DEFAULT_CSS = "KeyBar { dock: bottom; background: $panel; }"

    def __init__(self) -> None:
        super().__init__(self._draw_keys)
        self._ends: list[tuple[int, str]] = []

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.redraw())

    def on_click(self, event: events.Click) -> None:
        for end, key in self._ends:
            if event.x < end:
                self.app.simulate_key(key)
                return

    def _draw_keys(self, width: int, height: int) -> list[Text]:
        shown: dict[str, Binding] = {}
        for active in self.screen.active_bindings.values():
            if active.binding.show:
                shown.setdefault(active.binding.action, active.binding)
        labels = [(self._label(binding), binding.key) for binding in shown.values()]
        while sum(label.cell_len for label, _ in labels) > width + 2 and labels[_ALWAYS_SHOWN:]:
            del labels[-1 - _ALWAYS_SHOWN]
        line, self._ends = Text(), []
        for label, key in labels:
            line.append_text(label)
            self._ends.append((line.cell_len, key))
        return [line]

    def _label(self, binding: Binding) -> Text:
        key = self.app.get_key_display(binding)
        return Text.assemble((key, "bold yellow"), f" {binding.description}  ")
