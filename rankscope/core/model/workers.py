"""What a rank's DataLoader workers were doing. They are no ranks, and have no dumps."""

import collections
from collections.abc import Collection

import numpy as np

from rankscope.core.model.frames import Stack
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import SAMPLES, Table

WORKER_SAMPLES = Table("worker_samples", SAMPLES.dtype, SAMPLES.unknown_by_default)
"""`thread` is the worker's process id, and a stack's outermost frame is torch's worker loop.

Workers are sampled in turn, so the counts are good as shares and not as times.
"""


def worker_stacks(
    run: Run, rank: Rank, steps: Collection[int] | None = None
) -> collections.Counter[Stack]:
    """The samples in which a worker was at work, and not waiting to be asked for a batch."""
    rows = rank.table(WORKER_SAMPLES, keep=False)
    if steps is not None:
        rows = rows[np.isin(rows["step"], np.asarray(steps))]
    counts: collections.Counter[Stack] = collections.Counter()
    for stack_id, count in rows[["stack", "count"]].tolist():
        stack = run.stacks[stack_id]
        if count > 0 and _is_at_work(stack):
            counts[stack] += count
    return counts


def _is_at_work(stack: Stack) -> bool:
    return len(stack) > 1 and stack[-2].file_name != "queues.py"
