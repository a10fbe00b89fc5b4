"""What recording costs a model that is bound by its launches, and a graph's replay.

CUPTI may slow a process for good, so each way of running has its own. They take turns on the GPU.
"""

import contextlib
import functools
import select
import shutil
import sys

from hardware.recording import JOBS, ROOT, JobFailed
from support.jobs import under_run

sys.path.append(str(ROOT / "benchmarks"))
from measuring import interleave, paired_ratio

WORKLOADS = ("launch-bound", "graph replay")
# The argument for jobs/timed.py, and the options of `rankscope run`.
WAYS = {
    "plain": ("plain", None),
    "plain again": ("plain", None),
    "run": ("plain", ()),
    "run --detail sampled": ("plain", ("--detail", "sampled")),
    "run --detail always": ("plain", ("--detail", "always")),
    "after profile()": ("after_profile", None),
    "torch.profiler": ("torch_profiler", None),
}
MOST_BY_DEFAULT = 1.01


class Overhead:
    name, needs_gpu = "overhead", True

    def run(self, stage):
        with contextlib.ExitStack() as stack:
            jobs = {way: stack.enter_context(_start(stage, *WAYS[way])) for way in WAYS}
            ratios = {workload: _measure(stage, jobs, workload) for workload in WORKLOADS}
        shutil.rmtree(stage.folder / "dumps", ignore_errors=True)  # large, and of no interest
        figures = "; ".join(
            f"{workload}, {way}: {ratio}"
            for workload, by_way in ratios.items()
            for way, ratio in by_way.items()
        )
        for by_way in ratios.values():
            noise = by_way["plain again"].value
            assert 1 / MOST_BY_DEFAULT < noise < MOST_BY_DEFAULT, f"too noisy to tell: {figures}"
            assert by_way["run"].value <= MOST_BY_DEFAULT, f"`run` costs over 1%: {figures}"
            ours, theirs = by_way["run --detail always"], by_way["torch.profiler"]
            assert ours.low <= theirs.high, f"slower than torch.profiler: {figures}"
        return figures


def _start(stage, mode, options):
    command = [sys.executable, JOBS / "timed.py", mode]
    return stage.start(command if options is None else under_run(command, *options))


def _measure(stage, jobs, workload):
    turns = {way: functools.partial(_take_turn, stage, job, workload) for way, job in jobs.items()}
    interleave(1, **turns)  # to warm up, and to get past the first detailed steps
    seconds = interleave(3 if stage.is_rehearsal else 21, **turns)
    plain = seconds.pop("plain")
    return {way: paired_ratio(times, plain) for way, times in seconds.items()}


def _take_turn(stage, job, workload):
    print(workload, file=job.stdin, flush=True)
    if not select.select([job.stdout], [], [], stage.limit_s / 2)[0]:
        raise JobFailed("a timed job does not answer")
    if not (answer := job.stdout.readline()):
        raise JobFailed(f"a timed job ended: {job.stderr.read()[-500:]}")
    return float(answer)
