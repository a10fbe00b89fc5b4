"""Time that one rank loses to one cause, and the bar that it must pass to be mentioned."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from rankscope.core.model.columns import grouped
from rankscope.core.model.frames import Frame, Stack
from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope.core.text import duration
from rankscope.core.timing.intervals import Intervals, between
from rankscope_profiler.summary.activity import Activity

_LEAST_SAVING_NS = 500_000


class Saving(NamedTuple):
    ns: int
    share: float
    per_step: bool


@dataclass(frozen=True)
class Loss:
    name: str
    title: str
    saving: Saving
    evidence: tuple[str, ...]
    advice: str
    time: int
    """Of a telling example, as is `stack`."""
    stack: Stack = ()
    place: Frame | None = None
    """Tells apart the losses of one name, where a rank can have several."""


@dataclass(frozen=True)
class Window:
    """The time that a hint is about: steps after the start-up, or else the whole input."""

    times: Intervals
    steps: int
    device_excess_ns: int = 0
    """By how much the steps took longer than on the host."""

    def holds(self, rows: Rows) -> Rows:
        return rows.compress(self.times.contains(rows["start"]))

    def saving(self, lost_ns: float, least_share: float) -> Saving | None:
        """None if it is not worth mentioning."""
        share = min(float(lost_ns) / max(self.times.total + self.device_excess_ns, 1), 1)
        each = int(lost_ns / max(self.steps, 1))
        is_worth = share >= least_share and each >= _LEAST_SAVING_NS
        return Saving(each, share, self.steps > 0) if is_worth else None

    def rate(self, count: int) -> str:
        """`12 times per step`"""
        if count < self.steps:
            return f"{count:,} times in {self.steps:,} steps"
        each = round(count / max(self.steps, 1))
        return f"{'once' if each == 1 else f'{each:,} times'}{' per step' if self.steps else ''}"

    def amount(self, nanoseconds: int) -> str:
        """`3.20 ms per step`"""
        return f"{duration(nanoseconds / max(self.steps, 1))}{' per step' if self.steps else ''}"


def all_steps(activity: Activity) -> Window:
    return steps_window(activity, activity.steps_with_spans)


def sampled_steps(activity: Activity) -> Window:
    window = steps_window(activity, activity.steps.sampled)
    return replace(window, times=window.times - activity.unrecorded)


def steps_window(activity: Activity, chosen: Rows) -> Window:
    if len(chosen):
        steps = activity.steps
        excess = int(steps.device_excess[chosen].sum())
        return Window(Intervals.of(steps.rows, chosen), int(chosen.sum()), excess)
    process = activity.rank.process
    return Window(between(process.started, process.last_seen), 0)


def costliest_stack(run: Run, stacks: Rows, costs: Rows) -> Stack:
    worst = max(grouped(stacks), key=lambda rows: int(costs[rows].sum()))
    return run.stacks[stacks[worst[0]]]
