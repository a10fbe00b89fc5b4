"""Styles and small pieces of text. Each meaning has a word or a sign as well as a colour."""

import functools
import re
import zlib
from collections.abc import Iterable

from rich.cells import cell_len
from rich.color import parse_rgb_hex
from rich.terminal_theme import TerminalTheme
from rich.text import Span, Text

from rankscope.core.text import printable

BAD = "bold red"
WARNING = "bold yellow"
GOOD = "green"
ACCENT = "cyan"
MUTED = "bright_black"
HEADING = "bold"
_HUES = ("blue", "green", "cyan", "magenta", "yellow")
_LAST_PLACE = re.compile(r".*?\.\w+:\d+( > \S+:\d+)?")

SEVERITIES = {"error": ("✗", BAD), "warning": ("!", WARNING), "info": ("i", ACCENT)}
ROLES = {"culprit": BAD, "suspect": WARNING}
STATES = {
    "running": ("●", GOOD),
    "waiting": ("○", "yellow"),
    "stuck": ("■", BAD),
    "dead": ("✗", "bold magenta"),
    "exited": ("□", MUTED),
    "finished": ("✓", GOOD),
    "missing": ("?", WARNING),
    "unknown": ("-", MUTED),
}


def _palette(background: str, foreground: str, muted: str, colours: str) -> TerminalTheme:
    back, fore, grey, *hues = map(parse_rgb_hex, (background, foreground, muted, *colours.split()))
    return TerminalTheme(back, fore, [back, *hues, fore], [grey, *hues, fore])


# Textual turns the colour names above into these, so one style suits both themes.
DARK = _palette("121212", "e0e0e0", "8f969e", "ff7b72 7ec980 e3b341 79aaf7 d2a8ff 62c6d4")
LIGHT = _palette("e0e0e0", "1f2328", "565e67", "b3121f 116329 7d4e00 0550ae 7436c4 0a626e")


def plain(text: str, style: str = "") -> Text:
    """Whatever comes from an input goes through here, and so is never markup or a control code."""
    return Text(printable(text), style)


def fit(text: Text | str, width: int, *, right: bool = False) -> Text:
    """Exactly that wide."""
    return concatenated(fitted_parts(text, width, right=right))


def fitted_parts(text: Text | str, width: int, *, right: bool = False) -> tuple[Text | str, ...]:
    """For a line of many cells, where a `Text` for each would be most of the cost."""
    if width <= 0:
        return ()
    if isinstance(text, str) and not text.isprintable():
        text = printable(text)
    characters = text if isinstance(text, str) else text.plain
    spare = width - (len(characters) if characters.isascii() else cell_len(characters))
    if spare < 0:
        text = Text(text) if isinstance(text, str) else text.copy()
        text.truncate(width, overflow="ellipsis")
    return (" " * spare, text) if right else (text, " " * spare)


def cut_start(text: Text, width: int) -> Text:
    """At most that wide. Paths of files and of modules differ at their ends."""
    if text.cell_len <= width:
        return text
    start = max(len(text) - width + 1, 1)
    while start < len(text) and cell_len(text.plain[start:]) >= width:
        start += 1
    return Text.assemble(("…", MUTED), text[start:]) if width > 0 else Text()


def cut_line(text: Text, width: int) -> Text:
    """`file.py:7 in function` loses its end down to the line number, and then its start."""
    if text.cell_len <= width:
        return text
    place = _LAST_PLACE.match(text.plain)
    if place and place.end() >= width:
        return cut_start(text[: place.end()], width)
    return fit(text, width)


def concatenated(parts: Iterable[Text | str]) -> Text:
    """As `Text.assemble`, which is slow for many parts."""
    line, spans = "", list[Span]()
    for part in parts:
        if isinstance(part, str):
            line += part
            continue
        offset = len(line)
        line += part.plain
        if part.style:
            spans.append(Span(offset, len(line), part.style))
        for start, end, style in part.spans:
            spans.append(Span(start + offset, end + offset, style))
    return Text(line, spans=spans)


def rule(title: Text | str, width: int) -> Text:
    heading = plain(title, HEADING) if isinstance(title, str) else title
    line = Text.assemble(("─ ", MUTED), heading, " ") if heading else Text()
    return fit(line.append("─" * (width - line.cell_len), MUTED), width)


def joined(*parts: Text | str | None) -> Text:
    """Those that are not empty, with a dot between them."""
    texts = [plain(part) if isinstance(part, str) else part for part in parts if part]
    return Text.assemble((" · ", MUTED)).join(texts)


@functools.cache
def state_label(state: str) -> Text:
    sign, style = STATES[state]
    return Text(f"{sign} {state}", style)


def bar(label: str, width: int, *, selected: bool = False, muted: bool = False) -> Text:
    """A slice of a flame graph or a timeline. Its edge shows without colour too."""
    if width <= 0:
        return Text()
    text = fit(f"{'▶' if selected else '▏'}{label[:width] if width > 2 else ''}", width)
    return Text(text.plain, "bold reverse" if selected else f"reverse {hue(label, muted)}")


def hue(name: str, muted: bool = False) -> str:
    """The same for a name wherever it appears. Red is kept for what went wrong."""
    return MUTED if muted else _HUES[zlib.crc32(name.encode(errors="replace")) % len(_HUES)]
