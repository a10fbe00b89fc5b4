"""The chain of host work, kernels and collectives that decided how long one step took.

It is walked backwards from the end of the step, always to whatever finished last.
"""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankscope.core.model.kernel_names import readable
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, DeviceKind
from rankscope.core.timing.arrivals import arrivals
from rankscope.core.timing.intervals import Intervals, between
from rankscope_profiler.summary.activity import LAUNCH_LATENCY_NS, Activity
from rankscope_profiler.summary.collectives import op_name
from rankscope_profiler.summary.dependencies import Dependencies

_HOST = "host"
_RANKS_KEPT = 16


@dataclass(frozen=True)
class Segment:
    """A stretch of the path in one place, on that rank's clock."""

    rank: int
    place: str
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class PathPart:
    rank: int
    place: str
    activity: str
    time_ns: int
    largest: str | None
    """The kernel or collective with the most time in it."""


@dataclass(frozen=True)
class CriticalPath:
    rank: int
    """Where it ends."""
    step: int | None
    """None: the input has no steps, and the path covers all of it."""
    time_ns: int
    clock_error_ns: int
    parts: list[PathPart]
    """The largest first. They add up to `time_ns`."""
    segments: list[Segment]
    """In the order of time."""


class _Node(NamedTuple):
    rank: int
    time: int
    work: int = UNKNOWN
    """The device work that runs until `time`, or else the host does."""


