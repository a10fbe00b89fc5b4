"""Where a rank's DataLoader workers spend their time."""

from collections import Counter
from dataclasses import dataclass

from rankscope.core.model.frames import Stack, line_of
from rankscope.core.model.workers import worker_stacks
from rankscope_profiler.summary.activity import Activity


@dataclass(frozen=True)
class WorkerLine:
    name: str
    samples: int
    share: float
    """Of the time in which workers were making a batch."""


def busy_worker_stacks(activity: Activity) -> Counter[Stack]:
    """In the steps of the statistics, so not while a worker starts."""
    steps = activity.steps
    numbers = steps.rows["step"][steps.steady].tolist() if len(steps) else None
    return worker_stacks(activity.run, activity.rank, numbers)


def worker_lines(activity: Activity) -> list[WorkerLine]:
    counts: Counter[str] = Counter()
    for stack, count in activity.once(busy_worker_stacks).items():
        counts[str(line_of(stack))] += count
    total = counts.total()
    return [
        WorkerLine(name, count, round(count / total, 4)) for name, count in counts.most_common()
    ]
