"""Tells a rank's own failure from what another's failure does to it.

A reader types each ending by itself. Here it is seen beside the other ranks' endings and waits.
"""

from rankscope.core.model.causes import Cause, Symptom
from rankscope.core.model.process import Capability, Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.signals import SIGABRT
from rankscope.core.timing.alignment import error_at_end, final_alignment
from rankscope_flight_recorder.verdict.standing.positions import Position, Positions

_SAME_MOMENT_NS = 300 * 10**6  # a killed rank's time is that of its last heartbeat
_INTERRUPT_HANDLED_WITHIN_NS = 5 * 10**9
OWN_FAILURES = (Cause.OWN, Cause.KILLED)


def settle_causes(positions: Positions) -> dict[int, Cause]:
    """The cause of each rank's end. Those in OWN_FAILURES are crashes."""
    run = positions.run
    failed = [position for position in positions.values() if position.rank.ending.has_failed]
    failed.sort(key=lambda position: (ended_at(run, position.rank), position.rank.number))
    context = _Failures(positions, failed)
    causes = {number: position.cause for number, position in positions.items()}
    for position in failed:
        if position.cause in OWN_FAILURES:
            causes[position.rank.number] = context.consequence_for(position) or position.cause
    crashed = [position.rank for position in failed if causes[position.rank.number] in OWN_FAILURES]
    for rank in _outweighed(crashed):
        causes[rank.number] = Cause.LOST_PEER
    for position in failed:
        for origin in _origins_of_error(position.rank):
            if origin in causes:
                causes[origin] = Cause.OWN
    if not crashed and (target := _singled_out(run, failed)):
        causes[target.number] = Cause.OWN
    for position in positions.values() if crashed else ():
        # It was told to, or gave up.
        if position.has_exited and ended_at(run, position.rank) > ended_at(run, crashed[0]) > 0:
            causes[position.rank.number] = Cause.STOPPED
    return causes


def ended_at(run: Run, rank: Rank) -> int:
    return int(final_alignment(run)[rank.number].to_common(rank.ending.time))


def is_later(run: Run, rank: Rank, than: Rank, margin: int = _SAME_MOMENT_NS) -> bool:
    """False unless it is certain, which it never is between clocks that nothing aligns."""
    if rank.ending.time <= 0 or than.ending.time <= 0:
        return False
    error = error_at_end(run, rank.number, than.number, rank.ending.time)
    return ended_at(run, rank) - ended_at(run, than) > margin + error


def is_mute(rank: Rank) -> bool:
    """It ended with no error of its own to show."""
    ending = rank.ending
    is_plain_abort = ending.signal == SIGABRT and not ending.message
    return ending.cause is Cause.KILLED or ending.fate is Fate.EXITED or is_plain_abort