def critical_path(activity: Activity, step: int | None = None) -> CriticalPath | None:
    """Of that step, or of the sampled step of median length. None if it was not sampled."""
    steps, work = activity.steps, activity.work
    chosen = np.flatnonzero(
        steps.sampled if step is None else steps.detailed & (steps.rows["step"] == step)
    )
    if len(chosen):
        row = steps.rows[chosen[np.argsort(steps.lengths[chosen])[(len(chosen) - 1) // 2]]]
        start, end, step = int(row["start"]), int(row["end"]), int(row["step"])
        if not len(work) and activity.exposed_share(between(start, end)) < 0.5:
            return None  # the path is on the device, of which no kernel is known
    elif not len(steps) and step is None and len(work):
        start, end = int(activity.launched.min()), int(work["end"].max()) + 1
    else:
        return None
    # The GPU lags behind the host, so a step lasts until the work that it launched is done.
    first, last = _finish(activity, start), _finish(activity, end)
    if last.time <= first.time:
        return None
    walk = _Walk(activity, last.time - first.time)
    walk.follow(last)
    return CriticalPath(
        activity.rank.number,
        step,
        last.time - first.time,
        walk.error,
        walk.parts(),
        walk.segments[::-1],
    )


def _finish(activity: Activity, time: int) -> _Node:
    ends = np.append(np.where(activity.launched < time, activity.work["end"], 0), time)
    last = int(ends.argmax())
    return _Node(activity.rank.number, int(ends[last]), last if last < len(ends) - 1 else UNKNOWN)


class _Walk:
    def __init__(self, first: Activity, length: int) -> None:
        self._run: Run = first.run
        self._first, self._left = first, length
        self._of_rank = functools.lru_cache(_RANKS_KEPT)(self._dependencies)
        self._named: dict[tuple[int, str, str], Counter[str]] = {}
        self._on_host: dict[int, list[tuple[int, int]]] = {}
        self.segments: list[Segment] = []
        self.error = 0

    def follow(self, node: _Node) -> None:
        seen = set()
        while self._left:
            if node in seen:  # only among events that take no time
                self._spend(node.rank, _HOST, node.time - self._left, node.time)
                break
            seen.add(node)
            node = self._from_host(node) if node.work == UNKNOWN else self._from_work(node)

    def parts(self) -> list[PathPart]:
        parts = [
            PathPart(*key, names.total(), names.most_common(1)[0][0] or None)
            for key, names in self._named.items()
        ]
        for number, stretches in self._on_host.items():
            activity = self._of_rank(number).activity
            left = Intervals.union(*np.array(stretches).T)
            total = sum(end - start for start, end in stretches)
            unseen = activity.unrecorded | between(0, activity.rank.process.started)
            for name, phase in (*activity.phases._asdict().items(), ("not recorded", unseen)):
                parts.append(PathPart(number, _HOST, name, (left & phase).total, None))
                left, total = left - phase, total - parts[-1].time_ns
            parts.append(PathPart(number, _HOST, "other", total, None))
        return sorted((part for part in parts if part.time_ns), key=lambda part: -part.time_ns)

    def _dependencies(self, number: int) -> Dependencies:
        is_first = number == self._first.rank.number
        return Dependencies(
            self._first if is_first else Activity(self._run, self._run.ranks[number])
        )

    def _from_host(self, node: _Node) -> _Node:
        known = self._of_rank(node.rank)
        waits = known.host_waits
        last = int(np.searchsorted(waits.end, node.time, side="right")) - 1
        if last < 0:
            self._spend(node.rank, _HOST, node.time - self._left, node.time)
            return node
        start, end, work, collective = (int(column[last]) for column in waits)
        if work != UNKNOWN:
            end = int(known.activity.work["end"][work])
        self._spend(node.rank, _HOST, end, node.time)
        if work != UNKNOWN:
            return _Node(node.rank, end, work)
        name = op_name(known.activity.rank.collectives["op"][collective])
        return self._cross(_Node(node.rank, end), collective, start, _HOST, name) or _Node(
            node.rank, start
        )

    def _from_work(self, node: _Node) -> _Node:
        known = self._of_rank(node.rank)
        row = known.activity.work[node.work]
        place, start = f"stream {row['stream']}", min(int(row["start"]), node.time)
        name = readable(self._run.strings[row["name"]])
        if not known.activity.is_comm[node.work]:
            what = "compute" if row["kind"] == DeviceKind.KERNEL else "copy"
            self._spend(node.rank, place, start, node.time, what, name)
        elif late := self._cross(node, int(row["collective"]), start, place, name):
            return late
        ready, cause = (int(column[node.work]) for column in known.causes)
        why = "launch latency" if start - ready <= LAUNCH_LATENCY_NS else "queued, cause unknown"
        self._spend(node.rank, place, min(ready, start), start, why)
        return _Node(node.rank, min(ready, start), cause)

    def _cross(self, node: _Node, row: int, start: int, place: str, name: str) -> _Node | None:
        """Spends the time of a collective, and goes to the rank that it waited for, if any."""
        split, late = arrivals(self._run)[node.rank], None
        if row != UNKNOWN and split["last"][row] != UNKNOWN:
            arrival = int(
                self._run.ranks[node.rank].collectives["start"][row] + split["waiting"][row]
            )
            if start < arrival <= node.time:
                start, late = (
                    arrival,
                    self._start_of(int(split["last"][row]), int(split["last_row"][row])),
                )
                self.error += int(split["error"][row])
        self._spend(node.rank, place, start, node.time, "communication", name)
        return late

    def _start_of(self, number: int, collective: int) -> _Node:
        activity = self._of_rank(number).activity
        kernels = np.flatnonzero(activity.work["collective"] == collective)
        start = int(activity.rank.collectives["start"][collective])
        return _Node(number, start, int(kernels[0]) if len(kernels) else UNKNOWN)

    def _spend(
        self, rank: int, place: str, start: int, end: int, what: str = "", name: str = ""
    ) -> None:
        start = max(start, end - self._left)
        if start >= end:
            return
        self._left -= end - start
        if what:
            self._named.setdefault((rank, place, what), Counter())[name] += end - start
        else:
            self._on_host.setdefault(rank, []).append((start, end))
        later = self.segments[-1] if self.segments else None
        if later and (later.rank, later.place) == (rank, place):
            end = self.segments.pop().end_ns
        self.segments.append(Segment(rank, place, start, end))
