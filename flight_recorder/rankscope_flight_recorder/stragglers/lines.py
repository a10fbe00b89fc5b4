"""Where a rank spent a stretch of time, by the user's lines."""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.span_kind import SpanKind
from rankscope.core.model.tables import SAMPLE_PERIOD_NS, Rows


class LineTime(NamedTuple):
    time: float
    stack: Stack
    """The one that took most of it."""


def time_by_line(run: Run, rank: Rank, start: int, end: int) -> dict[Frame, LineTime]:
    """From the samples of its main thread."""
    samples = rank.samples
    samples = samples[
        (samples["thread"] == (rank.process.training_thread or rank.process.pid))
        & (samples["end"] >= start)
        & (samples["start"] <= end)
    ]
    # A run of samples that straddles an edge counts in part.
    length = samples["end"] - samples["start"] + 1
    inside = (np.minimum(samples["end"], end) - np.maximum(samples["start"], start) + 1) / length
    per_stack = np.bincount(samples["stack"], samples["count"] * inside * SAMPLE_PERIOD_NS)
    lines: dict[Frame, LineTime] = {}
    for index in np.argsort(-per_stack)[: np.count_nonzero(per_stack)].tolist():
        if frame := user_frame(run.stacks[index]):
            earlier = lines.get(frame, LineTime(0, run.stacks[index]))
            lines[frame] = LineTime(earlier.time + float(per_stack[index]), earlier.stack)
    return lines


def collections_between(rank: Rank, start: int, end: int) -> Rows:
    spans = rank.spans
    found: Rows = spans[
        (spans["kind"] == SpanKind.GARBAGE_COLLECTION)
        & (spans["start"] >= start)
        & (spans["start"] < end)
    ]
    return found
