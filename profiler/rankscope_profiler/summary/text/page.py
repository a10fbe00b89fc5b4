"""A page of headings, sentences and tables. Whatever it is given stays plain text."""

from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from rankscope.core.text import duration, printable


class Page:
    def __init__(self) -> None:
        self._lines: list[Text] = []

    def heading(self, title: str, remark: str = "", style: str = "bold") -> None:
        self._lines += [Text()] if self._lines else []
        remark = f"  {printable(remark)}" if remark else ""
        self._lines.append(Text.assemble((printable(title), style), (remark, "dim")))

    def say(self, sentence: str, style: str = "") -> None:
        self._lines.append(Text(f"  {printable(sentence)}", style))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """The last column is the name, which may be long. Columns with nothing in them go."""
        cells = [[printable(cell) for cell in row] for row in rows]
        shown = [at for at in range(len(header) - 1) if any(row[at] for row in cells)]
        widths = {at: max(len(row[at]) for row in (header, *cells)) for at in shown}
        for row in (header, *cells) if cells else ():
            line = "  ".join([*(row[at].rjust(widths[at]) for at in shown), row[-1]])
            self.say(line.rstrip(), "dim" if row is header else "")

    def print(self, stream: TextIO) -> None:
        Console(file=stream, soft_wrap=True).print(Text("\n").join(self._lines))


def time_cell(nanoseconds: float | None) -> str:
    return duration(nanoseconds) if nanoseconds else ""


def share_cell(part: float | None, whole: float) -> str:
    return "" if not part or not whole else "<1%" if part < whole / 200 else f"{part / whole:.0%}"
