"""Some ranks finished while others made one more call. Either side can be the one in the wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankscope.core.model.frames import parting_frames
from rankscope.core.model.lookalikes import with_lookalikes
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.vote import vote
from rankscope_flight_recorder.verdict.blame import Blame
from rankscope_flight_recorder.verdict.history import Habit, History
from rankscope_flight_recorder.verdict.mismatch.divergence import Disagreement
from rankscope_flight_recorder.verdict.standing.waits import Wait


@dataclass(frozen=True, eq=False)
class EarlyFinish(Disagreement):
    finished: frozenset[int]
    """Those that are awaited."""
    calls: dict[int, Wait]
    """Of the ranks that made the call which they did not."""


def early_finish(run: Run, finished: frozenset[int], waits: Sequence[Wait]) -> EarlyFinish:
    """`waits` are all those that lead to the finished ranks."""
    direct = [wait for wait in waits if not finished.isdisjoint(wait.meeting.awaited)]
    calls = {wait.rank: wait for wait in direct if wait.meeting is direct[0].meeting}
    leavers = Blame.on(finished, is_proven=True)
    if not direct or direct[0].row is None or direct[0].meeting.deserted:
        return EarlyFinish(leavers, finished, calls)
    wait, meeting = direct[0], direct[0].meeting
    gone = finished & meeting.awaited
    gone_count, call_count = (len(with_lookalikes(side, meeting.alike)) for side in (gone, calls))
    undecided = len(with_lookalikes(meeting.awaited | meeting.unseen, meeting.alike)) - gone_count
    outcome = vote({number: number in gone for number in (*gone, *calls)}, undecided, meeting.alike)
    are_behind = all(run.ranks[number].process.step < wait.step for number in gone)
    quit_before_it = any(_quit_before(run.ranks[number], wait) for number in finished)
    waiting = with_lookalikes((wait.rank for wait in waits), run.lookalikes.in_place)
    everyone_finished = with_lookalikes(finished, run.lookalikes.in_place)
    if quit_before_it or gone.issuperset(outcome.culprits or [-1]):
        blame = leavers
    elif outcome.culprits and len(everyone_finished) > len(waiting):
        blame = Blame.of_vote(outcome)
    elif (gone_count + undecided == call_count and (are_behind or _was_due(run, wait))) or (
        gone_count == 1 and are_behind
    ):
        blame = leavers
    else:
        blame = Blame.on({*gone, *calls}, is_proven=False)
    return EarlyFinish(blame, finished, calls)


def _quit_before(rank: Rank, wait: Wait) -> bool:
    """It asked to exit on a line above the call, and did not just end through `sys.exit`."""
    stacks = [
        tuple(frame for frame in stack if not frame.is_framework)
        for stack in (rank.ending.stack, wait.stack)
    ]
    parting = None if rank.ending.has_failed else parting_frames(*stacks)
    if parting is None:
        return False
    exit, call = parting
    return exit.portable._replace(line=call.line) == call.portable and exit.line < call.line


def _was_due(run: Run, wait: Wait) -> bool:
    """Whether the call is one that the ranks always made at this point."""
    assert wait.row is not None
    return History(run.ranks[wait.rank], wait.row).habit() is Habit.KEPT
