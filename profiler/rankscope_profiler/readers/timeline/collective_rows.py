"""Finds one rank's collectives: in its NCCL kernels, and in the ranges that backends record."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.collectives import CollectiveFlag, State
from rankscope.core.model.columns import named
from rankscope.core.model.kernel_names import runs_a_collective
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, DeviceKind, Rows, SpanKind
from rankscope.core.model.torch_names import op_named
from rankscope_profiler.readers.timeline.collective_arguments import (
    BACKEND_RANGE,
    StatedGroup,
    describe,
)
from rankscope_profiler.readers.timeline.timeline import HINTS, Timeline, as_hints

_DEVICE_BACKENDS = ("nccl", "xccl")


@dataclass
class FoundCollectives:
    rows: Rows
    """COLLECTIVES, as yet with no `group` and no `seq`."""
    numbers: Rows
    """The backend's own sequence numbers, where the trace has them."""
    lanes: dict[StatedGroup | str, Rows]
    """The rows that may be of one group: by the group, or else by the backend and stream."""


def find_collectives(run: Run, timeline: Timeline) -> FoundCollectives:
    """Also points each NCCL kernel at its row."""
    events = timeline.device_events
    hints = timeline.hints[np.argsort(timeline.hints["start"], kind="stable")]
    ranges = hints[named(run, hints["name"], BACKEND_RANGE.match)]
    calls = hints[named(run, hints["name"], lambda name: name == "record_param_comms")]
    is_comm = named(run, events["name"], runs_a_collective)
    kernel_rows = np.flatnonzero(is_comm & (events["kind"] == DeviceKind.KERNEL))
    launches = _or_blank(timeline.operators, events["launch"][kernel_rows], tables.OPERATORS)

    # One collective for each range, with the kernels that it launched, and for each other kernel.
    owner = _around(ranges, launches["thread"], launches["start"])
    loose = owner == UNKNOWN
    owner[loose] = len(ranges) + np.arange(loose.sum())
    origins = np.concatenate([ranges, as_hints(launches[loose])])
    origins["name"][len(ranges) :] = 0  # the name of a launch says nothing
    first_kernel = np.full(len(origins), UNKNOWN)
    first_kernel[owner[::-1]] = kernel_rows[::-1]
    kernels = _or_blank(events, first_kernel, tables.DEVICE_EVENTS)
    outer = _or_blank(calls, _around(calls, origins["thread"], origins["start"]), HINTS)
    inner = _kernel_hints(hints, kernels)

    rows = _timed_rows(run, origins, events[kernel_rows], owner)
    lanes = _describe(run, timeline, rows, (origins, outer, inner), kernels)
    _find_host_callers(run, timeline.operators, rows)
    order = np.argsort(np.where(rows["issued"] == UNKNOWN, 0, rows["issued"]), kind="stable")
    place = np.argsort(order)
    events["collective"][kernel_rows] = place[owner]
    return FoundCollectives(
        rows[order],
        np.maximum(outer["number"], inner["number"])[order],
        {lane: np.sort(place[own]) for lane, own in lanes.items()},
    )


def _or_blank(rows: Rows, indexes: Rows, table: tables.Table) -> Rows:
    found = table.rows(len(indexes))
    found[indexes != UNKNOWN] = rows[indexes[indexes != UNKNOWN]]
    return found


def _around(intervals: Rows, threads: Rows, times: Rows) -> Rows:
    """For each time, the last interval to begin on that thread, if the time lies in it."""
    found = np.full(len(times), UNKNOWN)
    for thread in np.intersect1d(intervals["thread"], threads).tolist():
        own, asked = np.flatnonzero(intervals["thread"] == thread), threads == thread
        last = np.searchsorted(intervals["start"][own], times[asked], side="right") - 1
        inside = (last >= 0) & (times[asked] <= intervals["end"][own[last]])
        found[asked] = np.where(inside, own[last], UNKNOWN)
    return found


