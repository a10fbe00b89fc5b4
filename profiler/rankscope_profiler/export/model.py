"""A trace as both formats see it: processes that hold tracks of slices, and counters."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rankscope.core.model.tables import Rows

OPEN = np.iinfo(np.int64).max
"""The end of a slice that never ended."""

SLICE = np.dtype(
    [
        ("start", "i8"),
        ("end", "i8"),
        ("flow", "i8"),
        # A flow may fork. At its source this counts the branches, and elsewhere it picks one.
        ("branch", "i4"),
        # The same, for the first branches: those that begin with their source and outlast it.
        ("ties", "i4"),
        ("look", "i4"),
        ("role", "u1"),  # FlowRole
    ],
    align=True,
)


class FlowRole(enum.IntEnum):
    NONE = 0
    SOURCE = 1
    SINK = 2
    STEP = 3


class Look(NamedTuple):
    """All that slices can have in common, so that it is encoded once."""

    name: str
    category: str
    details: tuple[tuple[str, str | int], ...] = ()


class Track(NamedTuple):
    name: str
    slices: Rows
    looks: Sequence[Look]


class Bounds(NamedTuple):
    """On the aligned clock."""

    first: int
    """The trace's time 0."""
    last: int
    last_opened: int | None
    """The latest start of a slice that never ended."""


class Writer(Protocol):
    """Times count from the start of the trace. Tracks go to the process that was begun last."""

    def begin_process(self, pid: int, name: str, label: str) -> None: ...

    def add_track(self, track: Track) -> None:
        """Its slices nest, and are in order of start, outer first."""

    def add_counter(self, name: str, series: str, times: Rows, values: Rows) -> None:
        """Whole numbers are bytes. Real ones have no unit, and are finite."""

    def finish(self) -> None: ...


def look(name: str, category: str, **details: str | int | None) -> Look:
    """Leaves out the details that are empty."""
    known = tuple(
        (key, value) for key, value in details.items() if value is not None and value != ""
    )
    return Look(name, category, known)


def slices_between(start: Rows, end: Rows) -> Rows:
    slices = np.zeros(len(start), SLICE)
    slices["start"], slices["end"] = start, end
    return slices


def valid_text(text: str) -> str:
    """Both formats must be UTF-8, so a byte that is not is spelled out, as `\\xff`."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()
