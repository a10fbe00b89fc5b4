"""Time in which the GPU stands idle because of how the host feeds it."""

from collections import Counter

import numpy as np

from rankscope.core.model.columns import lengths, median, named
from rankscope.core.model.kernel_names import readable
from rankscope.core.model.tables import UNKNOWN, Rows, SpanKind
from rankscope.core.text import duration
from rankscope.core.timing.intervals import Intervals
from rankscope_profiler.summary.activity import LAUNCH_LATENCY_NS, Activity
from rankscope_profiler.summary.hints.loss import Loss, Window, costliest_stack, sampled_steps

_WORTH_FOR_SYNCS = 0.05
_WORTH_FOR_KERNELS = 0.15
_TINY_NS = 10_000
_FEWEST_TINY = 40
_COST_OF_A_LAUNCH_NS = 100_000  # a longer gap is the host doing something else
_CALLERS_SEARCHED = 64
_READS_A_NUMBER = "aten::_local_scalar_dense"
_SHORTEST_WAIT_NS = 200_000  # reading a number on the CPU takes a microsecond
_SYNC_TITLE = "Host syncs leave the GPU idle"
_SYNC_ADVICE = (
    "Keep values on the GPU: call .item(), .cpu() and print only every so many steps, avoid "
    "nonzero and boolean indexing, and copy from pinned memory with non_blocking=True."
)


def host_syncs(activity: Activity) -> Loss | None:
    if not len(activity.work) or not len(activity.syncs):
        return None
    window, operators = sampled_steps(activity), activity.operators
    indexes = activity.syncs[window.times.contains(operators["start"][activity.syncs])]
    syncs = operators.take(indexes)
    # Unblocked, the host would have been ahead by the time that it waited, but no further.
    until = np.append(syncs["end"][1:], np.iinfo(np.int64).max)[: len(syncs)]
    idle = _starved(activity, window).within(syncs["start"], until)
    blocked = activity.busy.within(syncs["start"], syncs["end"]) + LAUNCH_LATENCY_NS
    lost = np.minimum(np.minimum(blocked, lengths(syncs)), idle)
    if np.count_nonzero(lost) < 2 or not (saving := window.saving(lost.sum(), _WORTH_FOR_SYNCS)):
        return None
    worst = np.argsort(-lost, kind="stable")[:_CALLERS_SEARCHED]
    callers: Counter[str] = Counter()
    for at in worst.tolist():
        callers[_caller(activity, int(indexes[at]))] += int(lost[at])
    evidence = (
        f"The host waits for the GPU {window.rate(len(syncs))}, mostly in "
        f"{callers.most_common(1)[0][0]}. The GPU then runs out of work."
    )
    start, stack = (
        int(syncs["start"][worst[0]]),
        costliest_stack(activity.run, syncs["stack"], lost),
    )
    return Loss("syncs", _SYNC_TITLE, saving, (evidence,), _SYNC_ADVICE, start, stack)


def syncs_without_kernels(activity: Activity) -> Loss | None:
    """Once `.item()` has waited, the device is idle until the host gets to the next pass."""
    operators, steps = activity.operators, activity.steps
    if len(activity.work) or not steps.sampled.any():
        return None
    window = sampled_steps(activity)
    reads = named(activity.run, operators["name"], lambda name: name == _READS_A_NUMBER)
    syncs = window.holds(operators.compress(reads & (lengths(operators) > _SHORTEST_WAIT_NS)))
    positions = steps.position_of(syncs["start"])
    if len(np.unique(positions)) < max(2, window.steps / 2):
        return None
    is_work = (operators["module"] != 0) | (operators["kind"] == SpanKind.BACKWARD)
    updates = activity.spans(SpanKind.OPTIMIZER)
    updates = updates[named(activity.run, updates["name"], lambda name: "zero_grad" not in name)]
    starts = [operators["start"][is_work], updates["start"], steps.rows["end"]]
    resumes = np.sort(np.concatenate(starts))
    until = resumes[np.searchsorted(resumes, syncs["end"]).clip(max=len(resumes) - 1)]
    # Unblocked, the host would have been ahead by the time that it waited, but no further.
    idle = Intervals.union(syncs["end"], np.minimum(until, syncs["end"] + lengths(syncs)))
    idle -= activity.data_loading | activity.pauses
    if not (saving := window.saving(idle.total, _WORTH_FOR_SYNCS)):
        return None
    evidence = (
        f"The host waits for the GPU {window.rate(len(syncs))}, to read a number. The GPU then "
        "has no work until the host reaches the next module, backward pass or optimizer step."
    )
    stack = costliest_stack(activity.run, syncs["stack"], lengths(syncs))
    return Loss(
        "syncs", _SYNC_TITLE, saving, (evidence,), _SYNC_ADVICE, int(syncs["start"][0]), stack
    )


def tiny_kernels(activity: Activity) -> Loss | None:
    work = activity.work
    if len(work) < _FEWEST_TINY:
        return None
    window = sampled_steps(activity)
    is_kernel = activity.is_compute & window.times.contains(activity.launched)
    is_tiny = is_kernel & (lengths(work) < _TINY_NS) & (work["graph"] == 0)
    tiny = work.compress(is_tiny & (work["launch"] != UNKNOWN))
    if len(tiny) < max(_FEWEST_TINY * max(window.steps, 1), is_kernel.sum() / 4):
        return None
    before = Intervals.union(np.maximum(tiny["start"] - _COST_OF_A_LAUNCH_NS, 0), tiny["start"])
    idle = (_starved(activity, window) & before).total
    if not (saving := window.saving(idle, _WORTH_FOR_KERNELS)):
        return None
    commonest = readable(activity.run.strings[int(np.bincount(tiny["name"]).argmax())])
    evidence = (
        f"{len(tiny) // max(window.steps, 1):,} kernels{' per step' * bool(window.steps)} "
        f"({len(tiny) / is_kernel.sum():.0%} of all) run for under {duration(_TINY_NS)} "
        f"(median {duration(median(lengths(tiny)))}), and the GPU idles between their launches.",
        f"The commonest is {commonest}. Recording makes launches slower, which adds to this.",
    )
    advice = "Use torch.compile or CUDA graphs, a fused or foreach optimizer, or a larger batch."
    stack = costliest_stack(
        activity.run, activity.operators["stack"][tiny["launch"]], np.ones(len(tiny))
    )
    title = "Many tiny kernels leave the GPU idle"
    return Loss("tiny_kernels", title, saving, evidence, advice, int(tiny["start"][0]), stack)


def starved_per_step(activity: Activity) -> int:
    """The time in a sampled step in which the GPU was idle for want of a launch."""
    window = sampled_steps(activity)
    return _starved(activity, window).total // max(window.steps, 1)


def _starved(activity: Activity, window: Window) -> Intervals:
    """When the GPU was idle for want of a launch, and no other hint accounts for it."""
    queued = activity.in_queue()
    stuck = queued.where(queued.lengths > LAUNCH_LATENCY_NS) | activity.backlog
    return (activity.busy.gaps & window.times) - (stuck | activity.data_loading | activity.pauses)


def _caller(activity: Activity, index: int) -> str:
    """The outermost of torch's operators around a call into the runtime."""
    operators = activity.operators
    call = operators[index]
    earlier: Rows = operators[max(index - _CALLERS_SEARCHED, 0) : index + 1]
    around = earlier[(earlier["thread"] == call["thread"]) & (earlier["end"] >= call["end"])]
    names = [activity.run.strings[name] for name in around["name"].tolist()]
    return next((name for name in names if name.startswith("aten::")), names[-1])
