"""Stack samples as a flame chart: a frame is one slice for as long as the samples show it."""

from collections.abc import Iterator

import numpy as np

from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.frames import Frame
from rankscope.core.model.run import Run
from rankscope.core.model.tables import SAMPLE_PERIOD_NS, Rows
from rankscope_profiler.export.model import Track, look, slices_between
from rankscope_profiler.export.nesting import DEEPEST
from rankscope_profiler.export.selection import Chosen


def sample_tracks(run: Run, samples: Chosen) -> Iterator[Track]:
    stacks, which = np.unique(samples.rows["stack"], return_inverse=True)
    frames: dict[Frame, int] = {}
    outermost_first = [run.stacks[stack][:DEEPEST][::-1] for stack in stacks.tolist()]
    table = np.full((len(stacks), max(map(len, outermost_first), default=0)), -1)
    for row, stack in zip(table, outermost_first, strict=True):
        row[: len(stack)] = [frames.setdefault(frame, len(frames)) for frame in stack]
    looks = [look(str(frame), "sample", file=frame.file) for frame in frames]
    for thread, rows in rows_by_key(samples.rows["thread"]) if frames else ():
        rows = rows[np.argsort(samples.start[rows], kind="stable")]
        slices = _flame(samples.start[rows], samples.end[rows], table, which[rows])
        yield Track(f"thread {thread} stack samples", slices, looks)


def _flame(start: Rows, last: Rows, frames_of_stack: Rows, stacks: Rows) -> Rows:
    # A sample stands for the time up to the next, unless some are missing between them.
    last = np.minimum(last, np.iinfo(np.int64).max - 2 * SAMPLE_PERIOD_NS)
    continues = start[1:] <= last[:-1] + 2 * SAMPLE_PERIOD_NS
    end = last + SAMPLE_PERIOD_NS
    end[:-1][continues] = start[1:][continues]
    levels = []
    for level in frames_of_stack.T:
        frames = level[stacks]
        continues &= frames[1:] == frames[:-1]
        firsts = np.flatnonzero(np.append(True, ~continues))
        slices = slices_between(start[firsts], end[np.append(~continues, True)])
        slices["look"] = frames[firsts]
        levels.append(slices[slices["look"] >= 0])
    return np.concatenate(levels)
