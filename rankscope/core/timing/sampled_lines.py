"""Where a rank's training thread spent some of its time, by the user's lines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import SAMPLE_PERIOD_NS, SAMPLES, Rows
from rankscope.core.timing.intervals import Intervals


class Window(NamedTuple):
    rank: Rank
    times: Intervals
    weight: float = 1.0
    """Makes it comparable with a window of more steps, or fewer."""


class LineTime(NamedTuple):
    time: float
    stack: Stack
    """The one that took most of it."""


def costliest_lines(run: Run, window: Window, others: Sequence[Window] = ()) -> list[LineTime]:
    """The costliest first. Only what exceeds the mean of the `others` counts."""
    samples = [each.rank.table(SAMPLES, keep=False) for each in (window, *others)]
    times = _time_by_stack(run, window, samples[0])
    for other, rows in zip(others, samples[1:], strict=True):
        times -= _time_by_stack(run, other, rows) / len(others)
    lines: dict[Frame, LineTime] = {}
    sampled = np.flatnonzero(times)
    for index in sampled[np.argsort(-times[sampled])].tolist():
        if frame := user_frame(run.stacks[index]):
            earlier = lines.get(frame.portable, LineTime(0, run.stacks[index]))
            lines[frame.portable] = LineTime(earlier.time + float(times[index]), earlier.stack)
    return sorted((line for line in lines.values() if line.time > 0), key=lambda line: -line.time)


def _time_by_stack(run: Run, window: Window, samples: Rows) -> Rows:
    process = window.rank.process
    samples = samples[samples["thread"] == (process.training_thread or process.pid)]
    # A run of samples that straddles an edge counts in part.
    starts, ends = samples["start"], np.maximum(samples["end"], samples["start"]) + 1
    inside = window.times.within(starts, ends) / (ends - starts)
    weights = samples["count"] * inside * SAMPLE_PERIOD_NS * window.weight
    return np.bincount(samples["stack"], weights, len(run.stacks)).astype(float)
