"""Reading logs: one long one, and many short ones. `--against PYTHON` compares another install."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measuring import interleave, paired_ratio, report, report_ratio

ROUNDS = 3
# In processor time, and with the imports that reading needs.
TIMER = """
import sys, time, rankscope
start = time.process_time()
rankscope.analyze(rankscope.load(sys.argv[1]))
print(time.process_time() - start)
"""
STEP = "2025-05-06 07:00:00,100 INFO step {0}/999999 | loss: 2.{0} | grad norm: 0.91 | lr 1.5e-04\n"
BAR = "\r 41%|████▏     | {0}/999999 [10:00<14:00,  1.62s/it]{{'loss': 0.{0}, 'epoch': 0.1}}\n"
TIMEOUT = (
    "[rank{0}]:[E506 07:20:31.105082348 ProcessGroupNCCL.cpp:757] [Rank {0}] Watchdog caught "
    "collective operation timeout: WorkNCCL(SeqNum=812, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, "
    "Timeout(ms)=600000) ran for 600017 milliseconds before timing out.\n"
)
TRACEBACK = (
    "[rank{0}]: Traceback (most recent call last):\n"
    + '[rank{0}]:   File "/srv/train.py", line 64, in main\n[rank{0}]:     work(batch)\n' * 20
    + "[rank{0}]: KeyError: 'label'\n"
)


def lines(form: str, count: int) -> str:
    return "".join(map(form.format, range(count)))


def write_logs(scratch: Path) -> dict[str, Path]:
    texts = {
        "40 MB of steps": lines(STEP, 430_000) + lines(TIMEOUT, 8),
        "20 MB of progress bars": lines(BAR, 200_000) + lines(TRACEBACK, 1),
        "tracebacks of 500 ranks": lines(TRACEBACK, 500),
        "a short log": lines(STEP, 300) + lines(TRACEBACK, 1),
    }
    paths = {name: scratch / f"{index}.log" for index, name in enumerate(texts)}
    for name, text in texts.items():
        paths[name].write_text(text)
    for count in (300, 3000):
        folder = paths[f"{count:,} logs"] = scratch / str(count)
        folder.mkdir()
        for rank in range(count):
            (folder / f"rank_{rank}.log").write_text(lines(STEP, 5) + TIMEOUT.format(rank))
    return paths


def timer(python: str, path: Path) -> Callable[[], float]:
    return lambda: float(subprocess.check_output([python, "-c", TIMER, path], cwd=path.parent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="PYTHON")
    other = parser.parse_args().against
    pythons = {"ours": sys.executable, **({"other": other} if other else {})}
    medians = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, path in write_logs(Path(scratch)).items():
            times = interleave(
                ROUNDS, **{key: timer(python, path) for key, python in pythons.items()}
            )
            medians[name] = statistics.median(times["ours"])
            report(name, f"{medians[name]:.2f} s")
            if other:
                report_ratio(
                    "  against the other", paired_ratio(times["ours"], times["other"]), 1.0
                )
    growth = medians["3,000 logs"] / medians["300 logs"]
    report("time for ten times the logs", f"{growth:.1f}x", "<= 12x", growth <= 12)


if __name__ == "__main__":
    main()
