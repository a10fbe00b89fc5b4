"""Finds the sums that extend an autograd graph which no backward pass runs.

`total += loss` keeps every step's graph and no tensor, so no allocation names its line.
"""

from collections import defaultdict

import numpy as np

from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.span_kind import SpanKind

_SUMS = ("aten::add", "aten::add_")
_LEAST_STEPS = 3


def sums_with_unused_graphs(run: Run, rank: Rank) -> list[Stack]:
    """One stack for each line that made such a sum in several detailed steps."""
    rows = rank.operators[rank.operators["correlation"] >= 0]
    forward = rows[rows["kind"] == SpanKind.OPERATOR][::-1]
    # Operators that make no node show the next node's number, so the last to show it made it.
    # Only where the next number is there too is that node known to have been made.
    numbers, last = np.unique(forward["correlation"], return_index=True)
    ran = rows["correlation"][rows["kind"] == SpanKind.BACKWARD]
    makers = forward[last[np.isin(numbers + 1, numbers) & ~np.isin(numbers, ran)]]
    steps_of: dict[int, set[int]] = defaultdict(set)
    for stack, step, name in makers[["stack", "step", "name"]].tolist():
        if run.strings[name] in _SUMS:
            steps_of[stack].add(step)
    usual = [run.stacks[stack] for stack, steps in steps_of.items() if len(steps) >= _LEAST_STEPS]
    return list({frame: stack for stack in usual if (frame := user_frame(stack))}.values())
