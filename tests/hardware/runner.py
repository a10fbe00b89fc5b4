"""Runs the checks that need a GPU, and leaves a table of results and the dumps in one folder.

Each part ends within ten minutes. A check that fails, or is not reached, stops no other.
"""

import argparse
import fnmatch
import os
import shutil
import sys
import tarfile
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from hardware import default_checks, request_checks, verdict_checks
from hardware.recording import ROOT, Stage

PARTS = {
    "defaults": default_checks.CHECKS,
    "verdicts": verdict_checks.HANGS_AND_HEALTHY_JOBS,
    "requests": [*request_checks.CHECKS, *verdict_checks.STRAGGLERS],
}
"""The most telling first."""
PART_LIMIT_S = 550
CHECK_LIMIT_S = 180
REHEARSAL_LIMIT_S = 900


class Result(NamedTuple):
    check: str
    state: str
    seconds: float
    detail: str


def run_check(check, stage):
    began = time.monotonic()
    try:
        state, detail = "ok", check.run(stage) or ""
    except Exception as error:
        (stage.folder / "failure.txt").write_text(traceback.format_exc())
        # The job and the judgement have run, and only a GPU can give what that asks for.
        is_expected = stage.is_rehearsal and check.needs_gpu and type(error) is AssertionError
        state = "ran" if is_expected else "FAILED"
        last_line = traceback.extract_tb(error.__traceback__)[-1].line
        detail = f"{type(error).__name__}: {str(error) or last_line}"
    return Result(check.name, state, time.monotonic() - began, detail)


def run_part(part, checks, results_folder, deadline, is_rehearsal):
    """The table is written after each check, so that a part that is killed still has one."""
    results = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4) as packers:
        packed = []
        for check in checks:
            folder = Path(scratch, check.name)
            folder.mkdir()
            left = min(CHECK_LIMIT_S, deadline - time.time())
            if is_rehearsal or left > 10:
                limit = REHEARSAL_LIMIT_S if is_rehearsal else left
                result = run_check(check, Stage(folder, limit, is_rehearsal))
            else:
                result = Result(check.name, "FAILED", 0, "not run: the part's time was used up")
            results.append(result)
            print("{:36}{:7}{:5.0f} s  {:.600}".format(*result))
            write_table(results_folder / f"{part}.md", results, is_rehearsal)
            packed.append(packers.submit(pack, folder))
        with tarfile.open(results_folder / f"{part}.tar", "w") as archive:
            for future in packed:
                archive.add(future.result(), future.result().name)
    return results


def pack(folder):
    archive = folder.with_suffix(".tar.gz")
    with tarfile.open(archive, "w:gz", compresslevel=6) as contents:
        contents.add(folder, folder.name)
    shutil.rmtree(folder)
    return archive


def write_table(path, results, is_rehearsal):
    lines = [describe_machine(is_rehearsal), "", "| Check | Result | Seconds | Detail |"]
    lines.append("|---|---|---|---|")
    for check, state, seconds, detail in results:
        one_line = " ".join(detail.replace("|", "/").split())[:1500]
        lines.append(f"| {check} | {state} | {seconds:.0f} | {one_line} |")
    path.write_text("\n".join(lines) + "\n")


def describe_machine(is_rehearsal):
    gpus = "A rehearsal without a GPU"
    if not is_rehearsal:
        gpus = os.popen("nvidia-smi --query-gpu=name,driver_version --format=csv,noheader").read()
    return f"{' '.join(gpus.split())}; torch {metadata.version('torch')}; {sys.version.split()[0]}"


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--only", action="append", metavar="GLOB", help="only these checks")
    parser.add_argument("--results", type=Path, default="build/hardware/results")
    parser.add_argument("--rehearse", action="store_true", help="on the emulator and stand-ins")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    arguments.results = ROOT / arguments.results
    arguments.results.mkdir(parents=True, exist_ok=True)
    began = float(os.environ.get("HARDWARE_RUN_BEGAN") or time.time())  # before the build
    results = []
    for part in arguments.parts or PARTS:
        checks = [
            check
            for check in PARTS[part]
            if any(fnmatch.fnmatch(check.name, glob) for glob in arguments.only or ["*"])
        ]
        if checks:
            deadline = began + PART_LIMIT_S
            results += run_part(part, checks, arguments.results, deadline, arguments.rehearse)
        began = time.time()
    failed = sum(result.state == "FAILED" for result in results)
    print(f"{failed} of {len(results)} checks failed. The results are in {arguments.results}")
    return int(failed > 0 or not results)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
