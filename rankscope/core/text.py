"""How ranks, times, sizes and untrusted text are written for people."""

import re
from collections.abc import Iterable

# Control codes, lone surrogates, and the marks that reorder text on screen.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_RANGES = 12


def printable(text: str) -> str:
    """One line that a terminal shows as it is. Pass it to rich as `Text`, never as markup."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 3] + "..."


def rank_ranges(ranks: Iterable[int]) -> str:
    """`0-2,4-1023`"""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    shown = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:_MOST_RANGES])
    hidden = sum(b - a + 1 for a, b in runs[_MOST_RANGES:])
    return f"{shown} and {hidden} more" if hidden else shown


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2`"""
    unique = set(ranks)
    return f"{'rank' if len(unique) == 1 else 'ranks'} {rank_ranges(unique)}"


def counted(count: int, noun: str) -> str:
    """`1 step` or `1,200 steps`"""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def capitalized(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:]


def duration(nanoseconds: float) -> str:
    for unit, size, starts_at in (
        ("h", 3600e9, 2),
        ("min", 60e9, 2),
        ("s", 1e9, 1),
        ("ms", 1e6, 1),
    ):
        if abs(nanoseconds) >= size * starts_at:
            return _three_digits(nanoseconds / size, unit)
    if abs(nanoseconds) >= 1e3:
        return _three_digits(nanoseconds / 1e3, "us")
    return f"{nanoseconds:.0f} ns"


def byte_size(count: float) -> str:
    for unit, size in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(count) >= size:
            return _three_digits(count / size, unit)
    return f"{count:.0f} B"


def _three_digits(value: float, unit: str) -> str:
    decimals = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{decimals}f} {unit}"


def columns(rows: Iterable[Iterable[str]], *, right_aligned: int = 0) -> list[str]:
    """Rows of equally many cells, as aligned lines. Columns with nothing in them are left out.

    The first `right_aligned` columns are for numbers.
    """
    table = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = [
            cell.rjust(width) if position < right_aligned else cell.ljust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
            if width
        ]
        lines.append("  ".join(cells).rstrip())
    return lines
