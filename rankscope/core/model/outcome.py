"""How a job ended, apart from why."""

import enum
from typing import NamedTuple

from rankscope.core.model.causes import Cause
from rankscope.core.model.process import Fate, Quote
from rankscope.core.model.run import Run


class Result(enum.Enum):
    FINISHED = "finished"
    FAILED = "failed"
    CUT_SHORT = "cut_short"
    """It was stopped from outside."""
    RUNNING = "running"
    UNKNOWN = "unknown"


class Outcome(NamedTuple):
    """A reader adds one to `Run.facts` if its files tell more than the endings of the ranks."""

    result: Result
    quote: Quote | None = None
    """The line that shows it. If the result is unknown, the last one of the job's."""


class EarlierFailure:
    """In `Run.facts`: the files also hold an earlier attempt, which failed."""


class Checked(NamedTuple):
    """In `Run.facts`: what a reader looked for, beyond the tables that it filled."""

    subjects: tuple[str, ...]


def outcome_of(run: Run) -> Outcome:
    of_ranks = _result_of_ranks(run)
    for stated in run.facts.of(Outcome):
        if of_ranks in (Result.UNKNOWN, stated.result):
            return stated
        if of_ranks is not Result.FAILED and stated.result is not Result.UNKNOWN:
            return stated
    return Outcome(of_ranks)


def _result_of_ranks(run: Run) -> Result:
    causes = {rank.ending.cause for rank in run} - {Cause.NONE}
    fates = {rank.ending.fate for rank in run}
    # Ranks lose their peers when those are stopped.
    is_stopped = any(cause.is_request for cause in causes)
    if is_stopped and all(cause.is_request or cause is Cause.LOST_PEER for cause in causes):
        return Result.CUT_SHORT
    if causes:
        return Result.FAILED
    if Fate.RUNNING in fates:
        return Result.RUNNING
    has_finished = fates and fates <= {Fate.EXITED, Fate.DETACHED}
    return Result.FINISHED if has_finished else Result.UNKNOWN
