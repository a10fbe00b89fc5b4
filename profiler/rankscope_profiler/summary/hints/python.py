"""Time that the training thread spends in slow Python, or in a loop over tiny operators."""

import math
from collections.abc import Iterator

import numpy as np

from rankscope.core.model.columns import grouped, lengths, median
from rankscope.core.model.frames import Frame, Stack, line_of, user_frame
from rankscope.core.text import duration
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.hints.gpu import starved_per_step
from rankscope_profiler.summary.hints.loss import Loss, Window, steps_window
from rankscope_profiler.summary.python_time import outermost_calls, python_samples
from rankscope_profiler.summary.samples import Samples, training_samples, without_hidden

_WORTH = 0.1
_FEWEST_SAMPLES = 8
_FEWEST_STEPS = 4
_MOST_HINTS = 3
_FEWEST_CALLS_OF_A_LOOP = 100
_TINY_NS = 20_000

_Function = tuple[Frame, Frame | None]


def slow_python(activity: Activity) -> Iterator[Loss]:
    run, every = activity.run, activity.once(training_samples)
    if every.count < _FEWEST_SAMPLES or not (activity.steps.steady & every.seen).any():
        return
    window = steps_window(activity, activity.steps.steady & every.seen)
    samples = without_hidden(activity, activity.once(python_samples).during(~activity.data_loading))
    stacks = np.unique(activity.operators["stack"]).tolist() if samples.count else []
    call_operators = {user_frame(run.stacks[stack]) for stack in stacks}

    def function_of(stack: Stack) -> _Function | None:
        """A library counts as a whole, unless it runs the model: then each function counts."""
        innermost = next(
            (frame for frame in stack if frame.is_torch or not frame.is_framework), None
        )
        line = line_of(stack)
        if line is None or innermost is None or innermost.is_torch:
            return None
        library = line.library if line.user in call_operators else None
        return line.user._replace(line=0), library and library._replace(line=0)

    for function, (count, stack) in list(samples.by(run, function_of).items())[:_MOST_HINTS]:
        members = [
            index for index in samples.by_stack() if function_of(run.stacks[index]) == function
        ]
        in_function = samples.where(np.isin(samples.rows["stack"], members))
        evidence = f"{count:,} of {every.in_steps(activity.steps.steady).count:,} stack samples"
        evidence += f" found {(function[1] or function[0]).function} in Python, outside operators."
        advice = "Cache the result, use tensor operations, or move the work to the DataLoader."
        title = "Python code is slow"
        yield from _loss(activity, window, in_function, run.stacks[stack], title, evidence, advice)


def operator_loops(activity: Activity) -> Iterator[Loss]:
    """One line of one module that calls hundreds of tiny operators in each step."""
    run, steps, every = activity.run, activity.steps, activity.once(training_samples)
    if every.count < _FEWEST_SAMPLES or not (steps.sampled & every.seen).any():
        return
    window = steps_window(activity, steps.steady & every.seen)
    calls = outermost_calls(activity)
    calls = calls.compress(~activity.data_loading.contains(calls["start"]))
    loops: dict[Frame, list[tuple[int, int, int]]] = {}
    for indexes in grouped(calls["stack"], calls["module"]):
        stack, per_step = int(calls["stack"][indexes[0]]), len(indexes) // int(steps.sampled.sum())
        frames = run.stacks[stack]
        if per_step >= _FEWEST_CALLS_OF_A_LOOP and frames and not frames[0].is_framework:
            time = median(lengths(calls[indexes]))
            if time < _TINY_NS:
                loops.setdefault(frames[0]._replace(line=0), []).append((per_step, stack, time))
    for function, lines in loops.items():
        _, stack, time = max(lines)
        members = np.isin(every.rows["stack"], [line[1] for line in lines])
        samples = without_hidden(activity, every.where(members).in_steps(steps.steady))
        evidence = (
            f"{function.function} calls {sum(line[0] for line in lines):,} operators per step, of "
            f"about {duration(time)} each."
        )
        advice = "Replace the loop with one operation on whole tensors."
        title = "A loop calls tiny operators"
        yield from _loss(activity, window, samples, run.stacks[stack], title, evidence, advice)


def _loss(
    activity: Activity,
    window: Window,
    samples: Samples,
    stack: Stack,
    title: str,
    evidence: str,
    advice: str,
) -> Iterator[Loss]:
    """Nothing if chance could explain the samples, or if they are from a few slow steps."""
    count, rows = samples.count, samples.rows
    if count < _FEWEST_SAMPLES or len(np.unique(rows["position"])) < _FEWEST_STEPS:
        return
    if (count - 2 * math.sqrt(count)) * samples.period_ns < _WORTH / 2 * window.times.total:
        return
    lost: float = count * samples.period_ns
    if len(activity.work):
        lost = min(lost, starved_per_step(activity) * window.steps)
    if saving := window.saving(lost, _WORTH):
        start = int(rows["start"].min())
        line = line_of(stack)
        place = line and (line.library or line.user).portable._replace(line=0)
        yield Loss("python", title, saving, (evidence,), advice, start, stack, place=place)
