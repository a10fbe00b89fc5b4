"""Whether the host itself ran at another speed, as with a busy neighbour on the same core.

No step shows that, since all of a run's steps are slow together. Operators that got the same
shapes in both runs did the same work, so what most of them have in common is the machine.
"""

import numpy as np

from rankscope.core.model.tables import Rows
from rankscope_profiler.diff.measures import Side

_FEWEST_OPERATORS = 10
_WITH_THEIR_PYTHON = 1.5
_MOST_SLOWDOWN = 1.75
"""Sharing a core costs less. More is a change of settings, such as the number of threads."""


def machine_slowdown(before: Side, after: Side) -> float:
    """1.2 if the same work took 20% longer after. 1 if unknown, or if the GPU sets the pace."""
    old, new = before.sections.get("shapes", {}), after.sections.get("shapes", {})
    pairs = [
        (old[name].times / old[name].calls, new[name].times / new[name].calls)
        for name in old.keys() & new.keys()
        if old[name].calls and new[name].calls
    ]
    pairs = [pair for pair in pairs if pair[0].all() and pair[1].all()]
    if len(pairs) < _FEWEST_OPERATORS or (before.is_device_bound and after.is_device_bound):
        return 1
    # The speed also varies within a run, so its fast and its slow steps are compared as well.
    ratios = np.median(
        [_quartiles(later) / _quartiles(earlier) for earlier, later in pairs], axis=0
    )
    ratio = float(ratios[abs(np.log(ratios)).argmax()])
    return ratio if 1 / _MOST_SLOWDOWN < ratio < _MOST_SLOWDOWN else 1


def computing_time(side: Side, step_ns: float) -> float:
    """The part of a step that follows the machine's speed, unlike a sleep or a wait for data."""
    in_operators = sum(
        np.median(measure.times) for measure in side.sections.get("operators", {}).values()
    )
    return min(_WITH_THEIR_PYTHON * float(in_operators), step_ns)


def _quartiles(times: Rows) -> Rows:
    quartiles: Rows = np.sort(times)[np.array([1, 2, 3]) * len(times) // 4]
    return quartiles
