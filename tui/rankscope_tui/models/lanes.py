"""A rank's tracks as lanes of events, indexed so that drawing costs the same however many."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.frames import Frame, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import SAMPLE_PERIOD_NS, Rows
from rankscope.core.timing.alignment import Clock, alignment
from rankscope_profiler.export import tracks
from rankscope_profiler.export.model import OPEN, Look, Track, look, slices_between
from rankscope_profiler.export.selection import Chosen, Selection
from rankscope_tui.models.flame import main_thread_samples

_DEEPEST = 100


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
    _found: dict[str, Rows] = field(default_factory=dict)

    def at(self, time: int) -> int:
        """The event at that time, or else the nearest."""
        before = max(int(self.start.searchsorted(time, "right")) - 1, 0)
        if before + 1 < len(self.start) and time >= self.end[before]:
            return before + int(self.start[before + 1] - time < time - self.end[before])
        return before

    def starts_of(self, needle: str) -> Rows:
        """Of the events with that in their name. The last answer is kept for the next match."""
        if needle not in self._found:
            named = np.array([needle in one.name.lower() for one in self.looks])
            self._found.clear()
            self._found[needle] = self.start[named[self.look]] if named.any() else self.start[:0]
        return self._found[needle]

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


def rank_timeline(run: Run, rank: Rank) -> RankTimeline | None:
    """It has the tracks of the export, so that both show the same."""
    drawn = [one for one in _tracks(run, rank) if len(one.slices)]
    if not drawn:
        return None
    clock = alignment(run)[rank.number]
    first = min(int(one.slices["start"].min()) for one in drawn)
    last = max(
        int(np.where(one.slices["end"] == OPEN, one.slices["start"], one.slices["end"]).max())
        for one in drawn
    )
    if any((one.slices["end"] == OPEN).any() for one in drawn):
        seen = max(rank.process.last_seen, rank.ending.time)
        last = max(last + (last - first) // 50, int(clock.to_common(seen)))
    lane_sets = [LaneSet(one.name, list(lanes_of(one, last))) for one in drawn]
    return RankTimeline(rank.number, clock, lane_sets, first, max(last, first + 1))


def _tracks(run: Run, rank: Rank) -> Iterator[Track]:
    selection = Selection(run, [rank.number], None, None)
    yield from tracks.step_tracks(selection.choose(rank, tables.STEPS))
    collectives, operators, events = (
        selection.choose(rank, table)
        for table in (tables.COLLECTIVES, tables.OPERATORS, tables.DEVICE_EVENTS)
    )
    calls, host, work = (
        slices_between(one.start, one.end) for one in (collectives, operators, events)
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
    of_stack = [ids.setdefault(user_frame(run.stacks[one]), len(ids)) for one in stacks.tolist()]
    lines, start = np.array(of_stack, np.int32)[which], samples.start[rows]
    end = np.minimum(samples.end[rows], OPEN - 2 * SAMPLE_PERIOD_NS) + SAMPLE_PERIOD_NS
    continues = start[1:] <= end[:-1] + SAMPLE_PERIOD_NS
    end[:-1][continues] = start[1:][continues]
    is_first = np.append(True, ~continues | (lines[1:] != lines[:-1]))[: len(rows)]
    slices = slices_between(start[is_first], end[np.roll(is_first, -1)])
    slices["look"] = lines[is_first]
    looks = [look(str(one or "no stack"), "sample") for one in ids]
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
