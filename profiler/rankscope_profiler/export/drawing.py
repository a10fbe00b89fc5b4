"""Hands a run to a writer, one rank at a time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.finding import Finding
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import HOST_DEVICE, UNKNOWN
from rankscope_profiler.export import flows, markers, tracks
from rankscope_profiler.export.model import OPEN, Bounds, Track, Writer, slices_between
from rankscope_profiler.export.nesting import nested_tracks
from rankscope_profiler.export.samples import sample_tracks
from rankscope_profiler.export.selection import DRAWN_TABLES, Selection
from rankscope_profiler.export.values import write_values
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.step_view import StepViews

# Real pids repeat between hosts. With this, the pid ends in the rank's digits.
FIRST_PID = 1_000_000


def draw_run(run: Run, selection: Selection, findings: Sequence[Finding], writer: Writer) -> int:
    bounds = time_bounds(selection)
    ids = flows.FlowIds()
    collective_flows = flows.CollectiveFlows(run, ids)
    for rank in selection.ranks:
        collective_flows.add(rank.number, selection.choose(rank, tables.COLLECTIVES))
    writer.begin_process(FIRST_PID - 1, "findings", "")
    overall = markers.finding_track(run, selection, findings, bounds), markers.margin_track(bounds)
    count = _write(overall, bounds.first, writer)
    for rank in selection.ranks:
        writer.begin_process(FIRST_PID + rank.number, f"rank {rank.number}", _machine(rank))
        drawn = _rank_tracks(run, rank, selection, collective_flows, ids)
        convicting = [finding for finding in findings if rank.number in finding.culprits]
        marks = (
            markers.finding_track(run, selection, convicting, bounds),
            _ending(rank, selection, bounds),
        )
        count += _write(marks, bounds.first, writer)
        count += _write(drawn, bounds.first, writer)
        count += _write_memory(rank, selection, bounds.first, writer)
        count += write_values(rank, selection, bounds.first, writer)
    writer.finish()
    return count


def time_bounds(selection: Selection) -> Bounds:
    times, open_since = [], []
    for rank in selection.ranks:
        for table in DRAWN_TABLES:
            _, _, start, end = selection.choose(rank, table)
            if len(start):
                times += [int(start.min()), int(np.where(end == OPEN, start, end).max())]
            if (end == OPEN).any():
                open_since.append(int(start[end == OPEN].max()))
        if (ended := markers.ending_time(rank, selection)) is not None:
            times.append(ended)
    return Bounds(min(times, default=0), max(times, default=0), max(open_since, default=None))


def _ending(rank: Rank, selection: Selection, bounds: Bounds) -> Track | None:
    time = markers.ending_time(rank, selection)
    # A log may say how a rank ended or where it stood, but not when.
    is_timeless = rank.ending.time == rank.process.last_seen == UNKNOWN
    if is_timeless and (rank.ending.fate is not Fate.UNKNOWN or rank.main_thread):
        time = bounds.last
    return None if time is None else markers.ending_track(rank, time)


def _rank_tracks(
    run: Run,
    rank: Rank,
    selection: Selection,
    collective_flows: flows.CollectiveFlows,
    ids: flows.FlowIds,
) -> Iterator[Track]:
    yield from _step_tracks(run, rank, selection)
    collectives = selection.choose(rank, tables.COLLECTIVES)
    yield from tracks.group_tracks(
        run, collectives, collective_flows.slices(rank.number, collectives)
    )
    operators = selection.choose(rank, tables.OPERATORS)
    events = selection.choose(rank, tables.DEVICE_EVENTS)
    calls, work = (slices_between(chosen.start, chosen.end) for chosen in (operators, events))
    flows.link_launches(operators, events, calls, work, ids)
    spans = selection.choose(rank, tables.SPANS)
    yield from tracks.thread_tracks(run, rank, spans, operators, calls)
    yield from tracks.stream_tracks(run, events, work)
    yield from sample_tracks(run, selection.choose(rank, tables.SAMPLES))


def _step_tracks(run: Run, rank: Rank, selection: Selection) -> Iterator[Track]:
    steps = selection.choose(rank, tables.STEPS)
    if rank.number in selection.bystanders:
        yield from tracks.step_tracks(steps)
    elif len(steps.rows):
        yield from tracks.step_tracks(steps, StepViews(Activity(run, rank)).of)


def _write(drawn: Iterable[Track | None], origin: int, writer: Writer) -> int:
    count = 0
    for track in filter(None, drawn):
        slices = track.slices
        slices["start"] -= origin
        slices["end"][slices["end"] != OPEN] -= origin
        for lane in nested_tracks(track):
            writer.add_track(lane)
        count += len(slices)
    return count


def _write_memory(rank: Rank, selection: Selection, origin: int, writer: Writer) -> int:
    memory = selection.choose(rank, tables.MEMORY)
    for device, rows in rows_by_key(memory.rows["device"]):
        name = "host memory" if device == HOST_DEVICE else f"GPU {device} memory"
        for column in ("allocated", "reserved"):
            known = rows[memory.rows[column][rows] != UNKNOWN]
            if len(known):
                writer.add_counter(
                    name, column, memory.start[known] - origin, memory.rows[column][known]
                )
    return len(memory.rows)


def _machine(rank: Rank) -> str:
    process = rank.process
    return ", ".join(filter(None, (process.host, f"pid {process.pid}" if process.pid else None)))
