"""How long steps take, and what they spend it on."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.columns import lengths, median, percentile, sums
from rankscope.core.model.tables import UNKNOWN, Rows, SpanKind, Table
from rankscope.core.timing.intervals import Intervals
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.arrivals import arrivals
from rankscope_profiler.summary.noise import compare_steps
from rankscope_profiler.summary.waiting import lost_to_waiting

PARTS = ("data", "forward", "backward", "optimizer", "waiting", "other")

STEP_PARTS = Table(
    "step_parts",
    np.dtype([(name, "<i8") for name in ("step", "start", "total", *PARTS)]),
    PARTS,
)
"""The known parts of a step add up to its `total`. Collections and compiles are in `other`."""

_FEWEST_FOR_TREND = 12
_FEWEST_FOR_OUTLIERS = 5
_MOST_OUTLIERS = 10


@dataclass(frozen=True)
class Breakdown:
    """Means per step. None: the input cannot tell, and the time is in `other_ns`."""

    data_ns: int
    forward_ns: int | None
    backward_ns: int | None
    optimizer_ns: int
    waiting_ns: int | None
    other_ns: int


@dataclass(frozen=True)
class Outlier:
    step: int
    time_ns: int
    cause: str | None


@dataclass(frozen=True)
class Steps:
    count: int
    """Without the start-up step, like all figures here but `startup_ns`."""
    first: int
    last: int
    sampled: int
    """How many of them have operators and kernels."""
    startup_ns: int | None
    median_ns: int
    mean_ns: int
    p95_ns: int
    trend: float | None
    """How much longer the last third of the steps is than the first. 0 if that may be noise."""
    outlier_count: int
    outliers: list[Outlier]
    breakdown: Breakdown
    gc_ns: int
    """Like `compile_ns`, a mean per step that is part of the breakdown's `other_ns`."""
    compile_ns: int
    gpu_breakdown: Breakdown | None
    """The GPU's busy time, by the phase that launched the work."""


def step_parts(activity: Activity) -> Rows:
    """STEP_PARTS for each step, the start-up included."""
    steps = activity.steps
    parts = STEP_PARTS.rows(len(steps))
    if not len(steps):
        return parts
    parts["step"], parts["start"] = steps.rows["step"], steps.rows["start"]
    parts["total"] = steps.lengths
    waiting = lost_to_waiting(activity) - activity.pauses
    for name, intervals in activity.phases._asdict().items():
        parts[name] = steps.covered(intervals - (waiting | activity.pauses))
    parts["waiting"] = steps.covered(waiting)
    parts["other"] = parts["total"] - sum(parts[name] for name in PARTS[:-1])
    for name in ("forward", "backward"):
        parts[name][~steps.detailed & (parts[name] == 0)] = UNKNOWN
    rows, split = activity.rank.collectives, arrivals(activity.run)[activity.rank.number]
    is_split = split["waiting"] != UNKNOWN
    unsplit = steps.position_of(np.maximum(rows["issued"], rows["start"])[~is_split])
    is_blind = (sums(unsplit, np.ones(len(unsplit)), len(steps)) > 0) | (not is_split.any())
    is_blind &= steps.covered(Intervals.of(rows, is_split)) == 0
    parts["waiting"][is_blind | ~steps.reached_by(rows["issued"])] = UNKNOWN
    for name in ("data", "optimizer"):
        parts[name][~steps.reached_by(activity.all_spans["start"])] = UNKNOWN
    return parts


