"""A job whose steps have become slower than they were."""

from collections.abc import Iterator

import numpy as np

from rankscope.core.text import duration
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.contrast import UNDIVIDED, Contrast
from rankscope_profiler.summary.hints.loss import Loss, steps_window
from rankscope_profiler.summary.trend import step_change

_LEAST_GROWTH = 0.25
_WORTH = 0.03
_MOST_OF_THE_GROWTH = 0.4
_FROM_SAMPLED_STEPS = ("forward", "backward", "other")  # of which each side may have only one
_NAMES = {
    "data": "Loading data",
    "gc": "Garbage collection",
    "compile": "Compiling",
    "device": "The device's work",
}


def slowdown(activity: Activity) -> Iterator[Loss]:
    """Only with a cause on this rank. A machine that gets slower makes everything grow alike."""
    change, steps = activity.once(step_change), activity.steps
    if not change or not change.is_clear or change.is_host_busy or change.ratio < _LEAST_GROWTH:
        return
    growth = change.after_ns - change.before_ns
    part = change.parts[0]
    lines = [
        line
        for line in change.lines[:1]
        if line.is_clear and _stands_out(line, growth, change.ratio)
    ]
    is_sure = part.name not in _FROM_SAMPLED_STEPS or change.ratio >= 2 * _LEAST_GROWTH
    has_grown = part.name == "device" or (is_sure and _stands_out(part, growth, change.ratio))
    if part.name == "waiting" or not (lines or has_grown):
        return
    window = steps_window(activity, steps.steady)
    later = steps.steady & (steps.rows["step"] >= change.step)
    lost = np.clip(steps.lengths[later] - change.before_ns, 0, 2 * growth).sum()
    if not (saving := window.saving(lost, _WORTH)):
        return
    began = "It has grown since about" if change.is_gradual else "It jumped at"
    evidence = [
        f"A step went from {duration(change.before_ns)} to {duration(change.after_ns)}. "
        f"{began} step {change.step:,}."
    ]
    if part.name not in (UNDIVIDED, "other"):
        evidence.append(_grew(_NAMES.get(part.name, f"The {part.name} part"), part))
    evidence += [_grew("This line", line) for line in lines]
    advice = "Look for what changes at that step."
    if change.is_gradual:
        advice = "Look for something that grows with each step: a list, a cache, a kept graph."
    start, stack = int(steps.rows["start"][later][0]), lines[0].stack if lines else ()
    yield Loss("slowdown", "Steps get slower", saving, tuple(evidence), advice, start, stack)


def _stands_out(contrast: Contrast, growth: int, ratio: float) -> bool:
    is_large = contrast.excess_ns >= _MOST_OF_THE_GROWTH * growth
    return is_large and contrast.excess_ns > 2 * ratio * contrast.usual_ns


def _grew(subject: str, contrast: Contrast) -> str:
    before = duration(contrast.usual_ns) if contrast.usual_ns else "almost nothing"
    return f"{subject} grew from {before} to {duration(contrast.time_ns)} per step."
