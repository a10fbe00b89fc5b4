"""What each step spends its time on. The parts add up to the step."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.columns import sums
from rankscope.core.model.phase import Phase
from rankscope.core.model.tables import UNKNOWN, Rows, SpanKind, Table
from rankscope.core.timing.arrivals import arrivals
from rankscope.core.timing.intervals import NEVER, Intervals
from rankscope.core.timing.phases import phases
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.waiting import lost_to_waiting

PARTS = ("data", "forward", "backward", "optimizer", "waiting", "other")
PAUSES = ("checkpoint", "evaluation", "compile", "gc")
"""They are a share of "other". Where two overlap, the time goes to the first."""

STEP_PARTS = Table(
    "step_parts",
    np.dtype([(name, "<i8") for name in ("step", "start", "total", *PARTS, *PAUSES)]),
    PARTS,
)
"""The known PARTS of a step add up to its `total`."""


@dataclass(frozen=True)
class Breakdown:
    """Means per step. None: the input cannot tell, and the time is in `other_ns`."""

    data_ns: int
    forward_ns: int | None
    backward_ns: int | None
    optimizer_ns: int
    waiting_ns: int | None
    other_ns: int


def step_parts(activity: Activity) -> Rows:
    """STEP_PARTS for each step, ordinary or not. Get it with `activity.once`."""
    steps = activity.steps
    parts = STEP_PARTS.rows(len(steps))
    if not len(steps):
        return parts
    parts["step"], parts["start"] = steps.rows["step"], steps.rows["start"]
    parts["total"] = steps.lengths
    paused = NEVER
    for name, intervals in _pauses(activity).items():
        parts[name] = steps.covered(intervals - paused)
        paused |= intervals
    waiting = lost_to_waiting(activity) - paused
    for name, intervals in activity.phases._asdict().items():
        parts[name] = steps.covered(intervals - (waiting | paused))
    parts["waiting"] = steps.covered(waiting)
    parts["other"] = parts["total"] - sum(parts[name] for name in PARTS[:-1])
    for name in ("forward", "backward"):
        parts[name][~steps.detailed & (parts[name] == 0)] = UNKNOWN
    parts["waiting"][~_shows_waiting(activity)] = UNKNOWN
    for name in ("data", "optimizer"):
        parts[name][~steps.reached_by(activity.all_spans["start"])] = UNKNOWN
    return parts


def breakdown(parts: Rows) -> Breakdown:
    """What every step tells comes from every step. The sampled ones only divide up the rest."""
    total = int(parts["total"].mean())
    data = min(known_mean(parts["data"]) or 0, total)
    optimizer = min(known_mean(parts["optimizer"]) or 0, total - data)
    waiting = known_mean(parts["waiting"])
    waiting = waiting and min(waiting, total - data - optimizer)
    rest = total - data - optimizer - (waiting or 0)
    unpaused = max(rest - int(paused_time(parts).mean()), 0)
    forward = _portion(parts, "forward", unpaused)
    backward = _portion(parts, "backward", unpaused)
    backward = backward and min(backward, rest - (forward or 0))
    other = rest - (forward or 0) - (backward or 0)
    return Breakdown(data, forward, backward, optimizer, waiting, other)


def known_mean(times: Rows) -> int | None:
    known = times[times != UNKNOWN]
    return int(known.mean()) if len(known) else None


def paused_time(parts: Rows) -> Rows:
    total: Rows = np.sum([parts[name] for name in PAUSES], axis=0)
    return total


def running_time(parts: Rows) -> Rows:
    """The time that only operators can divide into forward, backward and other."""
    passes = np.maximum(parts["forward"], 0) + np.maximum(parts["backward"], 0)
    running: Rows = passes + parts["other"] - paused_time(parts)
    return running


def _portion(parts: Rows, name: str, running_ns: int) -> int | None:
    known = parts[parts[name] != UNKNOWN]
    if not len(known):
        return None
    return running_ns * int(known[name].sum()) // max(int(running_time(known).sum()), 1)


def _pauses(activity: Activity) -> dict[str, Intervals]:
    rows = phases(activity.run)[activity.rank.number]
    return {
        "checkpoint": Intervals.of(rows, rows["kind"] == Phase.CHECKPOINT),
        "evaluation": Intervals.of(rows, rows["kind"] == Phase.EVALUATION),
        "compile": Intervals.of(activity.spans(SpanKind.COMPILE)),
        "gc": Intervals.of(activity.spans(SpanKind.GARBAGE_COLLECTION)),
    }


def _shows_waiting(activity: Activity) -> Rows:
    """Not the steps whose collectives are lost, or cannot be lined up with other ranks'."""
    steps, rows = activity.steps, activity.rank.collectives
    is_split = arrivals(activity.run)[activity.rank.number]["waiting"] != UNKNOWN
    unsplit = steps.position_of(np.maximum(rows["issued"], rows["start"])[~is_split])
    is_blind = (sums(unsplit, np.ones(len(unsplit)), len(steps)) > 0) | (not is_split.any())
    is_blind &= steps.covered(Intervals.of(rows, is_split)) == 0
    shown: Rows = ~is_blind & steps.reached_by(rows["issued"])
    return shown
