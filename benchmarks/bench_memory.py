"""What the always-on memory sources and the resources sanitizer add to a training step."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence

from measuring import interleave, paired_ratio, pin_to_one_core, report
from workloads import transformer_step

import rankscope

MEMORY_SOURCES = ("memory", "allocations", "cuda_memory")
BLOCK_SECONDS = 0.1
SETTLING_STEPS = 5000
"""The first steps of a run are sampled more often than by time."""


def cpu_seconds(step: Callable[[], None], count: int) -> float:
    """Of all threads. Unlike the time on the clock, it holds on a busy machine."""
    step()  # takes the sample that the pause since the last block has made due
    start = time.process_time()
    for _ in range(count):
        step()
    return time.process_time() - start


def block_of_steps(
    step: Callable[[], None],
    count: int,
    folder: str,
    disable: Sequence[str] = (),
    sanitize: Sequence[str] = (),
) -> Callable[[], float]:
    def measure() -> float:
        os.environ["RANKSCOPE_DISABLE"] = ",".join(disable)
        with rankscope.profile(folder, detail="off", sanitize=sanitize):
            return cpu_seconds(step, count)

    return measure


def compare(seconds: float, rounds: int, folder: str) -> None:
    step = transformer_step(seconds)
    took = cpu_seconds(step, 5) / 5
    count = max(1, round(BLOCK_SECONDS / took))
    times = interleave(
        rounds,
        plain=lambda: cpu_seconds(step, count),
        others=block_of_steps(step, count, folder, disable=MEMORY_SOURCES),
        default=block_of_steps(step, count, folder),
        resources=block_of_steps(step, count, folder, sanitize=["resources"]),
    )
    name = f"{took * 1e3:.0f} ms step"
    report(f"{name}: memory sources alone", paired_ratio(times["default"], times["others"]))
    targets = {"default": 1.01, "resources": 1.05} if seconds >= 0.04 else {"default": 1.02}
    for variant, target in targets.items():
        ratio = paired_ratio(times[variant], times["plain"])
        what = "all always-on sources" if variant == "default" else "with the resources sanitizer"
        report(f"{name}: {what}", ratio, f"<= {target}x", ratio.value <= target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    rounds = parser.parse_args().rounds
    pin_to_one_core()
    with tempfile.TemporaryDirectory() as folder:
        with rankscope.profile(folder, detail="off") as recording:
            for _ in range(SETTLING_STEPS):
                recording.step()
        for seconds in (0.004, 0.04):
            compare(seconds, rounds, folder)
