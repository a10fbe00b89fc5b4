"""The loss and the norms of each step, as counters."""

import numpy as np

from rankscope.core.model.run import Rank
from rankscope.core.model.values import step_values
from rankscope_profiler.export.model import Writer
from rankscope_profiler.export.selection import Selection


def write_values(rank: Rank, selection: Selection, origin: int, writer: Writer) -> int:
    count = 0
    for name, (steps, own_times, values) in step_values(rank).items():
        times = selection.aligned(rank, own_times)
        # Old steps keep their values when all their events are gone.
        wanted = np.isfinite(values) & (times >= origin)
        if selection.window is not None:
            wanted &= (selection.window[0] <= times) & (times <= selection.window[1])
        if selection.steps is not None:
            wanted &= np.isin(steps, selection.steps)
        if nearby := selection.nearby.get(rank.number):
            wanted &= nearby.distances(times, times) <= nearby.reach
        if wanted.any():
            writer.add_counter("training", name, times[wanted] - origin, values[wanted])
        count += int(wanted.sum())
    return count
