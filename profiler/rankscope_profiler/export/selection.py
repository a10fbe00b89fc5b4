"""Which rows of a run go into a trace, and where they lie on the aligned clock."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rankscope.core.errors import UsageError
from rankscope.core.model import tables
from rankscope.core.model.collectives import OPEN_STATES
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, Rows, Table
from rankscope.core.ranges import whole_numbers
from rankscope.core.text import name_ranks, rank_ranges
from rankscope.core.timing.alignment import alignment
from rankscope_profiler.export.model import OPEN

DRAWN_TABLES = (
    tables.STEPS,
    tables.SPANS,
    tables.OPERATORS,
    tables.SAMPLES,
    tables.DEVICE_EVENTS,
    tables.COLLECTIVES,
    tables.MEMORY,
)


class Chosen(NamedTuple):
    rows: Rows
    indexes: Rows
    """Where `rows` stand in their table."""
    start: Rows
    end: Rows


class Nearby(NamedTuple):
    """The events within `reach` of any of some moments on the aligned clock."""

    moments: tuple[int, ...]
    reach: int

    def distances(self, start: Rows, end: Rows) -> Rows:
        apart = [np.maximum(start - moment, moment - end) for moment in self.moments]
        distances: Rows = np.min(apart, axis=0)
        return distances


class Selection:
    def __init__(
        self,
        run: Run,
        ranks: Iterable[int] | None,
        steps: Iterable[int] | None,
        window: tuple[int, int] | None,
    ) -> None:
        self.ranks = _chosen_ranks(run, ranks)
        self.window = window
        self.steps = None if steps is None else whole_numbers(steps, "steps")
        self.nearby: dict[int, Nearby] = {}
        """For the ranks of which only a part is wanted."""
        self.bystanders: set[int] = set()
        """The ranks whose steps are drawn without details."""
        self._cut: dict[tuple[int, str], Chosen] = {}
        self._clocks = alignment(run)
        self._step_times: dict[int, Rows] = {}
        if self.steps is not None:
            self._check_steps(self.steps)

    def aligned(self, rank: Rank, times: Rows) -> Rows:
        return np.asarray(self._clocks[rank.number].to_common(times), np.int64)

    def choose(self, rank: Rank, table: Table) -> Chosen:
        if (rank.number, table.name) in self._cut:
            return self._cut[rank.number, table.name]
        rows = rank.table(table, keep=table is tables.COLLECTIVES)
        own_start, own_end = _interval(table, rows)
        start = self.aligned(rank, own_start)
        end = np.where(own_end == UNKNOWN, OPEN, np.maximum(self.aligned(rank, own_end), start))
        wanted = own_start != UNKNOWN
        if self.window is not None:
            wanted &= (start <= self.window[1]) & (end >= self.window[0])
        if self.steps is not None:
            unnumbered = (rows["step"] == UNKNOWN) & self._touches_steps(rank, own_start, own_end)
            wanted &= np.isin(rows["step"], self.steps) | unnumbered
        indexes = np.flatnonzero(wanted)
        if len(indexes) == len(rows):
            return Chosen(rows, indexes, start, end)
        return Chosen(rows.take(indexes), indexes, start[indexes], end[indexes])

    def keep_nearest(self, rank: Rank, moments: Sequence[int], count: int) -> None:
        """Only so many of the rank's events: those around these moments and around its end."""
        chosen = {table.name: self.choose(rank, table) for table in DRAWN_TABLES}
        starts = np.concatenate([events.start for events in chosen.values()])
        if len(starts) <= count:
            return
        # Stacks go on being sampled long after a rank that hangs has made its last call.
        last_call = int(chosen[tables.COLLECTIVES.name].start.max(initial=0))
        nearby = Nearby((*moments, last_call, int(starts.max())), OPEN)
        distances = [nearby.distances(events.start, events.end) for events in chosen.values()]
        reach = int(np.partition(np.concatenate(distances), count)[count])
        self.nearby[rank.number] = nearby._replace(reach=reach)
        for (name, events), distance in zip(chosen.items(), distances, strict=True):
            kept = np.flatnonzero(distance <= reach)
            self._cut[rank.number, name] = Chosen(*(part.take(kept) for part in events))

    def _touches_steps(self, rank: Rank, start: Rows, end: Rows) -> Rows:
        steps = self._step_times[rank.number]
        following = np.searchsorted(steps["end"], start)
        starts = np.append(steps["start"], OPEN)[following]
        return np.asarray(starts <= np.where(end == UNKNOWN, OPEN - 1, end))

    def _check_steps(self, wanted: list[int]) -> None:
        known: set[int] = set()
        for rank in self.ranks:
            steps = rank.table(tables.STEPS, keep=False)
            self._step_times[rank.number] = steps[np.isin(steps["step"], wanted)]
            # The step in which a job hung or died never finished.
            for table in (tables.STEPS, tables.COLLECTIVES, tables.SAMPLES, tables.SPANS):
                if known.isdisjoint(wanted):
                    known.update(np.unique(rank.table(table, keep=False)["step"]).tolist())
                    known.discard(UNKNOWN)
        if not known:
            raise UsageError("the input has no steps to choose from")
        if known.isdisjoint(wanted):
            raise UsageError(f"the input has none of those steps; it has {rank_ranges(known)}")


def _chosen_ranks(run: Run, ranks: Iterable[int] | None) -> list[Rank]:
    if ranks is None:
        return list(run)
    chosen = [run.ranks[number] for number in whole_numbers(ranks, "ranks") if number in run.ranks]
    if not chosen:
        has = name_ranks(run.ranks) if run.ranks else "no ranks"
        raise UsageError(f"the input has none of those ranks; it has {has}")
    return chosen


def _interval(table: Table, rows: Rows) -> tuple[Rows, Rows]:
    if table is tables.MEMORY:
        return rows["time"], rows["time"]
    if table is not tables.COLLECTIVES:
        return rows["start"], rows["end"]
    start = np.where(rows["start"] == UNKNOWN, rows["issued"], rows["start"])
    # Only one that is known not to have finished is open. Of the others we know just a moment.
    has_length = (rows["end"] != UNKNOWN) | np.isin(rows["state"], OPEN_STATES)
    return start, np.where(has_length, rows["end"], start)
