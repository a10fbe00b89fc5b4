"""What recording operators costs, beside torch.profiler."""

import contextlib
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator

import psutil
import torch
from measuring import (
    added_time,
    interleave,
    paired_ratio,
    pin_to_one_core,
    report,
    report_ratio,
    step_seconds,
)
from workloads import transformer_step

import rankscope
from rankscope import _native

Step = Callable[[], None]
RING_RECORDS = 1 << 17


def cost_per_operator(folder: str) -> None:
    """Small operators without autograd, so that little else takes time."""
    numbers, calls = torch.ones(4), 2000

    class Small(torch.nn.Module):
        def forward(self) -> None:
            for _ in range(calls // 2):
                numbers.neg_()
                numbers.view(2, 2)

    compare_with_torch_profiler(folder, "small operators", Small(), calls)


@contextlib.contextmanager
def empty_callbacks(folder: str) -> Iterator[None]:
    """The floor: torch calls back for each operator, and our callback returns at once."""
    with rankscope.profile(folder, detail="always"):
        _native.operators.mute_this_thread(True)
        yield
        _native.operators.mute_this_thread(False)


def compare_with_torch_profiler(folder: str, what: str, step: Step, operators: int) -> None:
    def under(context: Callable[[], contextlib.AbstractContextManager[object]]) -> float:
        with context():
            return step_seconds(step, 5)

    # The ring's first lap also pays for its pages, once in a job.
    with rankscope.profile(folder, detail="always"):
        step_seconds(step, RING_RECORDS // operators)
    times = interleave(
        60,
        plain=lambda: under(contextlib.nullcontext),
        off=lambda: under(lambda: rankscope.profile(folder, detail="off")),
        empty=lambda: under(lambda: empty_callbacks(folder)),
        ours=lambda: under(lambda: rankscope.profile(folder, detail="always")),
        theirs=lambda: under(torch.profiler.profile),
        their_shapes=lambda: under(lambda: torch.profiler.profile(record_shapes=True)),
    )
    plain = times.pop("plain")
    added = {name: added_time(seconds, plain) for name, seconds in times.items()}
    each = {name: statistics.median(added[name]) / operators * 1e9 for name in added}
    report(
        f"{what}: ns each, off / empty / always / theirs / shapes",
        " / ".join(f"{time:.0f}" for time in each.values()),
    )
    ratio = paired_ratio(added["ours"], added["theirs"])
    report_ratio(f'{what}: time added by "always" against theirs', ratio, 0.5)
    ratio = paired_ratio(added["ours"], added["their_shapes"])
    report_ratio(f"{what}: the same, where they record shapes too", ratio, None)


def operators_in(step: Step, folder: str) -> int:
    with rankscope.profile(folder, detail="always"):
        step()
    return len(rankscope.load(folder).ranks[0].operators)


def memory_growth(folder: str) -> None:
    """Apart from the dump's own pages, whose number is fixed."""
    model, batch = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def private_bytes_after(steps: int) -> int:
        for _ in range(steps):
            model(batch).sum().backward()
            optimizer.step()
        memory = psutil.Process().memory_info()
        return int(memory.rss - memory.shared)

    def growth(steps: int) -> float:
        early = private_bytes_after(100)
        return (private_bytes_after(steps - 100) - early) / 2**20

    with rankscope.profile(folder, detail="always"):
        ours = growth(10_000)
    report("memory from step 100 to 10,000", f"{ours:+.2f} MiB", "the same", ours < 1)
    with torch.profiler.profile():
        report("  torch.profiler, from step 100 to 1,000", f"{growth(1000):+.2f} MiB")


def main() -> None:
    pin_to_one_core()
    os.environ["RANKSCOPE_DISABLE"] = "watcher"  # another process, which each round would start
    os.environ["KINETO_LOG_LEVEL"] = "6"  # it would print two lines a round
    with tempfile.TemporaryDirectory() as folder:
        memory_growth(f"{folder}/memory")
        short = transformer_step(0.004)
        cost_per_operator(f"{folder}/always")
        operators = operators_in(short, f"{folder}/count")
        compare_with_torch_profiler(f"{folder}/always", "transformer", short, operators)


if __name__ == "__main__":
    main()
