"""Runs one job twice at the same time, recorded and not, and fails if the recording did harm.

    python tests/harm/soak.py --minutes 30

It goes on until the minutes have passed and `profile` has been entered often enough. Rank 0 enters
and leaves it in each round. So does rank 1, but inside a recording that lasts for the whole soak.
"""

import argparse
import contextlib
import gc
import json
import math
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import rankscope

RANKS = 2
DEADLOCK_AFTER_S = 600
# The rounds in which these happen have no remainder in common, so no fork meets the job's threads.
THREADS_EVERY, FORK_EVERY, SPAWN_EVERY, COMPILE_EVERY = 4, 40, 2000, 1000
SAMPLE_EVERY = 10
# Beyond the unrecorded job's growth, over the last three quarters of the rounds. Hash tables of
# fixed size come into memory page by page, while a leak of one object an entry is too much.
ALLOWED_GROWTH = {"memory_kib": 8192, "objects": 100, "descriptors": 0, "threads": 0}
ALLOWED_IN_WATCHER = {"memory_kib": 65536, "descriptors": 8}  # it reads ever fuller rings


class Training:
    def __init__(self, rank, span):
        torch.manual_seed(rank)
        self.rank, self.span = rank, span
        layers = torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.loss = torch.compile(
            lambda y, want: (y.tanh() - want).square().mean(), backend="aot_eager"
        )
        self.side_group = dist.new_group()

    def batches(self, number):
        data = TensorDataset(torch.randn(8, 8), torch.rand(8, 1))
        workers = {}
        if number % FORK_EVERY == 1:
            workers = {"num_workers": 1, "multiprocessing_context": "fork"}
        elif number % SPAWN_EVERY == 3 and self.rank == 0:
            workers = {"num_workers": 1, "multiprocessing_context": "spawn"}
        for batch in DataLoader(data, batch_size=8, **workers):
            with self.span("batch"):  # open while the generator is suspended
                yield batch

    def abandon_a_generator(self):
        def holding():
            with self.span("abandoned"):
                yield torch.ones(64)

        cycle = [holding()]
        next(cycle[0])
        cycle.append(cycle)  # the collector will close it, in a recording or between two

    def train(self, number):
        if number % COMPILE_EVERY == COMPILE_EVERY - 2:
            torch.compiler.reset()
        self.abandon_a_generator()
        for inputs, want in self.batches(number):
            self.optimizer.zero_grad()
            loss = self.loss(self.model(inputs), want)
            loss.backward()
            self.optimizer.step()
        gc.collect(1)
        total = loss.detach().clone()
        dist.all_reduce(total, async_op=True).wait()
        return total.item().hex()

    @contextlib.contextmanager
    def busy_threads(self):
        """They compute and communicate while the recording starts and stops."""
        over, sums = threading.Event(), []

        def compute():
            while not over.wait(0.002):
                with self.span("thread"), torch.profiler.record_function("scope"):
                    torch.ones(32, 32).mm(torch.ones(32, 32))

        def communicate():
            finished = 0
            while finished < RANKS:
                count = torch.tensor([float(over.wait(0.001))])
                dist.all_reduce(count, group=self.side_group)
                finished = count.item()
            sums.append(finished)

        threads = [threading.Thread(target=work) for work in (compute, communicate)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            over.set()
            for thread in threads:
                thread.join()
        assert sums == [RANKS]


def usage(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return {
        "memory_kib": int(status["RssAnon"].split()[0]),
        "descriptors": process.num_fds(),
        "threads": int(status["Threads"]),
    }


def run_rank(folder, rank, recorded, progress, last_round):
    name = "recorded" if recorded else "plain"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/{name}.store", rank=rank, world_size=RANKS)
    nothing = lambda *_, **__: contextlib.nullcontext()  # noqa: E731
    profile, span = (rankscope.profile, rankscope.span) if recorded else (nothing, nothing)
    training, process = Training(rank, span), psutil.Process()
    number = 0
    with (
        (profile if rank else nothing)(folder / "dumps", hang_after=DEADLOCK_AFTER_S),
        (folder / f"{name}-{rank}.losses").open("w") as losses,
        (folder / f"{name}-{rank}.usage").open("w") as samples,
    ):
        while number < last_round.value:
            if not recorded and number > progress.value:  # it follows, and so ends with the other
                time.sleep(0.1)
                continue
            threads = nothing if number % THREADS_EVERY else training.busy_threads
            with threads(), profile(folder / "dumps", hang_after=DEADLOCK_AFTER_S):
                print(training.train(number), file=losses)
            if number % SAMPLE_EVERY == SAMPLE_EVERY - 1:
                gc.collect()
                print(
                    json.dumps({**usage(process), "objects": len(gc.get_objects())}), file=samples
                )
            number += 1
            if recorded and rank == 0:
                progress.value = number
    dist.destroy_process_group()


def watchers_of(folder):
    return [
        one
        for one in psutil.process_iter(["cmdline"])
        if str(folder / "dumps") in (one.info["cmdline"] or ())
    ]


def run_jobs(folder, minutes, entries):
    """Returns the number of rounds and samples of the watcher's usage."""
    context = multiprocessing.get_context("fork")
    progress, last_round = context.RawValue("q", 0), context.RawValue("q", 2**62)
    # What compiling imports is then shared by the four ranks.
    torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(1, requires_grad=True))
    gc.freeze()  # a full collection need not visit all of torch
    ranks = [
        context.Process(target=run_rank, args=(folder, rank, recorded, progress, last_round))
        for recorded in (True, False)
        for rank in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    began = moved_at = time.monotonic()
    seen, watchers, samples = 0, [], []
    try:
        while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
            wait(running, 0.5)
            now = time.monotonic()
            if progress.value != seen:
                seen, moved_at = progress.value, now
            if any(rank.exitcode for rank in ranks):
                break
            if now - moved_at > DEADLOCK_AFTER_S:
                sys.exit(f"FAIL: deadlock in round {seen}")
            if last_round.value == 2**62 and seen:
                watchers = watchers or watchers_of(folder)
                samples += map(usage, watchers)
                if now - began >= minutes * 60 and seen >= entries - SAMPLE_EVERY:
                    last_round.value = max(entries, progress.value + SAMPLE_EVERY)
        if any(statuses := [rank.exitcode for rank in ranks]):
            sys.exit(f"FAIL: crash in round {seen}; the ranks ended with {statuses}")
    finally:
        for rank in ranks:
            rank.kill()
        psutil.wait_procs(watchers, DEADLOCK_AFTER_S)
    return last_round.value, samples


def growth(samples, key):
    """Of the least in a quarter, which leaves out what is only on its way to being freed."""
    values = [sample[key] for sample in samples]
    quarter = math.ceil(len(values) / 4)
    return min(values[-quarter:]) - min(values[quarter : 2 * quarter] or values)


def checks(folder, rounds, watcher_samples):
    """Each yields whether it holds, and its figures."""

    def lines(name, rank, kind):
        return (folder / f"{name}-{rank}.{kind}").read_text().splitlines()

    for rank in range(RANKS):
        recorded, plain = (lines(name, rank, "losses") for name in ("recorded", "plain"))
        equal = sum(one == other for one, other in zip(recorded, plain, strict=False))
        yield equal == rounds, f"rank {rank}: {equal} of {rounds} losses are bit-identical"
        samples = [
            list(map(json.loads, lines(name, rank, "usage"))) for name in ("recorded", "plain")
        ]
        for key, allowed in ALLOWED_GROWTH.items():
            ours, theirs = (growth(one, key) for one in samples)
            holds = ours - max(theirs, 0) <= allowed
            yield holds, f"rank {rank}: {key} grew by {ours}, and by {theirs} unrecorded"
    for key, allowed in ALLOWED_IN_WATCHER.items():
        grown = growth(watcher_samples, key)
        yield grown <= allowed, f"watcher: {key} grew by {grown}"
    run = rankscope.load(folder / "dumps")
    steps = [rank.process.step for rank in run]
    yield steps == [rounds] * RANKS, f"the dumps count {steps} steps"
    findings = rankscope.analyze(run)
    # Whether a rank straggles is up to the machine.
    alarms = [one.summary for one in findings if one.severity != "info" and one.kind != "straggler"]
    alarms += [path.name for path in (folder / "dumps").glob("verdict-*")]  # the watcher's
    alarms += [gap.text for gap in run.gaps if "turned itself off" in gap.text]
    yield not alarms, f"false alarms and sources that gave up: {alarms}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=30, help="the least time (default: 30)")
    parser.add_argument(
        "--entries", type=int, default=1000, help="the least rounds (default: 1000)"
    )
    parser.add_argument("--folder", type=Path, help="an empty one, to keep the dumps and samples")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        began = time.monotonic()
        rounds, watcher_samples = run_jobs(folder, arguments.minutes, arguments.entries)
        print(f"{rounds} rounds in {(time.monotonic() - began) / 60:.1f} minutes")
        results = list(checks(folder, rounds, watcher_samples))
    for holds, figures in results:
        print("ok  " if holds else "FAIL", figures)
    return 0 if all(holds for holds, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
