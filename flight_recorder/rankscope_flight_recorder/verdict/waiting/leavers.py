"""Some ranks finished while others made one more call. Either side can be the one in the wrong."""

import re

from rankscope.core.model.finding import Finding, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import user_frame
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank
from rankscope.core.source_lines import source_line
from rankscope.core.text import capitalized, columns, counted, name_ranks
from rankscope_flight_recorder.verdict import tie_breaks, wording
from rankscope_flight_recorder.verdict.crashes.symptoms import has_failed, was_asked_to_stop
from rankscope_flight_recorder.verdict.history import Habit, History
from rankscope_flight_recorder.verdict.tie_breaks import Blame
from rankscope_flight_recorder.verdict.waiting import evidence
from rankscope_flight_recorder.verdict.waiting.blocking import is_winding_up, main_stack
from rankscope_flight_recorder.verdict.waiting.situation import Situation
from rankscope_flight_recorder.verdict.waiting.waits import Wait

_EXITS_WITH_A_RESULT = re.compile(r"exit\(\s*[\w.]+\(")  # as in `sys.exit(main())`


def has_exited(rank: Rank) -> bool:
    return rank.ending.fate is Fate.EXITED and not has_failed(rank.ending)


def has_finished(rank: Rank) -> bool:
    """It need not be gone: the launcher may have stopped it on its way out."""
    ending = rank.ending
    is_unharmed = not has_failed(ending) or was_asked_to_stop(ending)
    return has_exited(rank) or (is_unharmed and is_winding_up(rank))


def call_too_many(situation: Situation, finished: set[int]) -> Finding | None:
    """None if those that finished are in the wrong."""
    run = situation.run
    victims = situation.graph.waiting_for(finished)
    direct = [
        wait
        for number in sorted(victims)
        for wait in situation.waits[number]
        if not finished.isdisjoint(wait.attendance.absent)
    ]
    if not direct or direct[0].row is None or any(_quit(run.ranks[one]) for one in finished):
        return None
    wait = direct[0]
    callers = {one.rank: one for one in direct if one.attendance is wait.attendance}
    gone = finished & wait.attendance.absent
    undecided = len(wait.attendance.absent | wait.attendance.unseen) - len(gone)
    if len(callers) > len(gone) + undecided:
        return None
    blame = tie_breaks.by_source(run, {number: one.stack for number, one in callers.items()})
    if len(gone) > len(callers) + undecided and len(finished) > len(victims):
        blame = Blame(ranks_of(callers), blame.reason)
    elif len(callers) > 1 or not blame.culprits:
        if len(gone) + undecided == len(callers) and _fell_short(situation, gone, wait):
            return None
        if len(gone) == 1 and run.ranks[min(gone)].process.step < wait.step:
            return None
        blame = Blame()
    return _finding(situation, callers, gone, victims, blame)


def _quit(rank: Rank) -> bool:
    """It asked to exit, and did not just come to the end of its script."""
    frame = user_frame(rank.ending.stack) if has_exited(rank) else None
    if frame is None or not frame.is_user_code:
        return False
    return not _EXITS_WITH_A_RESULT.search(source_line(frame, rank.process.last_seen))


def _fell_short(situation: Situation, gone: set[int], wait: Wait) -> bool:
    """Whether the call is one that the ranks always made at this point."""
    assert wait.row is not None
    ranks = situation.run.ranks
    is_behind = all(ranks[number].process.step < wait.step for number in gone)
    return is_behind or History(ranks[wait.rank], wait.row).habit() is Habit.KEPT


def _finding(
    situation: Situation, callers: dict[int, Wait], gone: set[int], victims: set[int], blame: Blame
) -> Finding:
    run, wait = situation.run, callers[min(callers)]
    steps = run.ranks[min(gone)].process.step
    stacks = {one: main_stack(run.ranks[one]) for one in gone if not has_exited(run.ranks[one])}
    table = [
        *evidence.wait_rows(situation, victims, gone),
        (name_ranks(gone), "finished without it", "", ""),
    ]
    blamed = set(blame.culprits or {*callers, *gone})
    undecided = "neither a majority nor the ranks' earlier calls decide which side is wrong"
    reason = blame.reason if blame.culprits else undecided
    return Finding(
        Kind.MISMATCH,
        capitalized(
            f"{name_ranks(callers)} called {wait.what}, but {name_ranks(gone)} had finished"
            + (f" after {counted(steps, 'step')}" if steps > 0 else "")
        ),
        known_step(wait.step),
        blame.culprits,
        () if blame.culprits else ranks_of(blamed),
        ranks_of((victims | gone) - blamed),
        locate({number: one.stack for number, one in callers.items()}, stacks),
        (
            *columns(table),
            *(["", capitalized(f"{reason}.")] if reason else []),
            *evidence.caveats(situation, victims),
        ),
        "Make that call on every rank, outside the branch." if blame.reason else wording.SAME_CALLS,
        _focus=evidence.focus_on(wait),
    )
