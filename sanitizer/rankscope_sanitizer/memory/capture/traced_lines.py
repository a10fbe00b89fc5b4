"""Finds the lines whose Python objects and arrays pile up, by tracing allocations for a while."""

import linecache
import re
import sys
import tracemalloc
from typing import NamedTuple

from rankscope.core.capture.source import PACKAGES
from rankscope.core.model.frames import Frame
from rankscope_sanitizer.memory.capture.rising import Rising

_DEEPEST_STACK = 32
_FIRST_TRACE_AT_RISES = 2
_RISES_IN_A_TRACE = 4
_RISES_BETWEEN_TRACES = 4  # a factor
_CALM_SAMPLES_TO_GIVE_UP = 200
_MOST_STACKS = 8
_DEFINITION = re.compile(r"\s*(?:async\s+)?def\s+(\w+)")


class Gain(NamedTuple):
    frames: list[tuple[str, int, str]]
    """Outermost first."""
    bytes: int
    objects: int


class Gains(NamedTuple):
    """Since a trace began."""

    stacks: list[Gain]
    process_bytes: int


class GrowthTracer:
    """Tracing slows Python, so it runs only while memory rises, and ever more rarely."""

    def __init__(self) -> None:
        self.is_tracing = self._owns_tracing = False
        self._trace_at_rises = _FIRST_TRACE_AT_RISES
        self._baseline: tracemalloc.Snapshot | None = None
        self._rises = self._first_rises = self._first_gain = self._calm_samples = 0

    def is_due(self, memory: Rising) -> bool:
        return not self.is_tracing and memory.rises >= self._trace_at_rises

    def see(self, memory: Rising) -> Gains | None:
        """Call it at each sample. It answers at each rise within a trace."""
        has_risen, self._rises = memory.rises > self._rises, memory.rises
        if not memory.rises:
            self._trace_at_rises = _FIRST_TRACE_AT_RISES
        if self.is_due(memory):
            self._start()
            return None
        if not self.is_tracing or not tracemalloc.is_tracing():  # the job may have stopped it
            self.stop()
            return None
        if self._baseline is None:  # a whole step later, so that it has the step's own objects
            self._baseline = tracemalloc.take_snapshot()
            self._first_rises, self._first_gain = memory.rises, memory.gain
            return None
        self._calm_samples = 0 if has_risen else self._calm_samples + 1
        gains = None
        if has_risen:
            gains = Gains(_gains_since(self._baseline), memory.gain - self._first_gain)
            self._trace_at_rises = memory.rises * _RISES_BETWEEN_TRACES
        if self._calm_samples >= _CALM_SAMPLES_TO_GIVE_UP:
            self._trace_at_rises = memory.rises + _FIRST_TRACE_AT_RISES
            self.stop()
        elif memory.rises >= self._first_rises + _RISES_IN_A_TRACE:
            self.stop()
        return gains

    def stop(self) -> None:
        if self._owns_tracing:
            tracemalloc.stop()
        self.is_tracing = self._owns_tracing = False
        self._baseline, self._calm_samples = None, 0

    def _start(self) -> None:
        from rankscope._native import allocations

        self.is_tracing = True
        if not tracemalloc.is_tracing():  # the job's own tracing is used and left alone
            self._owns_tracing = True
            allocations.keeping_raw_allocator(lambda: tracemalloc.start(_DEEPEST_STACK))


def _gains_since(baseline: tracemalloc.Snapshot) -> list[Gain]:
    changes = tracemalloc.take_snapshot().compare_to(baseline, "traceback")
    modules = filter(None, map(sys.modules.get, PACKAGES))
    our_folders = tuple(f"{folder}/" for module in modules for folder in module.__path__)
    gains: list[Gain] = []
    for change in changes:  # the largest first
        if change.size_diff > 0 and not _maker_of(change.traceback).startswith(our_folders):
            frames = [(at.filename, at.lineno, _function_at(at)) for at in change.traceback]
            gains.append(Gain(frames, change.size_diff, change.count_diff))
            if len(gains) == _MOST_STACKS:
                break
    return gains


def _maker_of(stack: tracemalloc.Traceback) -> str:
    """The innermost file outside torch and the standard library."""
    files = (frame.filename for frame in reversed(stack))
    return next((file for file in files if not Frame(file, 0, "").is_framework), "")


def _function_at(frame: tracemalloc.Frame) -> str:
    """tracemalloc keeps only files and lines, so the name is read off the indentation."""
    lines = linecache.getlines(frame.filename)[: frame.lineno]
    indentation = sys.maxsize
    for line in reversed(lines):
        code = line.lstrip()
        if code and code[0] not in "#)" and len(line) - len(code) < indentation:
            indentation = len(line) - len(code)
            if definition := _DEFINITION.match(line):
                return definition[1]
    return "<module>" if lines else "?"