def _kernel_hints(hints: Rows, kernels: Rows) -> Rows:
    """The kernels of a graph share a correlation id, so only the start tells them apart."""
    hints = hints[hints["correlation"] != UNKNOWN]
    at = np.searchsorted(hints["start"], kernels["start"])
    found = _or_blank(hints, np.where(at < len(hints), at, UNKNOWN), HINTS)
    found[found["correlation"] != kernels["correlation"]] = HINTS.rows(1)
    return found


def _timed_rows(run: Run, origins: Rows, kernels: Rows, owner: Rows) -> Rows:
    rows = tables.COLLECTIVES.rows(len(origins))
    rows["issued"], rows["thread"] = origins["start"], origins["thread"]
    rows["stack"] = origins["stack"]
    on_device = named(run, origins["name"], lambda name: name[:4] in ("", *_DEVICE_BACKENDS))
    rows["flags"][on_device] = CollectiveFlag.ON_DEVICE.value
    # The range of a host backend lasts as long as its work; NCCL's covers only the enqueueing.
    start = np.where(on_device, np.iinfo(np.int64).max, origins["start"])
    end = np.where(on_device, UNKNOWN, origins["end"])
    sound = kernels["flags"] == 0
    np.minimum.at(start, owner[sound], kernels["start"][sound])
    np.maximum.at(end, owner[sound], kernels["end"][sound])
    rows["start"], rows["end"] = np.where(end == UNKNOWN, UNKNOWN, start), end
    rows["state"] = np.where(end == UNKNOWN, State.ISSUED, State.DONE)
    return rows


def _describe(
    run: Run, timeline: Timeline, rows: Rows, hints: tuple[Rows, Rows, Rows], kernels: Rows
) -> dict[StatedGroup | str, Rows]:
    origins, outer, inner = hints
    clues = [origins["name"], kernels["name"], np.where(kernels["name"], kernels["stream"], -1)]
    clues += [outer["arguments"], inner["arguments"], origins["arguments"]]
    distinct, which = np.unique(np.stack(clues, axis=1), axis=0, return_inverse=True)
    lane_ids: dict[StatedGroup | str, int] = {}
    decoded = np.zeros((len(distinct), 4), np.int64)
    for index, (name, kernel, stream, *arguments) in enumerate(distinct.tolist()):
        texts = [run.strings[one] for one in arguments if one]
        found = describe(run.strings[name], run.strings[kernel], texts, timeline.groups)
        backend = run.strings[name].partition(":")[0] or "nccl"
        unnamed = backend if stream == UNKNOWN else f"{backend} stream {stream}"
        lane = lane_ids.setdefault(found.group if found.group.name else unnamed, len(lane_ids))
        decoded[index] = found.op, run.calls.intern(found.call), found.peer, lane
    rows["op"], rows["call"], rows["peer"], lanes = decoded[which.ravel()].T
    return {lane: np.flatnonzero(lanes == number) for lane, number in lane_ids.items()}


def _find_host_callers(run: Run, operators: Rows, rows: Rows) -> None:
    """gloo works on threads of its own, so the stack is that of the last such call before it."""
    unknown = (rows["stack"] == 0) & (rows["flags"] == 0)
    if not unknown.any():
        return
    is_call = named(run, operators["name"], lambda name: name.startswith("c10d::"))
    calls = operators[is_call & (operators["kind"] == SpanKind.OPERATOR)]
    ops = np.zeros(len(calls), np.uint8)
    for name in np.unique(calls["name"]).tolist():
        ops[calls["name"] == name] = op_named(run.strings[name])
    for op in np.unique(rows["op"][unknown]).tolist():
        own = calls[ops == op]
        asked = np.flatnonzero(unknown & (rows["op"] == op))
        last = np.searchsorted(own["start"], rows["issued"][asked], side="right") - 1
        rows["stack"][asked[last >= 0]] = own["stack"][last[last >= 0]]
