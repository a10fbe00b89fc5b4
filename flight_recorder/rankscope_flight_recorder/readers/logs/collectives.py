"""Puts the timeouts and counters of a log into the run."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from rankscope.core.model.collectives import CollectiveFlag, Op, Progress, State
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import COLLECTIVES, UNKNOWN, Rows
from rankscope_flight_recorder.readers.logs.evidence import Work
from rankscope_flight_recorder.readers.logs.groups import LoggedGroup

_MOST_QUOTES = 3


def add_collectives(groups: Iterable[LoggedGroup], run: Run) -> None:
    dumped = {rank.number for rank in run if rank.has(COLLECTIVES)}
    rows_of: dict[int, list[Rows]] = defaultdict(list)
    for logged in groups:
        group = _dumped_group(logged, run) if dumped else _intern(logged, run)
        for number in sorted(logged.works.keys() | logged.counters.keys()):
            rank, works = run.rank(number), _works(logged, number)
            lines = [work.line for work in works[:1]]
            lines += [logged.counters[number].line] if number in logged.counters else []
            rank.quotes += [line.quote() for line in dict.fromkeys(lines)]
            del rank.quotes[_MOST_QUOTES:]
            if group is not None and number in dumped:
                _complete_dump(rank, group, works, run)
            elif group is not None:
                rows_of[number].append(_rows(works, group, run))
                if not logged.counts_sends:
                    rank.progress[group] = _progress(logged, number, works)
    for number, rows in rows_of.items():
        run.ranks[number].provide(COLLECTIVES.name, np.concatenate(rows))


def _intern(logged: LoggedGroup, run: Run) -> int:
    comparable_from = None if logged.counts_sends else 0
    return run.groups.intern(dataclasses.replace(logged.group, comparable_from=comparable_from))


def _dumped_group(logged: LoggedGroup, run: Run) -> int | None:
    """The newest group of that name in the dumps, if it holds the ranks that logged."""
    ranks = logged.works.keys() | logged.counters.keys()
    fitting = [
        (group.generation, index)
        for index, group in enumerate(run.groups)
        if group.name == logged.group.name and ranks <= set(group.members)
    ]
    return max(fitting)[1] if fitting else None


def _works(logged: LoggedGroup, rank: int) -> list[Work]:
    """One for each number: the most telling of those that were logged."""
    best: dict[int, Work] = {}
    for work in logged.works.get(rank, ()):
        if work.seq not in best or best[work.seq].op is Op.UNKNOWN:
            best[work.seq] = work
    counters = logged.counters.get(rank)
    if not best and counters and counters.enqueued > counters.completed:
        # Its own watchdog had not fired yet, but it waited too.
        seq = counters.completed + 1
        waiting = Work(counters.line, counters.group_rank, seq, Op.UNKNOWN, state=State.UNFINISHED)
        return [dataclasses.replace(waiting, counts_sends=logged.counts_sends)]
    return [best[seq] for seq in sorted(best)]


def _progress(logged: LoggedGroup, rank: int, works: list[Work]) -> Progress:
    numbers = [work.seq for work in works]
    counters = logged.counters.get(rank)
    if counters is None:
        return Progress(max(numbers))
    completed = min([counters.completed, *(seq - 1 for seq in numbers)])
    return Progress(max([counters.enqueued, *numbers]), completed)


def _rows(works: list[Work], group: int, run: Run) -> Rows:
    rows = COLLECTIVES.rows(len(works))
    rows["group"] = group
    rows["flags"] = CollectiveFlag.ON_DEVICE
    rows["seq"] = [UNKNOWN if work.counts_sends else work.seq for work in works]
    rows["op"] = [work.op for work in works]
    rows["state"] = [work.state for work in works]
    rows["call"] = [run.calls.intern(work.call) for work in works]
    rows["stack"] = [run.stacks.intern(tuple(work.frames)) for work in works]
    return rows


def _complete_dump(rank: Rank, group: int, works: list[Work], run: Run) -> None:
    """A dump in JSON has no stacks, but the log has that of the collective that timed out."""
    for work in works:
        if work.frames and not work.counts_sends:
            rows = rank.collectives.copy()
            lacking = (rows["group"] == group) & (rows["seq"] == work.seq) & (rows["stack"] == 0)
            rows["stack"][lacking & (rows["op"] == work.op)] = run.stacks.intern(tuple(work.frames))
            rank.provide(COLLECTIVES.name, rows)
