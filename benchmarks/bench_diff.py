"""How often `diff` reports a change between runs of the same code, and that it finds a real one."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from measuring import report
from workloads import transformer_step

import rankscope

DIFFS, STEPS, STEP_SECONDS = 20, 60, 0.012


def record(folder: str, step: Callable[[], None], pause: float = 0) -> Any:
    def train() -> None:
        with rankscope.profile(folder):
            for _ in range(STEPS):
                step()
                time.sleep(pause)

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    process.join()
    return rankscope.load(folder)


def changes(comparison: dict[str, Any]) -> list[str]:
    """Every row that is called slower or faster, in any table."""
    rows = [comparison["time"]]
    for section in comparison.values():
        if isinstance(section, list):
            rows += [row for row in section if isinstance(row, dict)]
    return [row["name"] for row in rows if row.get("verdict") in ("slower", "faster")]


def main() -> None:
    os.environ["RANKSCOPE_DISABLE"] = "watcher"
    step = transformer_step(STEP_SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        runs = [record(f"{folder}/{number}", step) for number in range(DIFFS + 1)]
        alarms = sum(bool(changes(rankscope.diff(*pair))) for pair in pairwise(runs))
        report(
            f"of {DIFFS} diffs of the same code, those with a change", alarms, "<= 1", alarms <= 1
        )
        slower = record(f"{folder}/slower", step, STEP_SECONDS / 2)
        noticed = sum(bool(changes(rankscope.diff(run, slower))) for run in runs[:DIFFS])
        report(
            f"of {DIFFS} diffs with {STEP_SECONDS * 500:.0f} ms added, those with a change", noticed
        )


if __name__ == "__main__":
    main()
