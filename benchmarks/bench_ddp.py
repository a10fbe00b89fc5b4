"""The whole cost of `rankscope run` on a two-rank DDP job: collectives, sampled steps, the watcher.

Three such jobs, one of them recorded, take turns at a whole sampling period. The others are stopped
meanwhile, so the watcher works only in its own job's time.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing
from measuring import interleave_for, paired_ratio, report
from workloads import SAMPLING_PERIOD, ddp_transformer_step

RANKS, BATCH = 2, 16
LAUNCHES = 2
"""One process can be a percent faster than its twin, by the luck of its layout in memory."""
WARM_UP_PERIODS = 2
_PROCESSOR_CLOCK = 2


def train(rank: int, orders: int) -> None:
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=RANKS)
    step = ddp_transformer_step(BATCH)
    while True:
        goes_on = torch.tensor(len(os.read(orders, 1)) if rank == 0 else 0)
        dist.broadcast(goes_on, 0)
        if not goes_on:
            break
        began = time.perf_counter()
        for _ in range(SAMPLING_PERIOD):
            step()
        if rank == 0:
            print((time.perf_counter() - began) / SAMPLING_PERIOD, flush=True)
    del step  # torch can deadlock if the model outlives its group
    dist.destroy_process_group()


class Job:
    def __init__(self, folder: Path, *launcher: str) -> None:
        folder.mkdir()
        command = [*launcher, sys.executable, str(Path(__file__).resolve()), "--ranks"]
        self._child = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.processor_seconds: list[float] = []
        for _ in range(WARM_UP_PERIODS):
            self._period()
        parent = psutil.Process(self._child.pid)
        self._processes = [parent, *parent.children(recursive=True)]
        self._suspend()

    def step_seconds(self) -> float:
        before = self._used_seconds()
        self._resume()
        seconds = self._period()
        self._suspend()
        self.processor_seconds.append((self._used_seconds() - before) / SAMPLING_PERIOD)
        return seconds

    def close(self) -> None:
        self._resume()
        self._child.communicate()

    def _period(self) -> float:
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write(b"\n")
        return float(self._child.stdout.readline())

    def _used_seconds(self) -> float:
        # As clock_getcpuclockid makes them. /proc counts only hundredths of a second.
        clocks = [~process.pid << 3 | _PROCESSOR_CLOCK for process in self._processes]
        return sum(map(time.clock_gettime, clocks))

    def _suspend(self) -> None:
        for process in self._processes:
            process.suspend()

    def _resume(self) -> None:
        for process in self._processes:
            process.resume()


def main() -> None:
    launchers = {
        "plain": (),
        "control": (),
        "ours": (sys.executable, "-m", "rankscope", "run", "--"),
    }
    wall: dict[str, list[float]] = {name: [] for name in launchers}
    processor: dict[str, list[float]] = {name: [] for name in launchers}
    for _ in range(LAUNCHES):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            jobs = {
                name: stack.enter_context(contextlib.closing(Job(Path(folder, name), *launcher)))
                for name, launcher in launchers.items()
            }
            times = interleave_for(35, **{name: job.step_seconds for name, job in jobs.items()})
            for name, job in jobs.items():
                wall[name] += times[name]
                processor[name] += job.processor_seconds
    step_ms = statistics.median(wall["plain"]) * 1e3
    report(f"two DDP ranks, step of {step_ms:.0f} ms, {len(wall['plain'])} rounds", "")
    for what, seconds in (("wall time", wall), ("processor time of all processes", processor)):
        report(f"  {what}, recorded / not", paired_ratio(seconds["ours"], seconds["plain"]))
        report("    control: not / not", paired_ratio(seconds["control"], seconds["plain"]))


if __name__ == "__main__":
    if sys.argv[1:] == ["--ranks"]:
        torch.multiprocessing.start_processes(train, (os.dup(0),), RANKS, start_method="fork")
    else:
        main()