class _Failures:
    def __init__(self, positions: Positions, failed: list[Position]) -> None:
        self._positions = positions
        self._run = positions.run
        timed = [position for position in failed if position.rank.ending.time > 0]
        self._first = timed[0] if timed else None
        self._first_to_give_up = next(filter(self._gave_up, timed), None)
        self._first_interrupted = next(
            (position for position in timed if position.cause is Cause.INTERRUPTED), None
        )
        self._first_with_error = next(filter(_has_own_error, timed), None)
        self._any_timed_out = any(position.cause is Cause.TIMEOUT for position in failed)

    def consequence_for(self, position: Position) -> Cause | None:
        """What its end really was, if it follows from something else."""
        rank, first = position.rank, self._first or position
        origins = _origins_of_error(rank)
        if origins and rank.number not in origins:
            return Cause.LOST_PEER
        if rank.ending.out_of_memory_kill:
            return None
        if is_mute(rank):
            return Cause.STOPPED if self._was_ended_by_others(position, first) else None
        # It was in a call with a rank that had died, and raised an error of its own making.
        awaits_first = any(first.rank.number in wait.meeting.absent for wait in position.host_waits)
        is_other_error = not _same_error(rank, first.rank)
        raised_for_it = rank.ending.fate is Fate.EXCEPTION and awaits_first and is_other_error
        return Cause.LOST_PEER if raised_for_it else None

    def _gave_up(self, position: Position) -> bool:
        return any(map(self._positions.is_long, position.waits))

    def _was_ended_by_others(self, position: Position, first: Position) -> bool:
        """By a launcher, a watchdog or a person."""
        run, rank = self._run, position.rank
        if self._gave_up(position):
            return True
        if (waiter := self._first_to_give_up) and self._is_same_stroke(rank, waiter.rank):
            return True
        # Lightning answers Ctrl-C by killing the other ranks, and only then exits.
        interrupted = self._first_interrupted
        if interrupted and not is_later(run, interrupted.rank, rank, _INTERRUPT_HANDLED_WITHIN_NS):
            return True
        if rank.ending.cause is Cause.KILLED:
            return is_later(run, rank, first.rank) or self._outlived_an_error(position)
        awaited = (run.ranks[peer] for wait in position.waits for peer in wait.meeting.absent)
        if any(peer.ending.has_failed and not is_later(run, peer, rank) for peer in awaited):
            return True
        if (
            rank.ending.fate is not Fate.EXITED
            or min(rank.ending.time, first.rank.ending.time) <= 0
        ):
            return is_later(run, rank, first.rank)
        if not first.cause.is_cut_off:
            # The job's own handler may answer the launcher's SIGTERM with an exit, in no time.
            is_other_line = rank.ending.stack[:1] != first.rank.ending.stack[:1]
            return is_later(run, rank, first.rank) or is_other_line
        # A rank closes its connections well before it is gone, so its victims may end first.
        is_awaited = any(rank.number in wait.meeting.absent for wait in first.waits)
        return is_later(run, rank, first.rank) and not (is_awaited and not self._any_timed_out)

    def _outlived_an_error(self, killed: Position) -> bool:
        """A launcher such as Ray kills the others at once. An error's time is exact."""
        failed = self._first_with_error
        if failed is None or Capability.HEARTBEAT not in killed.rank.capabilities:
            return False
        # A rank that was in no call did not fail for lack of one that waited for it.
        is_awaited = any(failed.rank.number in wait.meeting.absent for wait in killed.waits)
        margin = -_SAME_MOMENT_NS if is_awaited and not failed.waits else 0
        return is_later(self._run, killed.rank, failed.rank, margin)

    def _is_same_stroke(self, rank: Rank, other: Rank) -> bool:
        are_killed = rank.ending.cause is other.ending.cause is Cause.KILLED
        return are_killed and not is_later(self._run, other, rank)


def _has_own_error(position: Position) -> bool:
    return position.cause is Cause.OWN and not is_mute(position.rank)


def _same_error(rank: Rank, other: Rank) -> bool:
    mine, theirs = rank.ending, other.ending
    return mine.error_type == theirs.error_type and mine.stack[:1] == theirs.stack[:1]


def _origins_of_error(rank: Rank) -> tuple[int, ...]:
    return rank.ending.inner_error.ranks if rank.ending.inner_error else ()


def _outweighed(crashed: list[Rank]) -> list[Rank]:
    """Failures that count only if there is no better one."""
    echoes = [rank for rank in crashed if rank.ending.detail is Symptom.PEER_DEVICE_FAULT]
    if len(echoes) == len(crashed):
        return []
    # In a log without times, a rank with an error to show counts before those that only ended.
    if any(rank.ending.time <= 0 and not is_mute(rank) for rank in crashed):
        echoes += [rank for rank in crashed if is_mute(rank) and not rank.ending.out_of_memory_kill]
    return echoes


def _singled_out(run: Run, failed: list[Position]) -> Rank | None:
    """A request to stop that reached one rank first, and not from its launcher."""
    if len(failed) < 2 or Capability.HEARTBEAT not in failed[0].rank.capabilities:
        return None
    first, ending = failed[0].rank, failed[0].rank.ending
    is_from_outside = not ending.sent_by_parent and not ending.stopped_by_us
    others_followed = all(
        other.cause.is_cut_off
        or other.rank.ending.sent_by_parent
        or is_later(run, other.rank, first)
        for other in failed[1:]
    )
    is_signalled = ending.fate is Fate.SIGNAL and ending.cause is Cause.STOPPED
    return first if is_signalled and is_from_outside and others_followed else None
