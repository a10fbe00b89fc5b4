"""What a recording adds to a training step, with every default source on."""

import ctypes
import os
import statistics
import tempfile
from collections.abc import Callable

from measuring import (
    Ratio,
    interleave,
    paired_ratio,
    pin_to_one_core,
    report,
    report_ratio,
    step_seconds,
)
from workloads import transformer_step

import rankscope
from rankscope import sessions

PAIRS = 300
FIRST_DETAILED_STEPS = 10
SAMPLING_PERIOD = 53
SETTLING_STEPS = 5000
"""Memory is sampled more often in the first steps of a run."""


def skip_to(number: int) -> None:
    """Unlike `recording.step`, this leaves the counting to the optimizer, as in most jobs."""
    sessions.current.finish_step(number)


def recorded(folder: str, step: Callable[[], None], count: int, *, sampled: bool) -> float:
    def sampled_step() -> None:
        skip_to(SAMPLING_PERIOD)  # turning the operators on and off is part of its cost
        step()

    with rankscope.profile(folder):
        for number in range(FIRST_DETAILED_STEPS + 1):
            skip_to(number + 1)
        return step_seconds(sampled_step if sampled else step, count)


def keep_freed_memory() -> None:
    """Otherwise a step faults in up to thousands of pages, by the luck of the heap's layout."""
    trim_threshold, mmap_threshold = -1, -3
    mallopt = ctypes.CDLL(None).mallopt
    assert mallopt(trim_threshold, 1 << 30) and mallopt(mmap_threshold, 32 << 20)


def default_overhead(folder: str, seconds: float, count: int, target: float | None) -> None:
    """A period's ordinary steps and its one sampled step are timed apart, then weighted."""
    step = transformer_step(seconds)
    times = interleave(
        PAIRS,
        plain=lambda: step_seconds(step, count),
        ordinary=lambda: recorded(folder, step, count, sampled=False),
        sampled=lambda: recorded(folder, step, count, sampled=True),
    )
    ordinary, sampled = (
        paired_ratio(times[one], times["plain"]) for one in ("ordinary", "sampled")
    )
    share = 1 / SAMPLING_PERIOD
    ratio = Ratio(*(a * (1 - share) + b * share for a, b in zip(ordinary, sampled, strict=True)))
    what = f"default recording / none, step of {statistics.median(times['plain']) * 1e3:.1f} ms"
    report_ratio(what, ratio, target)
    report("  an ordinary step", ordinary)
    report("  a sampled step", sampled)


def main() -> None:
    pin_to_one_core()
    os.environ["RANKSCOPE_DISABLE"] = "watcher"  # another process, which each round would start
    with tempfile.TemporaryDirectory() as folder:
        with rankscope.profile(folder):
            for number in range(SETTLING_STEPS):
                skip_to(number + 1)
        default_overhead(folder, 0.004, 8, 1.02)
        default_overhead(folder, 0.040, 2, 1.01)
        keep_freed_memory()
        report("The same, with malloc keeping the memory that a step frees", "")
        default_overhead(folder, 0.040, 2, None)


if __name__ == "__main__":
    main()
