"""The ranks that failed by themselves."""

from collections.abc import Sequence

from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.signals import SIGABRT
from rankscope.core.timing.alignment import alignment, error_between
from rankscope_flight_recorder.verdict.crashes.symptoms import (
    has_failed,
    lost_its_peers,
    touched_a_failed_peer,
    was_asked_to_stop,
    was_killed,
)
from rankscope_flight_recorder.verdict.mismatch.divergence import Divergence
from rankscope_flight_recorder.verdict.waiting.situation import Situation

_SAME_MOMENT_NS = 300 * 10**6  # a killed rank's time is that of its last heartbeat


def own_failures(situation: Situation, divergences: Sequence[Divergence]) -> list[Rank]:
    """In the order in which they failed."""
    run = situation.run
    failed = [rank for rank in run if has_failed(rank.ending)]
    failed.sort(key=lambda rank: (failed_at(run, rank), rank.number))
    timed = [rank for rank in failed if rank.ending.time > 0]
    own = [
        rank
        for rank in failed
        if not _is_consequence(situation, rank, timed[0] if timed else rank)
        and not any(_follows_from(run, rank, one) for one in divergences)
    ]
    own = [rank for rank in own if not touched_a_failed_peer(rank.ending)] or own
    if any(not _is_mute(rank) for rank in own if rank.ending.time <= 0):
        # A log without times: a rank with an error to show counts before those that only ended.
        own = [rank for rank in own if not _is_mute(rank) or rank.ending.out_of_memory_kill]
    return own or _singled_out(run, failed)


def failed_at(run: Run, rank: Rank) -> int:
    return int(alignment(run)[rank.number].to_common(rank.ending.time))


def is_later(run: Run, rank: Rank, than: Rank) -> bool:
    if rank.ending.time <= 0 or than.ending.time <= 0:
        return False
    error = error_between(run, rank.number, than.number, rank.ending.time)
    # Where no collective aligns two hosts, their wall clocks are all that there is to go by.
    margin = _SAME_MOMENT_NS + (error if error < float("inf") else 0)
    return failed_at(run, rank) - failed_at(run, than) > margin


def _is_mute(rank: Rank) -> bool:
    """It ended with no error of its own to show."""
    ending = rank.ending
    plain_abort = ending.signal == SIGABRT and not ending.message
    return was_killed(ending) or ending.fate is Fate.EXITED or plain_abort


def _is_consequence(situation: Situation, rank: Rank, first: Rank) -> bool:
    run, ending = situation.run, rank.ending
    if rank.number in situation.cut_off or was_asked_to_stop(ending):
        return True
    if ending.out_of_memory_kill:
        return False
    waits = situation.waits.get(rank.number, [])
    awaited = situation.graph.awaited_by(rank.number)
    if _is_mute(rank):
        # A launcher, a watchdog or a person ended a rank that was only waiting.
        gave_up = any(wait.failed or situation.is_long(wait) for wait in waits)
        dead_peer = any(
            has_failed(run.ranks[one].ending) and not is_later(run, run.ranks[one], rank)
            for one in awaited
        )
        return (
            gave_up
            or _ended_later(situation, rank, first)
            or (dead_peer and not was_killed(ending))
        )
    # It was in a collective with a rank that had died, and raised an error of its own making.
    return (
        ending.fate is Fate.EXCEPTION
        and rank is not first
        and first.number in awaited
        and not _same_error(rank, first)
    )


def _ended_later(situation: Situation, rank: Rank, first: Rank) -> bool:
    run = situation.run
    if rank.ending.fate is not Fate.EXITED or min(rank.ending.time, first.ending.time) <= 0:
        return is_later(run, rank, first)
    if first.number not in situation.cut_off:
        # The job's own handler may answer the launcher's SIGTERM with an exit, in no time.
        return is_later(run, rank, first) or rank.ending.stack[:1] != first.ending.stack[:1]
    # A rank closes its connections well before it is gone, so its victims may end first.
    hung_up = first.number in situation.graph.waiting_for([rank.number]) and not any(
        map(situation.timed_out, situation.cut_off)
    )
    return is_later(run, rank, first) and not hung_up


def _same_error(one: Rank, other: Rank) -> bool:
    return (
        one.ending.error_type == other.ending.error_type
        and one.ending.stack[:1] == other.ending.stack[:1]
    )


def _follows_from(run: Run, rank: Rank, divergence: Divergence) -> bool:
    """gloo answers a mismatch by aborting whichever rank notices it, and wrong data soon raises."""
    if rank.number not in divergence.row_of:
        return rank.number in run.groups[divergence.group].members and _is_mute(rank)
    return divergence.still_holds(rank) or rank.number in divergence.blamed


def _singled_out(run: Run, failed: list[Rank]) -> list[Rank]:
    """A request to stop that reached one rank first, and not from its launcher."""
    if len(failed) < 2 or not failed[0].process.is_recorded:
        return []
    first, ending = failed[0], failed[0].ending
    from_outside = (
        ending.fate is Fate.SIGNAL and not ending.sent_by_parent and not ending.stopped_by_us
    )
    others_followed = all(
        lost_its_peers(rank.ending) or rank.ending.sent_by_parent or is_later(run, rank, first)
        for rank in failed[1:]
    )
    return [first] if from_outside and was_asked_to_stop(ending) and others_followed else []
