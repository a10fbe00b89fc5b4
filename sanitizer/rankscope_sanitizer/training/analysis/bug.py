"""A mistake in the training loop as one rank shows it."""

from collections.abc import Sequence
from typing import NamedTuple

from rankscope.core.model.tables import Rows
from rankscope.core.text import counted

_LABELS = {
    "built": "optimizer made",
    "optimizer": "optimizer step",
    "backward": "backward pass",
    "forward": "forward pass",
    "loader": "batches read",
    "eval": "last eval()",
}


class Bug(NamedTuple):
    name: str
    """Ranks whose bugs have the same name share one finding."""
    summary: str
    step: int
    lines: Sequence[tuple[str, int]]
    """Labels and stacks, the most telling first."""
    evidence: Sequence[str]
    advice: str
    is_hint: bool = False


def lines_in(row: Rows, *columns: str) -> list[tuple[str, int]]:
    """From a row of STEPS."""
    return [(_LABELS[column], int(row[column])) for column in columns]


def some_names(names: Sequence[str]) -> str:
    """`Net.head.weight and 3 more parameters`"""
    if len(names) <= 2:
        return " and ".join(names)
    return f"{names[0]} and {counted(len(names) - 1, 'more parameter')}"


def verb(names: Sequence[str], singular: str, plural: str) -> str:
    return singular if len(names) == 1 else plural
