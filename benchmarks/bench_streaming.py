"""The memory that `export`, `summary` and the TUI need for 1,024 ranks whose rings are full.

python benchmarks/bench_streaming.py [RANKS] [export] [summary] [tui] [whole]

`whole` exports every event, which takes minutes.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from bench_tui import SCREENS, Terminal, costs_of
from measuring import process_cost, report

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.large_jobs import write_job

RANKSCOPE = [sys.executable, "-m", "rankscope"]
MOST_BYTES = 2e9


def report_peak(what, processor_seconds, peak_bytes):
    figure = f"{processor_seconds:.1f} processor s, {peak_bytes / 1e6:.0f} MB"
    report(what, figure, "< 2 GB", peak_bytes < MOST_BYTES)


def measure(what, *words):
    cost = process_cost([*RANKSCOPE, *words], ok=[0])
    report_peak(what, cost.processor_seconds, cost.peak_bytes)


def export(what, job, *options):
    trace = job.parent / "trace.pftrace"
    measure(what, "export", job, "-o", trace, *options)
    report("  its size", f"{trace.stat().st_size / 1e6:.0f} MB")


def every_screen(what, job):
    with contextlib.closing(Terminal([*RANKSCOPE, "tui", job])) as terminal:
        terminal.wait_for_verdict(b"STALL")
        for opening, _ in SCREENS.values():
            costs_of(opening, [terminal])
        report_peak(what, terminal.cpu_seconds(), terminal.peak_bytes())


def main(words):
    world = int(words.pop(0)) if words and words[0].isdecimal() else 1024
    parts = words or ["export", "summary", "tui"]
    with tempfile.TemporaryDirectory() as scratch:
        job = write_job(Path(scratch, "job"), world, "stall")
        if "export" in parts:
            export(f"export of {world:,} ranks", job)
        if "whole" in parts:
            export(f"export of every event of {world:,} ranks", job, "--ranks", f"0-{world - 1}")
        if "summary" in parts:
            measure(f"summary of {world:,} ranks", "summary", job)
        if "tui" in parts:
            every_screen(f"every screen of the TUI on {world:,} ranks", job)


if __name__ == "__main__":
    main(sys.argv[1:])
