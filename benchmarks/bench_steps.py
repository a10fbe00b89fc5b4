"""What a recording adds to a training step, with every default source on.

A machine's speed drifts within a second. So forks of one process, one of them recorded, take turns
at single steps on one core. A round is a whole sampling period, in processor time of all threads.
"""

import contextlib
import ctypes
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from measuring import paired_ratio, pin_to_one_core, report, report_ratio
from workloads import SAMPLING_PERIOD, settled_recording, transformer_step

Step = Callable[[], None]
WARM_UP_STEPS = 3


class ClocksWithoutWaits:
    """Readings of memory take a share of the time, in which the others' steps must not count."""

    def __init__(self) -> None:
        self._real, self._waited = time.monotonic, 0.0
        time.monotonic = time.perf_counter = lambda: self._real() - self._waited

    def wait_for(self, connection: Connection) -> bytes:
        began = self._real()
        order = connection.recv_bytes()
        self._waited += self._real() - began
        return order


def serve(connection: Connection, step: Step, disabled: str | None) -> None:
    clocks = ClocksWithoutWaits()
    with contextlib.ExitStack() as stack:
        if disabled is not None:
            os.environ["RANKSCOPE_DISABLE"] = disabled
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(settled_recording(folder, step))
        while clocks.wait_for(connection):
            began = time.process_time()
            step()
            connection.send(time.process_time() - began)


def periods_of_new_forks(
    step: Step, variants: dict[str, str | None], periods: int
) -> dict[str, list[float]]:
    """The mean step of each period. A variant has the sources to disable, or None if unrecorded."""
    forks = multiprocessing.get_context("fork")
    connections, children = {}, []
    for name, disabled in variants.items():
        connections[name], theirs = forks.Pipe()
        children.append(forks.Process(target=serve, args=(theirs, step, disabled), daemon=True))
        children[-1].start()

    def take_turns(steps: int) -> dict[str, float]:
        means = dict.fromkeys(variants, 0.0)
        for _ in range(steps):
            for name in random.sample(list(variants), len(variants)):
                connections[name].send_bytes(b"step")
                means[name] += connections[name].recv() / steps
        return means

    take_turns(WARM_UP_STEPS)
    rounds = [take_turns(SAMPLING_PERIOD) for _ in range(periods)]
    for connection, child in zip(connections.values(), children, strict=True):
        connection.send_bytes(b"")
        child.join()
    return {name: [means[name] for means in rounds] for name in variants}


def default_overhead(step_s: float, periods: int, for_seconds: float, target: float) -> None:
    step = transformer_step(step_s)
    variants = {"plain": None, "control": None, "ours": "watcher"}  # bench_ddp.py has the watcher
    times: dict[str, list[float]] = {name: [] for name in variants}
    deadline = time.monotonic() + for_seconds
    while time.monotonic() < deadline:  # a fork can be faster than its twin, by its pages' luck
        for name, seconds in periods_of_new_forks(step, variants, periods).items():
            times[name] += seconds
    plain = times["plain"]
    what = f"default recording / none, step of {statistics.median(plain) * 1e3:.1f} ms"
    report_ratio(what, paired_ratio(times["ours"], plain), target)
    report(f"  control: none / none, {len(plain)} rounds", paired_ratio(times["control"], plain))


def keep_freed_memory() -> None:
    """Otherwise a step faults in up to thousands of pages, by the luck of the heap's layout."""
    trim_threshold, mmap_threshold = -1, -3
    mallopt = ctypes.CDLL(None).mallopt
    assert mallopt(trim_threshold, 1 << 30) and mallopt(mmap_threshold, 32 << 20)


def main() -> None:
    pin_to_one_core()
    keep_freed_memory()
    default_overhead(0.0045, periods=3, for_seconds=30, target=1.02)
    default_overhead(0.042, periods=1, for_seconds=85, target=1.005)


if __name__ == "__main__":
    main()
