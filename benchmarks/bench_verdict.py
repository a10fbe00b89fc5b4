"""`analyze` on many ranks whose rings of collectives are full, against the first release.

python benchmarks/bench_verdict.py [RANKS] [stall] [healthy] [mismatch] [straggler]
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import interleave, paired_ratio, process_cost, report, report_ratio
from released import COMMIT, released_command

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.large_jobs import CULPRIT, write_job

ROUNDS = 3
TARGETS = {
    "stall": (0.2, 0.333),
    "healthy": (1, None),
    "mismatch": (None, None),
    "straggler": (None, None),
}
"""Time and memory, as shares of the release's."""


def verdict(command):
    printed = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=False).stdout
    return [
        [finding[key] for key in ("kind", "culprits", "suspects")]
        for finding in json.loads(printed)["findings"]
        if finding["severity"] != "info"
    ]


def compare(folder, world, kind):
    job = write_job(folder / kind, world, None if kind == "healthy" else kind)
    ours = [sys.executable, "-m", "rankscope", "analyze", job]
    theirs = [released_command(), "analyze", job]
    expected = [] if kind == "healthy" else [[kind, [CULPRIT], []]]
    is_right = verdict(ours) == verdict(theirs) == expected
    report(
        f"{world:,} ranks, {kind}: the verdict, against {COMMIT}", is_right, "the same", is_right
    )
    costs = interleave(ROUNDS, ours=lambda: process_cost(ours), theirs=lambda: process_cost(theirs))
    time_target, memory_target = TARGETS[kind]
    for name, field, unit, scale, target in (
        ("time", "seconds", "s", 1, time_target),
        ("processor time", "processor_seconds", "s", 1, None),
        ("peak memory", "peak_bytes", "MB", 1e6, memory_target),
    ):
        sides = [[getattr(cost, field) / scale for cost in costs[side]] for side in costs]
        figures = " / ".join(f"{statistics.median(side):.1f}" for side in sides)
        report_ratio(f"  {name} ({figures} {unit})", paired_ratio(*sides), target)
    shutil.rmtree(job)


def main(words):
    world = int(words.pop(0)) if words and words[0].isdecimal() else 1024
    with tempfile.TemporaryDirectory() as scratch:
        for kind in words or TARGETS:
            compare(Path(scratch), world, kind)


if __name__ == "__main__":
    main(sys.argv[1:])
