"""One word for what each rank is doing, for views to draw."""

import enum

from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope_flight_recorder.verdict.failures import roots_of
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_flight_recorder.verdict.stalls import Stall
from rankscope_flight_recorder.verdict.standing.causes import OWN_FAILURES
from rankscope_flight_recorder.verdict.standing.waits import WaitKind


class RankState(enum.Enum):
    RUNNING = "running"
    WAITING = "waiting"
    STUCK = "stuck"
    """Others have waited too long for it."""
    DEAD = "dead"
    FINISHED = "finished"
    MISSING = "missing"
    UNKNOWN = "unknown"


def rank_states(run: Run) -> dict[int, RankState]:
    """A rank that was stopped during a hang keeps the state that it was stopped in."""
    state = job_state(run)
    stalls = [root for root in roots_of(run) if isinstance(root, Stall)]
    stuck = {agent.rank for stall in stalls for agent in stall.agents}

    def state_of(rank: Rank) -> RankState:
        ending = rank.ending
        if state.causes[rank.number] in OWN_FAILURES:
            return RankState.DEAD
        if ending.fate in (Fate.EXITED, Fate.DETACHED) and not ending.has_failed:
            return RankState.FINISHED
        if rank.number in stuck:
            return RankState.STUCK
        if any(wait.kind is not WaitKind.DEVICE for wait in state.waits.get(rank.number, ())):
            return RankState.WAITING
        if ending.has_failed:
            return RankState.DEAD
        return RankState.RUNNING if ending.fate is Fate.RUNNING else RankState.UNKNOWN

    states = dict.fromkeys(run.missing_ranks, RankState.MISSING)
    return dict(sorted((states | {rank.number: state_of(rank) for rank in run}).items()))
