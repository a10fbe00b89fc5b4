"""Why the job failed or hangs. One cause is one finding, however many ranks it hit."""

import re
from collections.abc import Iterable, Iterator

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.frames import user_frame
from rankscope.core.model.run import Rank, Run
from rankscope_flight_recorder.verdict.crashes import explanation
from rankscope_flight_recorder.verdict.crashes.first_failures import failed_at, own_failures
from rankscope_flight_recorder.verdict.crashes.noticed_mismatches import noticed_mismatch
from rankscope_flight_recorder.verdict.crashes.symptoms import (
    has_failed,
    lost_its_peers,
    was_asked_to_stop,
    was_killed,
)
from rankscope_flight_recorder.verdict.mismatch.explanation import explain as explain_mismatch
from rankscope_flight_recorder.verdict.mismatch.search import root_divergences
from rankscope_flight_recorder.verdict.waiting.blocking import main_stack, waits_on_the_side
from rankscope_flight_recorder.verdict.waiting.deadlocks import deadlock
from rankscope_flight_recorder.verdict.waiting.group_creation import creation_mismatch
from rankscope_flight_recorder.verdict.waiting.hangs import hang
from rankscope_flight_recorder.verdict.waiting.leavers import (
    call_too_many,
    has_exited,
    has_finished,
)
from rankscope_flight_recorder.verdict.waiting.situation import Situation, situation_of
from rankscope_flight_recorder.verdict.waiting.stack_groups import odd_stack
from rankscope_flight_recorder.verdict.waiting.stalls import stall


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
        explained.update(divergence.blamed)
        explained.update(one.number for one in run if divergence.still_holds(one))
    if crashed:  # whoever exited afterwards was told to, or gave up
        first = failed_at(run, crashed[0])
        explained |= {
            one.number for one in run if has_exited(one) and failed_at(run, one) > first > 0
        }
    findings += _waits(situation, explained, anything_found=bool(findings))
    return findings or list(_last_resorts(situation))


def _crashes(situation: Situation, ranks: Iterable[Rank]) -> Iterator[Finding]:
    alike: dict[object, list[Rank]] = {}
    for rank in ranks:
        ending = rank.ending
        line = None if was_killed(ending) else user_frame(ending.stack)
        # Messages of one cause differ in their numbers and quoted names.
        gist = re.sub(r"\d+|'.*?'", "", ending.message.strip().partition("\n")[0])[:40]
        key = (ending.fate, ending.error_type, ending.signal, line, gist)
        alike.setdefault(key, []).append(rank)
    blameless = situation.run.ranks.keys() - {
        rank.number for same in alike.values() for rank in same
    }
    return (explanation.crash(situation, same, blameless) for same in alike.values())


def _waits(situation: Situation, explained: set[int], *, anything_found: bool) -> list[Finding]:
    run = situation.run
    knots = [knot for knot in situation.knots if explained.isdisjoint(knot.ranks)]
    cycles = [knot for knot in knots if knot.is_cycle]
    ends = {number for knot in knots if not knot.is_cycle for number in knot.ranks}
    dead_ends = {number for number in ends if situation.own_waits(number)}
    awaited = [run.ranks[number] for number in sorted(ends - dead_ends)]

    found = _absences(situation, awaited, anything_found)
    is_hang = not found and not anything_found and dead_ends and _is_hang(situation, dead_ends)
    stuck = {number for knot in cycles for number in knot.ranks} | (dead_ends if is_hang else set())
    if creation := creation_mismatch(situation, stuck):
        return [*found, creation]
    found += [deadlock(situation, knot) for knot in cycles]
    # Where there is a cause, a collective that everybody entered is held up by it too.
    return [hang(situation, dead_ends)] if is_hang and not found else found


