"""Breaks long lines so that tables and sentences both stay readable."""

import textwrap

from rich.cells import cell_len, chop_cells
from rich.text import Text

from rankscope.core.text import printable

_HANG = 4


def wrapped(text: str, width: int, style: str = "", *, hang: bool = False) -> list[Text]:
    """With `hang`, what does not fit is indented, as the rest of a table's row."""
    line, width = printable(text), max(width, 2 * _HANG)
    if cell_len(line) <= width:
        return [Text(line, style)]
    indent = " " * _HANG * hang
    # A row of a table breaks between its cells, where it can.
    cut = line.rfind("  ", 0, width + 2) if hang else -1
    if cut > width // 2 and cell_len(line[:cut]) <= width:
        rest = wrapped(line[cut:].strip(), width - _HANG, style)
        return [Text(line[:cut], style), *(Text.assemble(indent, piece) for piece in rest)]
    parts = textwrap.wrap(line, width, subsequent_indent=indent, break_on_hyphens=False)
    return [Text(piece, style) for part in parts for piece in chop_cells(part, width)]
