"""Finds the lines whose Python objects and arrays pile up, by tracing allocations for a while."""

import collections
import linecache
import tracemalloc
import types
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rankscope.core.capture.source import PACKAGES
from rankscope.core.model.frames import Frame
from rankscope_sanitizer.memory.capture.rising import Rising

Frames = list[tuple[str, int, str]]
"""Outermost first."""
Amounts = collections.Counter[tracemalloc.Traceback]

_DEEPEST_STACK = 16
_FIRST_TRACE_AT_RISES = 2
_RISES_IN_A_TRACE = 4
_RISES_BETWEEN_TRACES = 4  # a factor
_CALM_SAMPLES_TO_GIVE_UP = 200
_MOST_STACKS = 8
_LEAST_SHARE = 0.05


class Gains(NamedTuple):
    """Since a trace began."""

    by_stack: Amounts
    """Only the stacks that matter."""
    process_bytes: int

    def lines(self) -> list[tuple[Frames, int]]:
        return [
            ([(frame.filename, frame.lineno, _function_at(frame)) for frame in stack], size)
            for stack, size in self.by_stack.most_common()
        ]


class GrowthTracer:
    """Tracing slows Python, so it runs only while memory rises, and ever more rarely."""

    def __init__(self, untraced: Callable[[], Amounts] = Amounts) -> None:
        """`untraced` gives further bytes by their stack, such as those behind tensors."""
        self._untraced = untraced
        self._trace_at_rises = _FIRST_TRACE_AT_RISES
        self._is_tracing = self._owns_tracing = False
        self._baseline: Amounts | None = None
        self._rises = self._first_rises = self._first_gain = self._calm_samples = 0

    def see(self, memory: Rising, report: Callable[[Gains], None]) -> None:
        """Call it at each sample. It reports at each rise within a trace, while still tracing."""
        has_risen, self._rises = memory.rises > self._rises, memory.rises
        if not self._is_tracing:
            if not memory.rises:
                self._trace_at_rises = _FIRST_TRACE_AT_RISES
            if memory.rises >= self._trace_at_rises:
                self._start()
            return
        if self._baseline is None:  # a whole step later, so that it has the step's own objects
            self._baseline = self._amounts()
            self._first_rises, self._first_gain = memory.rises, memory.gain
            return
        self._calm_samples = 0 if has_risen else self._calm_samples + 1
        if has_risen:
            by_stack = _largest(self._amounts() - self._baseline)
            report(Gains(by_stack, memory.gain - self._first_gain))
        is_enough = memory.rises >= self._first_rises + _RISES_IN_A_TRACE
        if is_enough or self._calm_samples >= _CALM_SAMPLES_TO_GIVE_UP:
            self._trace_at_rises = max(memory.rises, 1) * _RISES_BETWEEN_TRACES
            self.stop()

    def stop(self) -> None:
        if self._owns_tracing:
            tracemalloc.stop()
        self._is_tracing = self._owns_tracing = False
        self._baseline, self._calm_samples = None, 0

    def _start(self) -> None:
        from rankscope._native import allocations

        self._is_tracing = True
        if not tracemalloc.is_tracing():  # the job's own tracing is used and left alone
            self._owns_tracing = True
            allocations.keeping_raw_allocator(lambda: tracemalloc.start(_DEEPEST_STACK))

    def _amounts(self) -> Amounts:
        if not tracemalloc.is_tracing():
            return Amounts()
        statistics = tracemalloc.take_snapshot().statistics("traceback")
        return Amounts({entry.traceback: entry.size for entry in statistics}) + self._untraced()


def _largest(gains: Amounts) -> Amounts:
    of_job = Amounts({stack: size for stack, size in gains.items() if not _is_ours(stack)})
    least = _LEAST_SHARE * of_job.total()
    return Amounts(
        {stack: size for stack, size in of_job.most_common(_MOST_STACKS) if size >= least}
    )


def _is_ours(stack: Iterable[tracemalloc.Frame]) -> bool:
    """Whether our own code, such as the snapshot before, asked for the memory."""
    for frame in reversed(list(stack)):
        if any(f"/{package}/" in frame.filename for package in PACKAGES[1:]):
            return True
        if not Frame(frame.filename, 0, "").is_framework:
            return False
    return False


def _function_at(frame: tracemalloc.Frame) -> str:
    """tracemalloc keeps only files and lines. Those of torch and Python are never shown."""
    if Frame(frame.filename, 0, "").is_framework:
        return "?"
    try:
        code = compile("".join(linecache.getlines(frame.filename)), frame.filename, "exec")
    except (SyntaxError, ValueError):
        return "?"
    return _innermost_name(code, frame.lineno) or "?"


def _innermost_name(code: types.CodeType, line: int) -> str | None:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType) and (name := _innermost_name(constant, line)):
            return name
    return code.co_name if any(line == number for *_, number in code.co_lines()) else None
