"""The event tables of a rank: one numpy row per event, in the order in which events began.

Times are nanoseconds since the epoch on the rank's own clock. `name`, `module` and `shapes`
index `Run.strings`, `stack` indexes `Run.stacks`, `call` `Run.calls` and `group` `Run.groups`.
`step` is the number of steps that had finished.
"""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankscope.core.model.span_kind import SpanKind as SpanKind

Rows = NDArray[Any]

UNKNOWN = -1
"""A time, step, peer or other number that the input does not give. An open event's `end`."""


@dataclass(frozen=True)
class Table:
    """A kind of table. A ring in a dump fills the table of its name, column by column."""

    name: str
    dtype: np.dtype[Any]
    unknown_by_default: tuple[str, ...] = ()

    def rows(self, count: int = 0) -> Rows:
        """Rows in which nothing is known yet."""
        blank = np.zeros(1, self.dtype)
        for column in self.unknown_by_default:
            blank[column] = UNKNOWN
        return np.repeat(blank.view(f"V{self.dtype.itemsize}"), count).view(self.dtype)


COLLECTIVES = Table(
    "collectives",
    np.dtype(
        [
            ("issued", "<i8"),  # the host made the call
            ("start", "<i8"),  # the backend really began
            ("end", "<i8"),  # it really finished: never an enqueue or watchdog time
            # From 1 in each group. Sends count apart for each peer and tag, and so do receives.
            ("seq", "<i8"),
            ("group", "<i4"),
            ("call", "<i4"),
            ("stack", "<i4"),
            ("step", "<i4"),
            ("thread", "<i4"),
            ("peer", "<i4"),  # the root or the other end, as a global rank
            ("tag", "<i4"),
            ("op", "u1"),  # Op
            ("state", "u1"),  # State
            ("flags", "<u2"),  # CollectiveFlag
        ]
    ),
    ("issued", "start", "end", "step", "peer"),
)


_SPAN = np.dtype(
    [
        ("start", "<i8"),
        ("end", "<i8"),
        ("thread", "<i8"),
        # RUNTIME: the `correlation` of the device work that it launched.
        # OPERATOR and BACKWARD: a number that a forward operator shares with its backward node.
        ("correlation", "<i8"),
        ("name", "<i4"),
        ("stack", "<i4"),
        ("module", "<i4"),
        ("shapes", "<i4"),  # of an operator's first tensors: "float32[8, 16] int64[8]"
        ("step", "<i4"),
        ("kind", "u1"),  # SpanKind
    ]
)
_SPAN_UNKNOWNS = ("start", "end", "correlation", "step")

SPANS = Table("spans", _SPAN, _SPAN_UNKNOWNS)
"""Host intervals that are always recorded: the kinds from USER to OPTIMIZER."""

OPERATORS = Table("operators", _SPAN, _SPAN_UNKNOWNS)
"""Host intervals of detailed steps: the kinds from OPERATOR on."""

STEPS = Table(
    "steps",
    np.dtype(
        [
            ("start", "<i8"),
            ("end", "<i8"),
            ("step", "<i4"),
            ("detailed", "u1"),
            ("descheduled", "<i8"),  # nanoseconds in which it was ready to run and had no core
        ]
    ),
    ("start", "end"),
)
"""Finished steps. `detailed` says that operators and kernels were being recorded."""

SAMPLES = Table(
    "samples",
    np.dtype(
        [
            ("start", "<i8"),
            ("end", "<i8"),
            ("count", "<i8"),
            ("thread", "<i4"),
            ("stack", "<i4"),
            ("step", "<i4"),
        ]
    ),
    ("step",),
)
"""A row is `count` samples in a row, from `start` to `end`, that found the same Python stack."""

SAMPLE_PERIOD_NS = 50_000_000


class DeviceKind(enum.IntEnum):
    KERNEL = 0
    COPY = 1
    MEMSET = 2
    SYNC = 3
    """This and ANNOTATION lie on a stream, but are not work."""
    ANNOTATION = 4


class TimeFlag(enum.IntFlag):
    """Why a device event stays out of the statistics."""

    UNTIMED = 1
    ENDS_BEFORE_START = 2
    BEFORE_LAUNCH = 4
    REPAIRED = 8
    """Its times were changed so that it can be drawn."""


DEVICE_EVENTS = Table(
    "device_events",
    np.dtype(
        [
            ("start", "<i8"),
            ("end", "<i8"),
            ("correlation", "<i8"),
            ("launch", "<i8"),  # the row of OPERATORS that launched it
            ("bytes", "<i8"),
            ("stream", "<i8"),
            ("name", "<i4"),
            ("device", "<i4"),
            ("graph", "<i4"),  # 0 outside CUDA graphs
            ("collective", "<i4"),  # the row of COLLECTIVES that it carries out
            ("step", "<i4"),
            ("kind", "u1"),  # DeviceKind
            ("flags", "u1"),  # TimeFlag
        ]
    ),
    ("start", "end", "correlation", "launch", "collective", "step"),
)

MEMORY = Table(
    "memory",
    np.dtype(
        [
            ("time", "<i8"),
            ("allocated", "<i8"),
            ("reserved", "<i8"),
            ("peak", "<i8"),  # the most that was allocated since the device's row before
            ("device", "<i4"),  # HOST_DEVICE for tensors in the host's memory
            ("step", "<i4"),
        ]
    ),
    ("time", "reserved", "peak", "step"),
)
"""Bytes of tensors over time, for each device."""

HOST_DEVICE = -1

DEVICE_MARKS = Table(
    "device_marks",
    np.dtype(
        [
            ("queued", "<i8"),  # the host placed it
            ("reached", "<i8"),  # the device got there
            ("label", "<u8"),
            ("stream", "<i8"),
            ("stack", "<i4"),
            ("step", "<i4"),
            ("kind", "u1"),  # MarkKind
        ]
    ),
    ("queued", "reached", "step"),
)
