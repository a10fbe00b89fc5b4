"""What following the device adds to a step of 40 ms with 20 collectives, on the emulated device."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import interleave, paired_ratio, report, report_ratio

import rankscope

os.environ["EMULATOR_OPTIMIZATION"] = "-O1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests/accelerator/emulator"))
import accelerator

ROUNDS = 60
STEPS = 5
COLLECTIVES = 20
KERNEL_S = 0.0018


def step_seconds(folder: str, disabled: str, cpu_seconds: list[float]) -> float:
    """Wall time, with a sync in each step, so that neither the host nor the device hides a cost."""
    os.environ["RANKSCOPE_DISABLE"] = f"watcher,{disabled}"
    tensor = torch.ones(4, device=accelerator.device)
    times = []
    with rankscope.profile(folder, detail="off") as recording:
        dist.all_reduce(tensor)
        cpu_before = time.process_time()
        for _ in range(STEPS):
            began = time.perf_counter()
            for number in range(COLLECTIVES):
                accelerator.kernel(KERNEL_S)
                if work := dist.all_reduce(tensor, async_op=number % 2 == 1):
                    work.wait()
            recording.step()
            torch.accelerator.current_stream().synchronize()
            times.append(time.perf_counter() - began)
        cpu_seconds.append((time.process_time() - cpu_before) / STEPS)
    return statistics.median(times)


def main() -> None:
    dist.init_process_group(accelerator.BACKEND, store=dist.HashStore(), rank=0, world_size=1)
    cpu_without: list[float] = []
    cpu_with: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        times = interleave(
            ROUNDS,
            without=lambda: step_seconds(folder, "device", cpu_without),
            followed=lambda: step_seconds(folder, "", cpu_with),
        )
    step_ms = statistics.median(times["without"]) * 1e3
    ratio = paired_ratio(times["followed"], times["without"])
    report_ratio(f"device progress, a step of {step_ms:.0f} ms with 20 collectives", ratio, 1.01)
    added_us = (statistics.median(cpu_with) - statistics.median(cpu_without)) * 1e6
    report("  processor time of all threads that it adds to a step", f"{added_us:.0f} us")


if __name__ == "__main__":
    main()
