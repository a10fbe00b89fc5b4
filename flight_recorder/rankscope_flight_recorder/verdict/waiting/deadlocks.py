"""Ranks that wait for each other in a circle."""

from collections import Counter

from rankscope.core.model.finding import Finding, Kind, known_step, locate, ranks_of
from rankscope.core.text import capitalized, columns, name_ranks
from rankscope_flight_recorder.verdict import tie_breaks, wording
from rankscope_flight_recorder.verdict.history import History
from rankscope_flight_recorder.verdict.tie_breaks import Blame
from rankscope_flight_recorder.verdict.waiting import evidence
from rankscope_flight_recorder.verdict.waiting.graph import Knot
from rankscope_flight_recorder.verdict.waiting.situation import Situation
from rankscope_flight_recorder.verdict.waiting.waits import Wait


def deadlock(situation: Situation, knot: Knot) -> Finding:
    run = situation.run
    waits = {number: evidence.main_wait(situation, number) for number in sorted(knot.ranks)}
    culprits, reason = _blame(situation, waits)
    cycle = situation.graph.shortest_cycle((culprits or sorted(knot.ranks))[0], knot.ranks)
    blamed = culprits or ranks_of(knot.ranks)
    victims = (situation.graph.waiting_for(knot.ranks) | knot.ranks) - set(blamed)
    order = [wait.rank for wait in cycle]
    table = [
        (
            f"rank {wait.rank}",
            f"waits for rank {awaited} in {evidence.described(wait)}",
            *wording.place(run.ranks[wait.rank], wait.stack),
        )
        for wait, awaited in zip(cycle, [*order[1:], order[0]], strict=True)
    ]
    lines = [
        "cycle: " + " -> ".join(map(str, [*order, order[0]])),
        *columns(
            [
                *table[: wording.MOST_ROWS * 2],
                *evidence.wait_rows(situation, (victims | knot.ranks) - set(order)),
            ]
        ),
        "",
        capitalized(f"{reason}.")
        if reason
        else "Nothing in the ranks' earlier calls says which of them is wrong.",
        *_usual_call(situation, cycle[0] if culprits else None),
        *evidence.caveats(situation, knot.ranks),
    ]
    summary = f"{name_ranks(knot.ranks)} wait for each other"
    if culprits:
        summary += f", since {name_ranks(culprits)} called {cycle[0].what} out of turn"
    return Finding(
        Kind.DEADLOCK,
        capitalized(summary),
        known_step(cycle[0].step),
        culprits,
        () if culprits else blamed,
        ranks_of(victims),
        locate(
            evidence.wait_stacks(situation, blamed),
            evidence.wait_stacks(situation, victims & knot.ranks),
        ),
        tuple(lines),
        "Give each send its recv, in the same order on both ranks."
        if "message" in cycle[0].where
        else "Make every rank call the same collectives, and use its groups in the same order.",
        _focus=evidence.focus_on(cycle[0], tuple(order)),
    )


def _blame(situation: Situation, waits: dict[int, Wait]) -> Blame:
    """A majority comes first: at a job's first checkpoint, it is the others that break a habit."""
    rows = {number: wait.row for number, wait in waits.items() if wait.row is not None}
    if (blame := _minority(waits)).culprits or len(rows) < len(waits):
        return blame
    return tie_breaks.break_tie(situation.run, rows)


def _minority(waits: dict[int, Wait]) -> Blame:
    """Most of the cycle is in one call, and all the rest of it is missing from that call."""
    attendance, count = Counter(wait.attendance for wait in waits.values()).most_common(1)[0]
    rest = {number for number, wait in waits.items() if wait.attendance is not attendance}
    if count <= len(rest) + len(attendance.unseen) or rest != attendance.absent:
        return Blame()
    reason = f"all the others in the cycle wait for {name_ranks(rest)} in the same call"
    return Blame(ranks_of(rest), reason)


def _usual_call(situation: Situation, wait: Wait | None) -> list[str]:
    if wait is None or wait.row is None:
        return []
    run, rank = situation.run, situation.run.ranks[wait.rank]
    if (departure := History(rank, wait.row).departure()) is None:
        return []
    usual = wording.call_at(run, rank, departure.usual)
    if departure.row == wait.row:
        return [f"At this point it used to call {usual}."]
    return [
        f"It called {wording.call_at(run, rank, departure.row)}, where it used to call {usual}."
    ]
