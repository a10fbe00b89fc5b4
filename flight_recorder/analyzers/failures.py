"""Why the job failed or hangs. One cause is one finding, however many ranks it hit."""

from collections.abc import Iterable, Iterator

from rankscope.core.finding import Finding
from rankscope.core.frames import user_frame
from rankscope.core.process import Fate
from rankscope.core.run import Rank, Run
from rankscope.flight_recorder.crashes import explanation
from rankscope.flight_recorder.crashes.first_failures import own_failures
from rankscope.flight_recorder.crashes.noticed_mismatches import noticed_mismatch
from rankscope.flight_recorder.crashes.symptoms import (
    has_failed,
    lost_its_peers,
    was_asked_to_stop,
    was_killed,
)
from rankscope.flight_recorder.mismatch.explanation import explain as explain_mismatch
from rankscope.flight_recorder.mismatch.search import root_divergences
from rankscope.flight_recorder.waiting.blocking import main_stack
from rankscope.flight_recorder.waiting.deadlocks import deadlock
from rankscope.flight_recorder.waiting.hangs import hang
from rankscope.flight_recorder.waiting.situation import Situation, situation_of
from rankscope.flight_recorder.waiting.stack_groups import odd_stack
from rankscope.flight_recorder.waiting.stalls import stall


def analyze(run: Run) -> list[Finding]:
    situation = situation_of(run)
    divergences = root_divergences(run)
    findings = [explain_mismatch(run, divergence) for divergence in divergences]
    if not divergences and (noticed := noticed_mismatch(run)):
        return [noticed]
    crashed = own_failures(situation, divergences)
    unplaced = [
        one
        for one in run.unplaced_endings
        if not lost_its_peers(one) and not was_asked_to_stop(one)
    ]
    if (
        len(crashed) == run.world_size
        and all(was_killed(rank.ending) for rank in crashed)
        and situation.overdue
    ):
        crashed = []  # somebody killed a job that was hanging
    findings += _crashes(situation, crashed)
    if unplaced and not findings:
        return [explanation.unplaced_crash(run, unplaced[0])]

    explained = {rank.number for rank in crashed}
    for divergence in divergences:
        explained |= {*divergence.blamed, *_still_in(situation, divergence.row_of)}
    findings += _waits(situation, explained, anything_found=bool(findings))
    return findings or list(_last_resorts(situation))


def _still_in(situation: Situation, row_of: dict[int, int]) -> set[int]:
    """The ranks that did not get far beyond a mismatch, and whose fate is its doing."""
    ranks = situation.run.ranks
    return {number for number, row in row_of.items() if len(ranks[number].collectives) - row <= 64}


def _crashes(situation: Situation, ranks: Iterable[Rank]) -> Iterator[Finding]:
    alike: dict[object, list[Rank]] = {}
    for rank in ranks:
        ending = rank.ending
        line = None if was_killed(ending) else user_frame(ending.stack)
        alike.setdefault((ending.fate, ending.error_type, ending.signal, line), []).append(rank)
    blameless = situation.run.ranks.keys() - {
        rank.number for same in alike.values() for rank in same
    }
    return (explanation.crash(situation, same, blameless) for same in alike.values())


def _waits(situation: Situation, explained: set[int], *, anything_found: bool) -> Iterator[Finding]:
    run = situation.run
    stalled: dict[object, list[int]] = {}
    left: list[Rank] = []
    dead_ends: set[int] = set()
    cycles = []
    for knot in situation.knots:
        rank = run.ranks[min(knot.ranks)]
        if not explained.isdisjoint(knot.ranks):
            continue
        if knot.is_cycle:
            cycles.append(knot)
        elif situation.own_waits(rank.number):
            dead_ends.add(rank.number)
        elif (
            rank.ending.fate is Fate.EXITED
            and not has_failed(rank.ending)
            and not rank.ending.stopped_by_us
        ):
            left.append(rank)
        elif _kept_others_waiting(situation, rank, anything_found):
            stalled.setdefault(
                (user_frame(main_stack(rank)), _is_proven(situation, rank)), []
            ).append(rank.number)
    found = [
        *_crashes(situation, left),
        *(deadlock(situation, knot) for knot in cycles),
        *(
            stall(situation, same, proven=_is_proven(situation, run.ranks[same[0]]))
            for same in stalled.values()
        ),
    ]
    yield from found
    # Where there is a cause, a collective that everybody entered is held up by it too.
    if dead_ends and not found and not anything_found and _is_hang(situation, dead_ends):
        yield hang(situation, dead_ends)


def _kept_others_waiting(situation: Situation, rank: Rank, anything_found: bool) -> bool:
    """When one rank dies, the others stop wherever they are, and some are bound to be behind."""
    waits = [
        wait
        for number in situation.graph.waiting_for([rank.number])
        for wait in situation.waits[number]
    ]
    if any(situation.is_long(wait) and rank.number in wait.attendance.awaited for wait in waits):
        return True
    if anything_found or lost_its_peers(rank.ending):
        return False
    return (
        situation.run.follows_failure
        or situation.is_stale(rank)
        or any(map(_timed_out, (situation.run.ranks[wait.rank] for wait in waits)))
    )


def _timed_out(rank: Rank) -> bool:
    return lost_its_peers(rank.ending) and "time" in rank.ending.message[:300].lower()


def _is_proven(situation: Situation, rank: Rank) -> bool:
    """Unless its record is current and whole, it may itself be waiting where we cannot see."""
    return not situation.is_stale(rank) and not lost_its_peers(rank.ending)


def _is_hang(situation: Situation, numbers: set[int]) -> bool:
    waits = [wait for number in numbers for wait in situation.waits[number]]
    ranks = situation.run.ranks
    return situation.run.follows_failure or any(
        situation.is_long(wait) or _timed_out(ranks[wait.rank]) for wait in waits
    )


def _last_resorts(situation: Situation) -> Iterator[Finding]:
    run = situation.run
    if run.follows_failure and (finding := odd_stack(run)):
        yield finding
    elif cut_off := [rank for rank in run if lost_its_peers(rank.ending)]:
        if not any(
            was_asked_to_stop(rank.ending)
            and not rank.ending.sent_by_parent
            and rank.process.is_recorded
            for rank in run
        ):
            yield explanation.lost_contact(situation, cut_off)
    elif unplaced := [ending for ending in run.unplaced_endings if lost_its_peers(ending)]:
        yield explanation.unplaced_crash(run, unplaced[0])
