"""Turns timelines into ranks of the run."""

from collections.abc import Mapping

import numpy as np

from rankscope.core.errors import InputError
from rankscope.core.inputs.world_size import is_believable
from rankscope.core.model import tables
from rankscope.core.model.columns import named, remap
from rankscope.core.model.run import Gap, Rank, Run
from rankscope.core.model.tables import UNKNOWN, Rows, SpanKind
from rankscope.core.timing import device_time
from rankscope_profiler.readers.timeline.collective_rows import find_collectives
from rankscope_profiler.readers.timeline.grouping import assign_groups
from rankscope_profiler.readers.timeline.names import step_number
from rankscope_profiler.readers.timeline.selection import Window, select
from rankscope_profiler.readers.timeline.timeline import Timeline, joined

# Work that was queued before a profiler started is real, and the device's clock is never exact.
_LEFTOVER_AFTER_NS = 1_000_000_000
_BLOCK = 1 << 20
_UNSTATED_RANKS = "the input gives no ranks, so processes are numbered by file name and GPU"


def add_windows(run: Run, windows: list[Window], problems: list[InputError]) -> None:
    """`problems` are the files of the same format that gave no window."""
    if not windows:
        raise problems[0]
    for window in windows:
        numbers = _step_numbers(run, window.timeline.spans)
        window.first_step = next(iter(numbers[numbers != UNKNOWN].tolist()), None)
    windows_of, left_out = select(windows)
    timelines = {}
    for number, own in windows_of.items():
        rank = run.ranks.get(number)
        if rank and (len(rank.operators) or len(rank.device_events)):
            reason = f"rank {number} has operators or kernels from another file already"
            left_out += [(window.name, reason) for window in own]
            continue
        if is_believable(own[0].world_size or 0, len(windows_of)):
            run.world_size = run.world_size or own[0].world_size
        run.gaps += [Gap(f"{one.name} {text}", number) for one in own for text in one.caveats]
        if len(windows_of) > 1 and all(window.stated_rank is None for window in own):
            run.gaps.append(Gap(_UNSTATED_RANKS, number))
        timelines[number] = joined([window.timeline for window in own])
    _add_ranks(run, timelines)
    for name, reason in dict(left_out + [(one.name, one.cause) for one in problems]).items():
        run.leave_out(name, reason)


def _add_ranks(run: Run, timelines: Mapping[int, Timeline]) -> None:
    for number, timeline in timelines.items():
        _add_rank(run, run.rank(number), timeline)
    # Numbers of our own making must never be compared with those of a dump.
    if any(len(rank.table(tables.COLLECTIVES, keep=False)) for rank in run):
        return
    found = {number: find_collectives(run, timeline) for number, timeline in timelines.items()}
    for number, own in found.items():
        times = np.where(own.rows["issued"] == UNKNOWN, own.rows["start"], own.rows["issued"])
        _number_steps(own.rows["step"], times, run.rank(number).steps)
        run.rank(number).provide(tables.COLLECTIVES.name, own.rows)
    assign_groups(run, found)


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


def _step_numbers(run: Run, spans: Rows) -> Rows:
    def number_of(name: int) -> int:
        number = step_number(run.strings[name])
        return UNKNOWN if number is None else number

    return remap(spans["name"], number_of)


def _take_steps(run: Run, timeline: Timeline) -> Rows:
    """Moves the profiler's step markers out of the spans."""
    numbers = _step_numbers(run, timeline.spans)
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
    events["graph"][rows[named(run, names, lambda name: "GraphLaunch" in name)]] = 1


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
