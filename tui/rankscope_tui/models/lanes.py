"""A rank's tracks as lanes of events, indexed so that drawing costs the same however many."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.frames import Frame, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import SAMPLE_PERIOD_NS, Rows
from rankscope.core.timing.alignment import Clock, alignment
from rankscope.core.timing.phases import ordinary_steps
from rankscope_profiler.export import tracks
from rankscope_profiler.export.model import OPEN, Look, Track, look, slices_between
from rankscope_profiler.export.selection import Chosen, Selection
from rankscope_tui.models.flame import main_thread_samples

_DEEPEST = 100


class StepLooks(Sequence[Look]):
    """Made when they are drawn, as each of a million steps has its own name."""

    def __init__(self, numbers: Rows) -> None:
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        return look(f"step {self.numbers[index]}", "step")


@dataclass(frozen=True)
class Lane:
    """The events of a track at one depth, in order of start."""

    start: Rows
    end: Rows
    reach: Rows
    """The latest end up to each event."""
    busy_before: Rows
    """The time that the events before each one cover."""
    is_open: Rows
    look: Rows
    looks: Sequence[Look]
    _matches: dict[str, Rows] = field(default_factory=dict)

    def at(self, time: int) -> int:
        """The event at that time, or else the nearest."""
        before = max(int(self.start.searchsorted(time, "right")) - 1, 0)
        if before + 1 < len(self.start) and time >= self.end[before]:
            return before + int(self.start[before + 1] - time < time - self.end[before])
        return before

    def starts_of(self, needle: str) -> Rows:
        """Of the events with that in their name. The last answer is kept for the next match."""
        if needle not in self._matches:
            self._matches.clear()
            if isinstance(self.looks, StepLooks):
                self._matches[needle] = self.start if needle in "step " else self.start[:0]
            else:
                named = np.array([needle in look.name.lower() for look in self.looks])
                self._matches[needle] = (
                    self.start[named[self.look]] if named.any() else self.start[:0]
                )
        return self._matches[needle]

    def reaches_into(self, start: int, end: int) -> bool:
        last = int(self.start.searchsorted(end)) - 1
        return last >= 0 and bool(self.reach[last] > start)

    def columns(self, edges: Rows) -> tuple[Rows, Rows]:
        """For each column between the edges: its event or -1, and the share that events cover.

        A column shows its longest event of those at its two ends.
        """
        last = self.start.searchsorted(edges) - 1
        covered = self.busy_before[last + 1] - np.maximum(self.reach[last] - edges, 0) * (last >= 0)
        ends = np.stack([last[:-1], last[1:]])
        overlap = np.minimum(self.reach[ends], edges[1:]) - np.maximum(self.start[ends], edges[:-1])
        overlap[ends < 0] = 0
        events = np.where(overlap[0] > overlap[1], ends[0], ends[1])
        return np.where(overlap.max(0) > 0, events, -1), np.diff(covered) / np.diff(edges)


@dataclass(frozen=True)
class LaneSet:
    name: str
    lanes: list[Lane]


@dataclass(frozen=True)
class RankTimeline:
    number: int
    clock: Clock
    tracks: list[LaneSet]
    first: int
    last: int
    steps: Chosen
    typical: tuple[int, int] | None
    """The time around the last ordinary step, and if possible one with operators."""


def rank_timeline(run: Run, rank: Rank) -> RankTimeline | None:
    """It has the tracks of the export, so that both show the same."""
    steps = Selection(run, [rank.number], None, None).choose(rank, tables.STEPS)
    drawn = [track for track in (_step_track(steps), *_tracks(run, rank)) if len(track.slices)]
    if not drawn:
        return None
    clock, slices = alignment(run)[rank.number], [track.slices for track in drawn]
    first = min(int(rows["start"].min()) for rows in slices)
    last = max(
        int(np.where(rows["end"] == OPEN, rows["start"], rows["end"]).max()) for rows in slices
    )
    if any((rows["end"] == OPEN).any() for rows in slices):
        seen = max(rank.process.last_seen, rank.ending.time)
        last = max(last + (last - first) // 50, int(clock.to_common(seen)))
    lane_sets = [LaneSet(track.name, list(lanes_of(track, last))) for track in drawn]
    last = max(last, first + 1)
    return RankTimeline(rank.number, clock, lane_sets, first, last, steps, _typical(run, steps))


def _typical(run: Run, steps: Chosen) -> tuple[int, int] | None:
    is_ordinary = ordinary_steps(run, steps.rows) & (steps.end != OPEN)
    is_sampled = is_ordinary & (steps.rows["detailed"] != 0)
    candidates = np.flatnonzero(is_sampled if is_sampled.any() else is_ordinary)
    if not len(candidates):
        return None
    start, end = int(steps.start[candidates[-1]]), int(steps.end[candidates[-1]])
    return start - (end - start) // 4, end + (end - start) // 4


def _step_track(steps: Chosen) -> Track:
    slices = slices_between(steps.start, steps.end)
    slices["look"] = np.arange(len(slices))
    return Track("steps", slices, StepLooks(steps.rows["step"]))


def _tracks(run: Run, rank: Rank) -> Iterator[Track]:
    selection = Selection(run, [rank.number], None, None)
    collectives, operators, events = (
        selection.choose(rank, table)
        for table in (tables.COLLECTIVES, tables.OPERATORS, tables.DEVICE_EVENTS)
    )
    calls, host, work = (
        slices_between(chosen.start, chosen.end) for chosen in (collectives, operators, events)
    )
    yield from tracks.group_tracks(run, collectives, calls)
    yield from tracks.thread_tracks(
        run, rank, selection.choose(rank, tables.SPANS), operators, host
    )
    yield from tracks.stream_tracks(run, events, work)
    yield _sampled_lines(run, rank, selection.choose(rank, tables.SAMPLES))


def _sampled_lines(run: Run, rank: Rank, samples: Chosen) -> Track:
    """The user's line on the main thread. A whole flame chart would fill the screen."""
    rows = np.flatnonzero(main_thread_samples(rank, samples.rows))
    rows = rows[np.argsort(samples.start[rows], kind="stable")]
    stacks, which = np.unique(samples.rows["stack"][rows], return_inverse=True)
    ids: dict[Frame | None, int] = {}
    of_stack = [
        ids.setdefault(user_frame(run.stacks[stack]), len(ids)) for stack in stacks.tolist()
    ]
    lines, start = np.array(of_stack, np.int32)[which], samples.start[rows]
    end = np.minimum(samples.end[rows], OPEN - 2 * SAMPLE_PERIOD_NS) + SAMPLE_PERIOD_NS
    continues = start[1:] <= end[:-1] + SAMPLE_PERIOD_NS
    end[:-1][continues] = start[1:][continues]
    is_first = np.append(True, ~continues | (lines[1:] != lines[:-1]))[: len(rows)]
    slices = slices_between(start[is_first], end[np.roll(is_first, -1)])
    slices["look"] = lines[is_first]
    looks = [look(str(frame or "no stack"), "sample") for frame in ids]
    return Track("sampled line", slices, looks)


def lanes_of(track: Track, last: int) -> Iterator[Lane]:
    start, is_open = track.slices["start"], track.slices["end"] == OPEN
    end = np.maximum(np.where(is_open, last, track.slices["end"]), start + 1)
    order = np.lexsort((-end, start))
    start, end = start[order], end[order]
    # An event lies below all that began before it and have not ended.
    depths = np.arange(len(start)) - np.sort(end).searchsorted(start, "right")
    for _, rows in rows_by_key(np.minimum(depths, _DEEPEST).astype(np.uint8)):
        own_start, own_end, original = start[rows], end[rows], order[rows]
        reach = np.maximum.accumulate(own_end)
        fresh = reach - np.maximum(own_start, np.append(own_start[0], reach[:-1]))
        busy_before = np.append(0, np.cumsum(fresh))
        looks = track.slices["look"][original]
        yield Lane(own_start, own_end, reach, busy_before, is_open[original], looks, track.looks)