def _absences(situation: Situation, awaited: list[Rank], anything_found: bool) -> list[Finding]:
    """For the ranks that others wait for, and that wait for nobody."""
    finished = {rank.number for rank in awaited if has_finished(rank)}
    left = [rank for rank in awaited if has_exited(rank)]
    late = [
        rank
        for rank in awaited
        if not has_exited(rank) and _kept_others_waiting(situation, rank, anything_found)
    ]
    is_settled = left or any(rank.number in finished for rank in late)
    if is_settled and not anything_found and (extra := call_too_many(situation, finished)):
        return [extra, *_stalls(situation, [rank for rank in late if rank.number not in finished])]
    return [*_crashes(situation, left), *_stalls(situation, late)]


def _stalls(situation: Situation, ranks: list[Rank]) -> Iterator[Finding]:
    held_up = [rank.number for rank in ranks if waits_on_the_side(rank)]
    held_up = held_up if len(held_up) < len(ranks) else []
    alike: dict[tuple[object, bool], list[int]] = {}
    for rank in (one for one in ranks if one.number not in held_up):
        key = user_frame(main_stack(rank)), _is_proven(situation, rank)
        alike.setdefault(key, []).append(rank.number)
    for (_, proven), numbers in alike.items():
        yield stall(situation, numbers, proven=proven, held_up=held_up)


def _kept_others_waiting(situation: Situation, rank: Rank, anything_found: bool) -> bool:
    """When one rank dies, the others stop wherever they are, and some are bound to be behind."""
    waits = [
        wait
        for number in situation.graph.waiting_for([rank.number])
        for wait in situation.waits[number]
    ]
    if any(situation.is_long(wait) and rank.number in wait.attendance.awaited for wait in waits):
        return True
    if anything_found or rank.number in situation.cut_off:
        return False
    return (
        situation.run.follows_failure
        or situation.is_stale(rank)
        or any(situation.timed_out(wait.rank) for wait in waits)
    )


def _is_proven(situation: Situation, rank: Rank) -> bool:
    """Unless its record is current and whole, it may itself be waiting where we cannot see."""
    return not situation.is_stale(rank) and rank.number not in situation.cut_off


def _is_hang(situation: Situation, numbers: set[int]) -> bool:
    waits = [wait for number in numbers for wait in situation.waits[number]]
    return situation.run.follows_failure or any(
        situation.is_long(wait) or situation.timed_out(wait.rank) for wait in waits
    )


def _last_resorts(situation: Situation) -> Iterator[Finding]:
    run = situation.run
    cut_off = [run.ranks[number] for number in sorted(situation.cut_off)]
    odd = odd_stack(run) if run.follows_failure else None
    # Ranks whose connection broke are not waiting, though their stacks say so.
    if odd and (
        odd.kind != Kind.HANG or not cut_off or any(map(situation.timed_out, situation.cut_off))
    ):
        yield odd
    elif cut_off and (rank := _only_one_to_hang_up(situation, cut_off)):
        yield explanation.hung_up(situation, rank)
    elif cut_off:
        if not any(
            was_asked_to_stop(rank.ending)
            and not rank.ending.sent_by_parent
            and rank.process.is_recorded
            for rank in run
        ):
            yield explanation.lost_contact(situation, cut_off)
    elif unplaced := [ending for ending in run.unplaced_endings if lost_its_peers(ending)]:
        yield explanation.unplaced_crash(run, unplaced[0])


def _only_one_to_hang_up(situation: Situation, cut_off: list[Rank]) -> Rank | None:
    """With no network in between, and no rank gone, a live one must have closed the connection."""
    run = situation.run
    elsewhere = [rank for rank in run if rank.number not in situation.waits]
    if len(elsewhere) != 1 or run.missing_ranks or len({rank.process.host for rank in run}) > 1:
        return None
    (rank,) = elsewhere
    failed = (one for one in run if has_failed(one.ending))
    first = min(failed, key=lambda one: failed_at(run, one), default=None)
    is_awaited = any(rank.number in situation.graph.awaited_by(one.number) for one in cut_off)
    is_innocent = rank in cut_off or not rank.process.is_recorded
    return rank if first in cut_off and is_awaited and not is_innocent else None
