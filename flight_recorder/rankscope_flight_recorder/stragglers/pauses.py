"""Waits that were long enough to be a hang, and then ended."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankscope.core.capture.settings import DEFAULT_HANG_AFTER
from rankscope.core.model.collectives import CollectiveFlag
from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.phase import Phase
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.span_kind import SpanKind
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.text import capitalized, counted, duration, name_ranks
from rankscope.core.timing.arrivals import arrivals, reached_times
from rankscope.core.timing.freezes import frozen_times
from rankscope.core.timing.intervals import Intervals, between
from rankscope.core.timing.phases import phase_at
from rankscope.core.timing.sampled_lines import Window, costliest_lines
from rankscope_flight_recorder.stragglers.costly_phases import costly_phases
from rankscope_flight_recorder.verdict import wording

_MOST_PAUSES_EXAMINED = 20


class _Wait(NamedTuple):
    length: int
    rank: Rank
    row: int
    until: int
    awake: int
    """The part of its length in which the rank was not stopped."""


def analyze(run: Run) -> Iterator[Finding]:
    waits = {rank.number: _long_waits(run, rank) for rank in run}
    by_latecomer: dict[tuple[int, int], list[_Wait]] = {}
    for number, rank_waits in waits.items():
        for wait in rank_waits:
            arrival = arrivals(run)[number][wait.row]
            by_latecomer.setdefault((arrival["last"], arrival["last_row"]), []).append(wait)
    longest_first = sorted(by_latecomer.items(), key=lambda item: -_longest(item[1]).length)
    by_cause: dict[object, list[Finding]] = {}
    awaited_phases = set()
    for (number, row), waiters in longest_first[:_MOST_PAUSES_EXAMINED]:
        late, length = run.ranks[number], _longest(waiters).length
        arrived = int(reached_times(late.collectives[row : row + 1])[0])
        absence = between(arrived - length, arrived)
        # A rank that was itself waiting then only passed the pause on.
        if any(2 * _overlap(wait, absence) > length for wait in waits[number]):
            continue
        phase = phase_at(run, late, arrived - length // 2)
        if phase in (Phase.EVALUATION, Phase.CHECKPOINT):
            awaited_phases.add(phase)
        else:
            finding = _pause(run, waiters, late, row, absence)
            by_cause.setdefault((number, finding.locations[:1]), []).append(finding)
    for first, *again in by_cause.values():
        more = (f"It happened {counted(len(again), 'more time')}.",) if again else ()
        yield replace(first, evidence=first.evidence + more)
    yield from costly_phases(run, awaited_phases)


def _longest(waits: list[_Wait]) -> _Wait:
    return max(waits, key=lambda wait: wait.length)


def _overlap(wait: _Wait, times: Intervals) -> int:
    return (between(wait.until - wait.length, wait.until) & times).total


def _long_waits(run: Run, rank: Rank) -> list[_Wait]:
    shortest = run.hang_after_ns or int(DEFAULT_HANG_AFTER * 1e9)
    if rank.outline.facts["longest"].max(initial=0) < shortest:
        return []
    rows = rank.collectives
    reached = reached_times(rows)
    long = np.flatnonzero((reached > 0) & (rows["end"] - reached >= shortest))
    table, calls = arrivals(run)[rank.number][long], rows[long]
    arrival = np.maximum(calls["start"], reached[long]) + table["waiting"]
    on_host = calls["flags"] & CollectiveFlag.ON_DEVICE.value == 0
    # gloo also marks the end of a call that timed out before the last rank came.
    has_met = (table["last"] != UNKNOWN) & ~(on_host & (arrival >= calls["end"]))
    # A call that stayed open while the rank went on held nobody up until then.
    step_ends = rank.steps["end"] if on_host.all() else reached[:0]
    events = np.sort(np.concatenate([reached, step_ends]))
    since = events[np.searchsorted(events, arrival) - 1]
    awake = arrival - since - frozen_times(rank).within(since, arrival)
    waits = {}
    for at in np.flatnonzero(has_met & (awake >= shortest)).tolist():
        length = int(arrival[at] - since[at])
        waits[since[at]] = _Wait(length, rank, long[at], int(arrival[at]), int(awake[at]))
    return list(waits.values())


def _pause(run: Run, waiters: list[_Wait], late: Rank, row: int, absence: Intervals) -> Finding:
    wait, call = _longest(waiters), late.collective(row)
    victims = ranks_of(waiter.rank.number for waiter in waiters)
    arrived = int(absence.ends[0])
    if call["issued"] > 0 and 2 * (arrived - call["issued"]) > wait.length:
        stack = run.stacks[call["stack"]]
        doing = f"the device of rank {late.number} ran work queued before {user_frame(stack)}"
    else:
        lines = costliest_lines(run, Window(late, absence))
        stack = lines[0].stack if lines else ()
        doing = f"rank {late.number} was late"
        if stack:
            doing = (
                f"rank {late.number} was {_activity(late, absence, stack)} at {user_frame(stack)}"
            )
    operation = wording.operation(wait.rank.collective(wait.row))
    return Finding(
        Kind.PAUSE,
        capitalized(
            f"{name_ranks(victims)} waited {duration(wait.awake)} in {operation} while {doing}"
        ),
        known_step(call["step"]),
        victims=victims,
        locations=locate({late.number: stack}),
        _focus=Focus(arrived, late.number, int(call["group"]), int(call["seq"])),
    )


def _activity(rank: Rank, absence: Intervals, stack: Stack) -> str:
    compiles = Intervals.of(rank.spans, rank.spans["kind"] == SpanKind.COMPILE)
    if 2 * (compiles & absence).total > absence.total:
        return "compiling"
    is_importing = any(frame.file.startswith("<frozen importlib") for frame in stack)
    return "importing" if is_importing else "busy"
