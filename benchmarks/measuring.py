"""Side-by-side measurement: the two things alternate in one run, so noise hits both alike."""

import os
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple


class Ratio(NamedTuple):
    """A median with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f}x (95% {self.low:.3f}-{self.high:.3f})"


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    processor_seconds: float = 0

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_bytes / 1e6:.0f} MB"


def pin_to_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def step_seconds(step: Callable[[], object], count: int) -> float:
    """After one step to warm up. In processor time of all threads, which is least noisy."""
    step()
    start = time.process_time()
    for _ in range(count):
        step()
    return (time.process_time() - start) / count


def interleave(rounds: int, **measures: Callable[[], float]) -> dict[str, list[float]]:
    """Takes each measure once a round, in shuffled order."""
    shuffler = random.Random(0)
    results: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(rounds):
        _take_round(measures, results, shuffler)
    return results


def interleave_for(seconds: float, **measures: Callable[[], float]) -> dict[str, list[float]]:
    """As `interleave`, with as many rounds as fit."""
    shuffler = random.Random(0)
    results: dict[str, list[float]] = {name: [] for name in measures}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        _take_round(measures, results, shuffler)
    return results


def _take_round(
    measures: dict[str, Callable[[], float]],
    results: dict[str, list[float]],
    shuffler: random.Random,
) -> None:
    for name in shuffler.sample(list(measures), len(measures)):
        results[name].append(measures[name]())


def added_time(times: Sequence[float], plain: Sequence[float]) -> list[float]:
    """Round by round."""
    return [one - base for one, base in zip(times, plain, strict=True)]


def printed_columns(command: Sequence[str | Path]) -> list[tuple[float, ...]]:
    """Of a program that prints a line of figures for each round."""
    lines = subprocess.check_output(command, text=True).splitlines()
    return list(zip(*(map(float, line.split()) for line in lines), strict=True))


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """The median of the rounds' ratios, with a bootstrap interval."""
    ratios = [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]
    chooser = random.Random(0)
    medians = sorted(statistics.median(chooser.choices(ratios, k=len(ratios))) for _ in range(1000))
    return Ratio(statistics.median(ratios), medians[25], medians[974])


def process_cost(command: Sequence[object], ok: Sequence[int] = (0, 1)) -> Cost:
    """Wall time and peak memory of a whole process. Its peak is never below this process's size."""
    start = time.perf_counter()
    child = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in ok:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return Cost(
        time.perf_counter() - start, usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime
    )


def report(what: str, figure: object, target: str = "", met: bool | None = None) -> None:
    outcome = "" if met is None else "met" if met else "MISSED"
    print(f"{what:62} {figure!s:34} {target:14} {outcome}".rstrip(), flush=True)


def report_ratio(what: str, ratio: Ratio, at_most: float | None) -> None:
    if at_most is None:
        report(what, ratio)
    else:
        report(what, ratio, f"<= {at_most}x", ratio.value <= at_most)
