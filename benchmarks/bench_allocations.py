"""What following host tensors adds to an ordinary step, and what sampling workers costs."""

import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from measuring import added_time, interleave, paired_ratio, pin_to_one_core, report
from workloads import transformer_step

import rankscope
from rankscope import sessions
from rankscope._native import allocations

ROUNDS = 1200
SETTLING_STEPS = 100
WORKERS = 8
WORKER_SECONDS = 3


def tracking_overhead(folder: str) -> None:
    """One recording, in which single steps take turns: starting one disturbs the steps after it."""
    step = transformer_step(0.004)
    with rankscope.profile(folder, detail="off"):
        for _ in range(SETTLING_STEPS):
            step()
        sessions.current.stop_sources(["memory"])  # its samples decide on the lines
        ledger = sessions.current.sources["allocations"].tensors.ledger

        def timed_step(*, tracked: bool, with_lines: bool = False) -> float:
            allocations.stop_tracking()
            if tracked:
                allocations.start_tracking(ledger)
            sessions.current.sources["peak_memory"].running = tracked
            ledger.want_lines(with_lines)
            start = time.thread_time()
            step()
            return time.thread_time() - start

        times = interleave(
            ROUNDS,
            untracked=lambda: timed_step(tracked=False),
            ordinary=lambda: timed_step(tracked=True),
            growing=lambda: timed_step(tracked=True, with_lines=True),
        )
    untracked = times["untracked"]
    report(f"host tensors followed / not, step of {statistics.median(untracked) * 1e3:.1f} ms", "")
    for name, what in (("ordinary", "an ordinary step"), ("growing", "while blocks pile up")):
        added = statistics.median(added_time(times[name], untracked))
        report(f"  {what}: {added * 1e6:+.0f} us", paired_ratio(times[name], untracked))


def worker_sampling(folder: str) -> None:
    with rankscope.profile(folder, detail="off"):
        dataset = torch.utils.data.TensorDataset(torch.ones(100))
        batches = iter(torch.utils.data.DataLoader(dataset, num_workers=WORKERS))
        time.sleep(WORKER_SECONDS)
        tasks = Path("/proc/self/task").iterdir()
        (sampler,) = [task for task in tasks if (task / "comm").read_text() == "rankscope-data\n"]
        busy_seconds = int((sampler / "schedstat").read_text().split()[0]) / 1e9
        del batches
    report(
        f"sampling {WORKERS} DataLoader workers", f"{busy_seconds / WORKER_SECONDS:.2%} of a core"
    )


def main() -> None:
    pin_to_one_core()
    os.environ["RANKSCOPE_DISABLE"] = "watcher"
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory() as folder:
        tracking_overhead(folder)
        worker_sampling(folder)


if __name__ == "__main__":
    main()
