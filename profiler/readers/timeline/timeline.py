"""One process's events as a profiler saw them, and how they become a rank of the run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rankscope.core import device_time, tables
from rankscope.core.process import Process
from rankscope.core.run import Rank, Run
from rankscope.core.tables import UNKNOWN, Rows, SpanKind, Table
from rankscope.profiler.readers.timeline.names import step_number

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

# Work that was queued before a profiler started is real, and the device's clock is never exact.
_LEFTOVER_AFTER_NS = 1_000_000_000
_BLOCK = 1 << 20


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
    return whole


def has_timeline(run: Run, number: int) -> bool:
    """Two records of one rank's operators would count everything twice."""
    rank = run.ranks.get(number)
    return rank is not None and bool(len(rank.operators) or len(rank.device_events))


def add_ranks(run: Run, timelines: Mapping[int, Timeline]) -> None:
    for number, timeline in timelines.items():
        _add_rank(run, run.rank(number), timeline)


def _add_rank(run: Run, rank: Rank, timeline: Timeline) -> None:
    steps = _take_steps(run, timeline)
    for rows in (timeline.spans, timeline.operators):
        _number_steps(rows["step"], rows["start"], steps)
    _number_steps(timeline.memory["step"], timeline.memory["time"], steps)
    started = timeline.process.started
    normalized = device_time.normalize(
        timeline.device_events,
        timeline.operators,
        began=None if started == UNKNOWN else started - _LEFTOVER_AFTER_NS,
    )
    run.gaps += normalized.gaps(rank.number)
    timeline.device_events = normalized.events
    _mark_graphs(run, timeline)
    _describe_process(rank, timeline, steps)
    rank.provide(tables.OPERATORS.name, timeline.operators)
    rank.provide(tables.DEVICE_EVENTS.name, timeline.device_events)
    for table, rows in (
        (tables.SPANS, timeline.spans),
        (tables.STEPS, steps),
        (tables.MEMORY, timeline.memory),
    ):
        if len(rows) and not len(rank.table(table)):
            rank.provide(table.name, rows)


def _take_steps(run: Run, timeline: Timeline) -> Rows:
    """Moves the profiler's step markers out of the spans."""
    names, name_of_row = np.unique(timeline.spans["name"], return_inverse=True)
    found = [step_number(run.strings[name]) for name in names.tolist()]
    numbers = np.array([UNKNOWN if one is None else one for one in found], np.int32)[name_of_row]
    markers = timeline.spans[numbers != UNKNOWN]
    timeline.spans = timeline.spans[numbers == UNKNOWN]
    steps = tables.STEPS.rows(len(markers))
    steps["start"], steps["end"] = markers["start"], markers["end"]
    steps["step"], steps["detailed"] = numbers[numbers != UNKNOWN], 1
    steps = steps.compress(steps["end"] != UNKNOWN)
    # A profiler that stops right after `step()` leaves a last marker with nothing in it.
    operators = timeline.operators
    starts = operators["start"][operators["kind"] == SpanKind.OPERATOR]
    is_stub = len(steps) > 1 and len(starts) and starts[-1] < steps["start"][-1]
    lengths = steps["end"] - steps["start"]
    if is_stub and lengths[-1] < lengths[:-1].min() // 2:
        steps = steps[:-1]
    return steps


def _number_steps(numbers: Rows, times: Rows, steps: Rows) -> None:
    for first in range(0, len(times) if len(steps) else 0, _BLOCK):
        block = times[first : first + _BLOCK]
        latest = np.searchsorted(steps["start"], block, side="right") - 1
        inside = (latest >= 0) & (block <= steps["end"][latest])
        numbers[first : first + _BLOCK] = np.where(inside, steps["step"][latest], UNKNOWN)


def _mark_graphs(run: Run, timeline: Timeline) -> None:
    """Most traces give no graph ids, but the launch shows that there was a graph."""
    events = timeline.device_events
    rows = np.flatnonzero((events["launch"] != UNKNOWN) & (events["graph"] == 0))
    names = timeline.operators["name"][events["launch"][rows]]
    of_graphs = [name for name in np.unique(names).tolist() if "GraphLaunch" in run.strings[name]]
    events["graph"][rows[np.isin(names, of_graphs)]] = 1


def _describe_process(rank: Rank, timeline: Timeline, steps: Rows) -> None:
    known, seen = rank.process, timeline.process
    events = timeline.device_events
    devices = np.unique(events["device"][events["kind"] == tables.DeviceKind.KERNEL])
    known.host = known.host or seen.host
    known.pid = known.pid or seen.pid
    if known.device is None and len(devices) == 1:
        known.device = int(devices[0])
    if known.started == UNKNOWN and known.last_seen == UNKNOWN:
        known.started, known.last_seen, known.clock = seen.started, seen.last_seen, seen.clock
    if known.step == UNKNOWN and len(steps):
        known.step = int(steps["step"][-1]) + 1
    known.versions = seen.versions | known.versions
    rank.thread_names = timeline.thread_names | rank.thread_names
