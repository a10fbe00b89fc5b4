"""`rankscope analyze` against torchfrtrace on Flight Recorder dumps, as whole processes."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import Cost, process_cost, report

MAKE_DUMPS = Path(__file__).resolve().parents[2] / "shared" / "tools" / "make_fr_dumps.py"
ENTRIES = 2000
ROUNDS = 3
VERDICT = b"Not all ranks joining collective"


def make_dumps(ranks: int, scratch: Path) -> Path:
    folder = scratch / f"ranks{ranks}"
    if not folder.exists():
        command = [sys.executable, MAKE_DUMPS, str(ranks), str(ENTRIES), folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder


def torchfrtrace_cost(folder: Path) -> Cost:
    """Up to its verdict. It goes on for a while after that, which is not counted."""
    start = time.perf_counter()
    child = subprocess.Popen(
        ["torchfrtrace", folder, "--prefix", "rank_"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONUNBUFFERED": "1"},
    )
    answered = any(VERDICT in line for line in child.stdout)
    seconds = time.perf_counter() - start
    os.kill(child.pid, signal.SIGKILL)  # `child.kill` may reap it, and then `wait4` fails
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if not answered:
        sys.exit("torchfrtrace printed no verdict")
    return Cost(seconds, usage.ru_maxrss * 1024)


def check_verdict(folder: Path, ranks: int) -> None:
    reply = subprocess.run(["rankscope", "analyze", folder, "--json"], capture_output=True)
    culprits = [rank for one in json.loads(reply.stdout)["findings"] for rank in one["culprits"]]
    if culprits != [ranks // 2 + 3]:
        sys.exit(f"wrong verdict on {ranks} ranks: {culprits}")


def median_cost(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def analyze_cost(folder: Path) -> Cost:
    return process_cost(["rankscope", "analyze", folder])


def against_torchfrtrace(scratch: Path) -> None:
    folder = make_dumps(256, scratch)
    check_verdict(folder, 256)
    before = [analyze_cost(folder) for _ in range(ROUNDS)]
    theirs = torchfrtrace_cost(folder)
    ours = median_cost(before + [analyze_cost(folder) for _ in range(ROUNDS)])
    report("torchfrtrace, 256 ranks", theirs)
    report("analyze, 256 ranks", ours)
    sooner, share = theirs.seconds / ours.seconds, ours.peak_bytes / theirs.peak_bytes
    report("sooner than torchfrtrace", f"{sooner:.1f}x", ">= 20x", sooner >= 20)
    report("share of its memory", f"{share:.3f}", "<= 0.25", share <= 0.25)


def at_scale(scratch: Path) -> None:
    folders = make_dumps(256, scratch), make_dumps(2560, scratch)
    check_verdict(folders[1], 2560)
    rounds = [[analyze_cost(folder) for folder in folders] for _ in range(ROUNDS)]
    small, large = map(median_cost, zip(*rounds, strict=True))
    report("analyze, 2,560 ranks", large)
    for what, index in (("time", 0), ("memory", 1)):
        growth = large[index] / small[index]
        report(f"{what} for ten times the ranks", f"{growth:.1f}x", "<= 12x", growth <= 12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="make or reuse the dumps here")
    parser.add_argument("--only", choices=["torchfrtrace", "scale"])
    arguments = parser.parse_args()
    if not MAKE_DUMPS.exists():
        print("skipped: ../shared/tools/make_fr_dumps.py is absent")
        return
    # An installed package has its bytecode, as torch has here. The first run writes ours.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        for name, measure in (("torchfrtrace", against_torchfrtrace), ("scale", at_scale)):
            if arguments.only in (None, name):
                measure(arguments.keep or Path(scratch))


if __name__ == "__main__":
    main()
