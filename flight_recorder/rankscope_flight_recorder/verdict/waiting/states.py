"""One word for what each rank is doing, for views to draw."""

import enum

from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope_flight_recorder.verdict.crashes.symptoms import (
    has_failed,
    lost_its_peers,
    was_asked_to_stop,
)
from rankscope_flight_recorder.verdict.waiting.situation import situation_of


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
    situation = situation_of(run)
    ends = {number for knot in situation.knots if not knot.is_cycle for number in knot.ranks}

    def state(rank: Rank) -> RankState:
        ending = rank.ending
        if has_failed(ending) and not was_asked_to_stop(ending) and not lost_its_peers(ending):
            return RankState.DEAD
        if ending.fate in (Fate.EXITED, Fate.DETACHED) and not has_failed(ending):
            return RankState.FINISHED
        if situation.own_waits(rank.number):
            return RankState.WAITING
        if rank.number in ends:
            return RankState.STUCK
        if has_failed(ending):
            return RankState.DEAD
        return RankState.RUNNING if ending.fate is Fate.RUNNING else RankState.UNKNOWN

    states = dict.fromkeys(run.missing_ranks, RankState.MISSING)
    return dict(sorted((states | {rank.number: state(rank) for rank in run}).items()))