def step_figures(activity: Activity) -> Steps | None:
    steps = activity.steps
    if not len(steps):
        return None
    parts = step_parts(activity)[steps.steady]
    times = parts["total"]
    outliers = _outliers(activity, parts)
    # Recording operators slows a step down, and the first steps are all recorded.
    plain = steps.lengths[steps.steady & ~steps.detailed]
    with_spans = np.flatnonzero(steps.steady)[parts["data"] != UNKNOWN]
    paused = steps.covered(activity.pauses)[with_spans]
    compiling = Intervals.of(activity.spans(SpanKind.COMPILE))
    collecting = int(steps.covered(activity.pauses - compiling)[with_spans].mean())
    return Steps(
        count=len(times),
        first=int(parts["step"][0]),
        last=int(parts["step"][-1]),
        sampled=int(steps.sampled.sum()),
        startup_ns=None if steps.steady[0] else int(steps.lengths[0]),
        median_ns=median(times),
        mean_ns=int(times.mean()),
        p95_ns=percentile(times, 95),
        trend=_trend(plain if len(plain) >= _FEWEST_FOR_TREND else times),
        outlier_count=len(outliers),
        outliers=outliers[:_MOST_OUTLIERS],
        breakdown=_breakdown(parts[parts["data"] != UNKNOWN], paused),
        gc_ns=collecting,
        compile_ns=int(paused.mean()) - collecting,
        gpu_breakdown=_gpu_breakdown(activity),
    )


def _trend(times: Rows) -> float | None:
    if len(times) < _FEWEST_FOR_TREND:
        return None
    third = len(times) // 3
    shift = compare_steps(times[:third], times[-third:])
    return round(shift.after / shift.before - 1, 4) if shift.is_real else 0.0


def _outliers(activity: Activity, parts: Rows) -> list[Outlier]:
    """The slowest first."""
    times = parts["total"]
    if len(times) < _FEWEST_FOR_OUTLIERS:
        return []
    usual = median(times)
    slow = np.flatnonzero(times > usual + max(8 * median(abs(times - usual)), usual // 3))
    causes = {
        name: activity.steps.covered(Intervals.of(activity.spans(kind)))[activity.steps.steady]
        for name, kind in (("compile", SpanKind.COMPILE), ("gc", SpanKind.GARBAGE_COLLECTION))
    } | {name: parts[name] for name in PARTS[:-1]}
    excess = {
        name: own - median(own[own != UNKNOWN])
        for name, own in causes.items()
        if (own != UNKNOWN).any()
    }
    return [
        Outlier(
            int(parts["step"][at]),
            int(times[at]),
            next((name for name, own in excess.items() if 2 * own[at] > times[at] - usual), None),
        )
        for at in slow[np.argsort(-times[slow], kind="stable")].tolist()
    ]


def _breakdown(parts: Rows, pauses: Rows) -> Breakdown:
    """What every step tells comes from every step. The sampled ones only divide up the rest."""
    total, data, optimizer = (int(parts[name].mean()) for name in ("total", "data", "optimizer"))
    waits = parts["waiting"][parts["waiting"] != UNKNOWN]
    waiting = min(int(waits.mean()), total - data - optimizer) if len(waits) else None
    rest = total - data - optimizer - (waiting or 0)
    running = np.maximum(parts["forward"], 0) + np.maximum(parts["backward"], 0) + parts["other"]
    shared = max(rest - int(pauses.mean()), 0)
    forward, backward = (_share(parts[name], running - pauses, shared) for name in PARTS[1:3])
    backward = backward and min(backward, rest - (forward or 0))
    other = rest - (forward or 0) - (backward or 0)
    return Breakdown(data, forward, backward, optimizer, waiting, other)


def _share(part: Rows, whole: Rows, of: int) -> int | None:
    known = part != UNKNOWN
    return of * int(part[known].sum()) // max(int(whole[known].sum()), 1) if known.any() else None


def _gpu_breakdown(activity: Activity) -> Breakdown | None:
    steps, work = activity.steps, activity.work
    chosen = np.append(steps.sampled, False)[steps.position_of(activity.launched)]
    chosen &= work["launch"] != UNKNOWN
    if not lengths(work)[chosen].any():
        return None
    left = Intervals.of(work, chosen)
    lost = left & lost_to_waiting(activity)
    left -= lost
    count, means = int(steps.sampled.sum()), []
    for phase in activity.phases:
        own = Intervals.of(work, chosen & phase.contains(activity.launched)) & left
        means.append(own.total // count)
        left -= own
    is_known = (arrivals(activity.run)[activity.rank.number]["waiting"] != UNKNOWN).any()
    data, forward, backward, optimizer = means
    waiting = lost.total // count if is_known else None
    return Breakdown(data, forward, backward, optimizer, waiting, left.total // count)
