"""The keys as `?` lists them."""

from collections.abc import Iterator

from textual.binding import Binding
from textual.widget import Widget

EVERYWHERE = (
    ("1-8", "Go to a screen; esc goes back"),
    ("↑ ↓ j k", "Move; also pgup, pgdn, home, end and the mouse"),
    ("/  n  N", "Search; next and previous match"),
    ("/step 73", "Find that step, on this screen and the next ones"),
    ("[  ]", "Previous and next rank"),
    ("r", "Choose ranks, such as 0-3,7"),
    ("A", "Switch to another attempt of the job"),
    ("e", "Export the selection for Perfetto"),
    ("p  ctrl+r", "Pause or resume following a job; read it again"),
    ("end", "Keep up with a running job again"),
    ("t", "Light or dark theme"),
    ("q", "Quit"),
)


def keys_of(view: Widget) -> Iterator[tuple[str, str]]:
    """Bindings with the same text share a line."""
    keys_for: dict[str, list[str]] = {}
    for node, binding, _, _ in view.screen.active_bindings.values():
        is_own = view in node.ancestors_with_self and not binding.action.startswith("app.")
        if is_own and (text := _text(binding)):
            keys_for.setdefault(text, []).append(view.app.get_key_display(binding))
    for text, keys in keys_for.items():
        yield "  ".join(dict.fromkeys(keys)), text


def _text(binding: Binding) -> str:
    return binding.tooltip or binding.description
