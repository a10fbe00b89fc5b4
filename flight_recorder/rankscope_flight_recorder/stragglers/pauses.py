"""Waits that were long enough to be a hang, and then ended."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankscope.core.model.collectives import POINT_TO_POINT, State
from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.text import capitalized, counted, duration, name_ranks
from rankscope.core.timing.matching import line_up
from rankscope_flight_recorder.stragglers.lines import time_by_line
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.waiting.blocking import warming_up
from rankscope_flight_recorder.verdict.waiting.situation import hang_after_ns, situation_of

_MOST_PAUSES_EXAMINED = 20


def analyze(run: Run) -> Iterator[Finding]:
    waiters: dict[tuple[int, ...], dict[int, Rows]] = {}
    for rank in run:
        for row in _long_waits(run, rank):
            pair = (rank.number, int(row["peer"])) if row["op"] in POINT_TO_POINT else ()
            waiters.setdefault((int(row["group"]), int(row["seq"]), *pair), {})[rank.number] = row
    longest = sorted(waiters.values(), key=lambda rows: -max(map(_length, rows.values())))
    by_cause: dict[object, list[Finding]] = {}
    waited = {(number, int(row["step"])) for rows in longest for number, row in rows.items()}
    for rows in longest[:_MOST_PAUSES_EXAMINED]:
        late = _latecomer(run, rows)
        # One that was itself waiting in that step only passed the pause on.
        if late and (late[0].number, late[2]) not in waited:
            finding = _pause(run, rows, *late)
            by_cause.setdefault((late[0].number, finding.locations[:1]), []).append(finding)
    for first, *again in by_cause.values():
        more = (f"It happened {counted(len(again), 'more time')}.",) if again else ()
        yield replace(first, evidence=first.evidence + more)


def _length(row: Rows) -> int:
    return int(row["end"] - row["issued"])


def _long_waits(run: Run, rank: Rank) -> Rows:
    rows = rank.collectives
    long = (
        (rows["state"] == State.DONE)
        & (rows["issued"] > 0)
        & (rows["end"] - rows["issued"] >= hang_after_ns(run))
    )
    for wait in situation_of(run).waits.get(rank.number, ()):
        if wait.row is not None:  # it ended by failing
            long[wait.row :] = False
    # An async call that stays open over several steps held nobody up.
    ended_in = np.searchsorted(rows["issued"], rows["end"][long]) - 1
    found: Rows = rows[long][rows["step"][ended_in] == rows["step"][long]]
    return found


def _latecomer(run: Run, rows: dict[int, Rows]) -> tuple[Rank, int, int] | None:
    """The rank, the time on its own clock at which it arrived, and its step."""
    row = next(iter(rows.values()))
    if row["op"] in POINT_TO_POINT:
        peer = run.ranks.get(int(row["peer"]))
        if peer is None:
            return None
        theirs = peer.collectives
        answer = (theirs["op"] == sum(POINT_TO_POINT) - row["op"]) & (
            theirs["peer"] == next(iter(rows))
        )
        answers = theirs[answer & (theirs["group"] == row["group"]) & (theirs["seq"] == row["seq"])]
        prompt = {peer.number: answers[-1]} if len(answers) else {}
    else:
        lined = line_up(run).get(int(row["group"]))
        position = lined.position_of(int(row["seq"])) if lined else None
        everyone = lined.at(position) if lined and position is not None else {}
        prompt = {
            number: own for number, own in everyone.items() if number not in rows and own["end"] > 0
        }
    if not prompt:
        return None
    number = min(prompt, key=lambda one: _length(prompt[one]))
    return run.ranks[number], int(prompt[number]["issued"]), int(prompt[number]["step"])


def _pause(run: Run, rows: dict[int, Rows], late: Rank, arrived: int, step: int) -> Finding:
    row = max(rows.values(), key=_length)
    lines = time_by_line(run, late, arrived - _length(row), arrived)
    stack = max(lines.values(), key=lambda one: one.time).stack if lines else ()
    doing = f"was {warming_up(stack) or 'busy'} at {user_frame(stack)}" if stack else "was late"
    return Finding(
        Kind.PAUSE,
        capitalized(
            f"{name_ranks(rows)} waited {duration(_length(row))} in {wording.operation(row)} "
            f"while rank {late.number} {doing}"
        ),
        known_step(step),
        victims=ranks_of(rows),
        locations=locate({late.number: stack}),
        _focus=Focus(arrived, late.number, int(row["group"]), int(row["seq"])),
    )
