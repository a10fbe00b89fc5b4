"""The steps that a replay is about, with each rank's work in them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.timing.replay import Speedup, replay
from rankscope.core.timing.step_times import StepTimes, step_times
from rankscope_profiler.summary.hints.loss import Saving

_WORTH = 0.1
_LEAST_SAVING_NS = 2 * 10**6
FEWEST_STEPS = 8


@dataclass(frozen=True)
class JudgedSteps:
    run: Run
    times: StepTimes
    columns: Rows
    work: Rows
    """Without the time in which it had no core, which no balance would save."""

    def is_worth(self, nanoseconds: float) -> bool:
        return nanoseconds >= least_worth(self.times.lengths[0, self.columns])

    def saving(self, removed: Mapping[int, Rows | float], peers: Mapping[int, list[int]]) -> Saving:
        """What the job gains if these rows of the `StepTimes` have so much less work."""
        speedups = {}
        for row, amounts in removed.items():
            speedups[row] = Speedup(np.zeros(len(self.times.steps)), peers.get(row, ()))
            speedups[row].removed[self.columns] = amounts
        gain = replay(self.run, self.times, speedups) / len(self.columns)
        share = min(gain / self.times.lengths[0, self.columns].mean(), 1)
        return Saving(int(gain), float(share), True)


def least_worth(step_lengths: Rows) -> float:
    """The smallest saving for each step that is worth a hint."""
    return max(_WORTH * float(step_lengths.mean()), _LEAST_SAVING_NS)


def judged_steps(run: Run, wanted: Rows | None) -> JudgedSteps | None:
    """The ordinary steps, or those of them whose numbers are `wanted`."""
    times = step_times(run)
    if times is None or times.steps[0] == UNKNOWN:
        return None
    is_wanted = times.is_ordinary & (True if wanted is None else np.isin(times.steps, wanted))
    columns = np.flatnonzero(is_wanted)
    if len(columns) < FEWEST_STEPS:
        return None
    # It is not known when in its step a rank had no core, so work and waiting share that time.
    running = 1 - np.minimum(times.descheduled / np.maximum(times.lengths, 1), 1)
    return JudgedSteps(run, times, columns, (times.work * running)[:, columns])
