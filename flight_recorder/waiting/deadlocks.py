"""Ranks that wait for each other in a circle."""

from rankscope.core.finding import Finding, known_step, locate, ranks_of
from rankscope.core.text import capitalized, columns, name_ranks
from rankscope.flight_recorder import wording
from rankscope.flight_recorder.history import usual_rows, who_departed
from rankscope.flight_recorder.waiting import evidence
from rankscope.flight_recorder.waiting.graph import Knot
from rankscope.flight_recorder.waiting.situation import Situation
from rankscope.flight_recorder.waiting.waits import Wait


def deadlock(situation: Situation, knot: Knot) -> Finding:
    run = situation.run
    waits = {number: evidence.main_wait(situation, number) for number in sorted(knot.ranks)}
    rows = {number: wait.row for number, wait in waits.items() if wait.row is not None}
    culprits = who_departed(run, rows) if len(rows) == len(waits) else ()
    reason = (
        f"{wording.verb(culprits, 'broke with its', 'broke with their')} own earlier order of calls"
        if culprits
        else ""
    )
    if not culprits and (odd := _odd_one_out(waits)) is not None:
        culprits, reason = (
            (odd,),
            f"all the others in the cycle wait for rank {odd} in the same call",
        )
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
            [*table[: wording.MOST_ROWS * 2], *evidence.wait_rows(situation, victims - set(order))]
        ),
        "",
        capitalized(f"{reason}.")
        if reason
        else "Nothing in the ranks' earlier calls says which of them is wrong.",
        *_usual_call(situation, cycle[0] if culprits else None),
        *evidence.caveats(situation, knot.ranks),
    ]
    summary = f"{name_ranks(order)} wait for each other"
    if culprits:
        summary += f", since {name_ranks(culprits)} called {cycle[0].what} out of turn"
    return Finding(
        "deadlock",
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
        "Make the ranks issue these calls in the same order, with each send before its "
        "peer's next recv."
        if "message" in cycle[0].where
        else "Make every rank use its groups in the same order.",
        _focus=evidence.focus_on(cycle[0], tuple(order)),
    )


def _odd_one_out(waits: dict[int, Wait]) -> int | None:
    """The one rank that is elsewhere while several wait in one call for it alone."""
    alone_awaited = [
        next(iter(wait.attendance.absent))
        for wait in waits.values()
        if len(wait.attendance.absent) == 1
    ]
    for number in set(alone_awaited):
        others = {wait.attendance for rank, wait in waits.items() if rank != number}
        if len(others) == 1 and alone_awaited.count(number) == len(waits) - 1 > 1:
            return number
    return None


def _usual_call(situation: Situation, wait: Wait | None) -> list[str]:
    if wait is None or wait.row is None:
        return []
    run = situation.run
    rank = run.ranks[wait.rank]
    usual = usual_rows(rank, wait.row)
    if not len(usual):
        return []
    row = rank.collectives[usual[-1]]
    where = wording.place(rank, run.stacks[row["stack"]])[0]
    call = f"{wording.operation(row)} in group {run.groups[row['group']].label}"
    return [f"At this point it used to call {call}{f', at {where}' if where else ''}."]
