"""What recording operators costs, beside torch.profiler."""

import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import psutil
import torch
from measuring import Ratio, interleave, paired_ratio, pin_to_one_core, report
from workloads import transformer_step

import rankscope

Step = Callable[[], None]
FIRST_DETAILED_STEPS = 10
SAMPLING_PERIOD = 53


def repeat(step: Step, count: int) -> float:
    """The processor time of all our threads, which other processes on the machine hardly change."""
    marks = [time.process_time()]
    for _ in range(count):
        step()
        marks.append(time.process_time())
    return statistics.median(after - before for before, after in itertools.pairwise(marks))


def cost_per_operator(folder: str) -> None:
    """Small operators without autograd, so that little else takes time."""
    numbers, calls = torch.ones(4), 2000

    class Small(torch.nn.Module):
        def forward(self) -> None:
            for _ in range(calls // 2):
                numbers.neg_()
                numbers.view(2, 2)

    compare_with_torch_profiler(folder, "small operators", Small(), calls)


def compare_with_torch_profiler(folder: str, what: str, step: Step, operators: int) -> None:
    def under(context: Callable[[], contextlib.AbstractContextManager[object]]) -> float:
        with context():
            step()
            return repeat(step, 3)

    times = interleave(
        15,
        plain=lambda: under(contextlib.nullcontext),
        off=lambda: under(lambda: rankscope.profile(folder, detail="off")),
        ours=lambda: under(lambda: rankscope.profile(folder, detail="always")),
        theirs=lambda: under(torch.profiler.profile),
    )
    added = {
        name: [one - plain for one, plain in zip(times[name], times["plain"], strict=True)]
        for name in ("off", "ours", "theirs")
    }
    each = {name: statistics.median(added[name]) / operators * 1e9 for name in added}
    report(
        f"{what}: ns per operator, off / always / torch.profiler",
        " / ".join(f"{one:.0f}" for one in each.values()),
    )
    ratio = paired_ratio(added["ours"], added["theirs"])
    report(f'{what}: time added by "always" against theirs', ratio, "<= 0.5x", ratio.value <= 0.5)


def operators_in(step: Step, folder: str) -> int:
    with rankscope.profile(folder, detail="always"):
        step()
    return len(rankscope.load(folder).ranks[0].operators)


@contextlib.contextmanager
def at_step(folder: str, number: int) -> Iterator[None]:
    """A default recording that is past its first steps, which are all detailed."""
    with rankscope.profile(folder) as recording:
        for _ in range(FIRST_DETAILED_STEPS):
            recording.step()
        recording.step(number)
        yield


def default_overhead(folder: str, step: Step, label: str, target: float, rounds: int) -> None:
    """A period's ordinary steps and its one sampled step are timed apart, then weighted."""

    def recorded(number: int) -> float:
        with at_step(folder, number):
            step()
            return repeat(step, 3)

    def plain() -> float:
        step()
        return repeat(step, 3)

    times = interleave(
        rounds, plain=plain, ordinary=lambda: recorded(1), sampled=lambda: recorded(SAMPLING_PERIOD)
    )
    ordinary, sampled = (
        paired_ratio(times[one], times["plain"]) for one in ("ordinary", "sampled")
    )
    share = 1 / SAMPLING_PERIOD
    ratio = Ratio(*(a * (1 - share) + b * share for a, b in zip(ordinary, sampled, strict=True)))
    what = f"default on {label} steps ({statistics.median(times['plain']) * 1e3:.1f} ms here)"
    report(what, ratio, f"<= {target}x", ratio.value <= target)
    report("  of which a sampled step", sampled)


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
    with tempfile.TemporaryDirectory() as folder:
        memory_growth(f"{folder}/memory")
        short = transformer_step(0.004)
        default_overhead(f"{folder}/default", short, "4 ms", 1.02, 80)
        default_overhead(f"{folder}/default", transformer_step(0.040), "40 ms", 1.01, 20)
        cost_per_operator(f"{folder}/always")
        operators = operators_in(short, f"{folder}/count")
        compare_with_torch_profiler(f"{folder}/always", "transformer", short, operators)


if __name__ == "__main__":
    main()
