"""One process's events as a profiler saw them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.process import Process
from rankscope.core.model.tables import Rows, Table
from rankscope_profiler.readers.timeline.collective_arguments import StatedGroup

HINTS = Table(
    "hints",
    np.dtype(
        [
            ("start", "<i8"),
            ("end", "<i8"),
            ("thread", "<i8"),
            ("correlation", "<i8"),  # of the kernel, if the hint comes from one
            ("number", "<i8"),  # the backend's own sequence number
            ("name", "<i4"),
            ("arguments", "<i4"),  # a JSON object in `Run.strings`
            ("stack", "<i4"),
        ]
    ),
    ("correlation", "number"),
)
"""Events that say something about a collective."""


@dataclass
class Timeline:
    """Host rows are in order of start. Device rows are as `device_time.normalize` takes them."""

    process: Process
    thread_names: dict[int, str] = field(default_factory=dict)
    spans: Rows = field(default_factory=tables.SPANS.rows)
    operators: Rows = field(default_factory=tables.OPERATORS.rows)
    device_events: Rows = field(default_factory=tables.DEVICE_EVENTS.rows)
    memory: Rows = field(default_factory=tables.MEMORY.rows)
    hints: Rows = field(default_factory=HINTS.rows)
    groups: dict[str, StatedGroup] = field(default_factory=dict)


def as_hints(spans: Rows) -> Rows:
    hints = HINTS.rows(len(spans))
    for column in ("start", "end", "thread", "name", "stack"):
        hints[column] = spans[column]
    return hints


def joined(windows: Sequence[Timeline]) -> Timeline:
    """One timeline for the windows in which a process was profiled, given in order."""
    if len(windows) == 1:
        return windows[0]
    whole = Timeline(windows[0].process)
    whole.process.last_seen = windows[-1].process.last_seen
    for table in ("spans", "operators", "device_events", "memory", "hints"):
        setattr(whole, table, np.concatenate([getattr(window, table) for window in windows]))
    for window in windows:
        whole.thread_names.update(window.thread_names)
        whole.groups.update(window.groups)
    return whole
