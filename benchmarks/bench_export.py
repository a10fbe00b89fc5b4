"""Export, against torch.profiler's `export_chrome_trace` on the same events."""

import os
import statistics
import tempfile
from pathlib import Path

import torch
from measuring import interleave, paired_ratio, report, report_ratio, timed

import rankscope
from rankscope_profiler.export import export

STEPS = 100


def profiled_training():
    layers = [layer for _ in range(12) for layer in (torch.nn.Linear(16, 16), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with torch.profiler.profile() as profiler:
        for _ in range(STEPS):
            model(torch.ones(4, 16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return profiler


def main(folder):
    os.environ["KINETO_LOG_LEVEL"] = "6"  # it would print two lines a round
    theirs = folder / "torch.json"

    def torch_export():
        profiler = profiled_training()  # each can be exported only once
        return timed(lambda: profiler.export_chrome_trace(str(theirs)))

    torch_export()
    run = rankscope.load(theirs)
    count = export(run, folder / "ours.pftrace").events
    times = interleave(
        5,
        torch=torch_export,
        pftrace=lambda: timed(lambda: export(run, folder / "ours.pftrace")),
        json=lambda: timed(lambda: export(run, folder / "ours.json")),
    )
    for name, seconds in times.items():
        each = statistics.median(seconds) / count * 1e6
        report(f"{name}: time for each of {count:,} events", f"{each:.2f} us")
    for name in ("pftrace", "json"):
        ratio = paired_ratio(times[name], times["torch"])
        report_ratio(f"{name}: time against export_chrome_trace", ratio, 1)
    share = (folder / "ours.pftrace").stat().st_size / theirs.stat().st_size
    report("pftrace: size against export_chrome_trace", f"{share:.3f}x", "<= 0.2x", share <= 0.2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
