"""Whether the ranks of a large job all need to be searched for hints."""

import numpy as np

from rankscope.core.model.run import Rank, Run
from rankscope.core.timing.rough_work import RoughWork, rough_work
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.hints import losses_of
from rankscope_profiler.summary.what_if.imbalances import may_be_unbalanced


def may_have_hints(run: Run, ranks: list[Rank]) -> bool:
    rough = rough_work(run)
    if rough is None or rough.ranks != ranks or not len(rough.steps):
        return True
    return may_be_unbalanced(run, rough) or any(
        losses_of(Activity(run, rank)) for rank in _telling_ranks(rough)
    )


def _telling_ranks(rough: RoughWork) -> list[Rank]:
    """A loss costs the job time only if most ranks have it, or those that work longest."""
    rows = set()
    for work in rough.estimates:
        mean_work = work.mean(axis=1)
        for role in rough.roles:
            by_work = np.array(role)[np.argsort(mean_work[role])].tolist()
            rows |= {by_work[len(role) // 2], *by_work[-2:]}
    return [rough.ranks[row] for row in sorted(rows)]
