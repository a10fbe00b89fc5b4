"""Whether a large job needs the full search for stragglers. In doubt, it does."""

import numpy as np

from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope.core.timing.roles import over_peers
from rankscope.core.timing.rough_work import MARGIN, rough_work
from rankscope_flight_recorder.stragglers.episodes import (
    FEWEST_SLOW_STEPS,
    LEAST_SHARE,
    over_first_steps,
    slow_stretch,
)


def may_have_stragglers(run: Run) -> bool:
    rough = rough_work(run)
    if rough is None:
        return True
    if len(rough.steps) < FEWEST_SLOW_STEPS:
        return False
    replicas = [role for role in rough.roles if len(role) > 1]
    loners = [role[0] for role in rough.roles if len(role) == 1]
    for work in (*rough.estimates, rough.beyond_calls):
        if any(_has_slow_stretch(over_peers(work[role]), rough.lengths[role]) for role in replicas):
            return True
    return bool(loners) and any(
        _has_slow_stretch(over_first_steps(work)[loners], rough.lengths[loners])
        for work in rough.estimates
    )


def _has_slow_stretch(excess: Rows, lengths: Rows) -> bool:
    for rank_excess, rank_lengths in zip(excess, lengths, strict=True):
        delays = MARGIN * rank_excess
        slow_steps = np.count_nonzero(delays > LEAST_SHARE * (rank_lengths - rank_excess))
        if slow_steps >= FEWEST_SLOW_STEPS and _is_episode(rank_excess, rank_lengths):
            return True
    return False


def _is_episode(excess: Rows, lengths: Rows) -> bool:
    """The margin magnifies noise too, which can hide an episode that shows without it."""
    excess, lengths = excess.astype(float), lengths.astype(float)
    return any(slow_stretch(factor * excess, lengths) for factor in (1, MARGIN))
