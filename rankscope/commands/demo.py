"""Run a small real job with a fault in it, and show the verdict.

examples:
  rankscope demo
  rankscope demo -o demo

exit status: 0 if the fault was found
"""

import argparse
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path

import rankscope
from rankscope.core.capture.settings import Settings
from rankscope.core.errors import UsageError
from rankscope.core.model.finding import Kind
from rankscope.launch.supervisor import Policy, supervise

_HANG_AFTER_S = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        help="the folder for the job and its dumps (default: a new temporary one)",
    )


def execute(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise UsageError("the demo trains a small model, and needs torch: pip install torch")
    folder = Path(arguments.output or tempfile.mkdtemp(prefix="rankscope-demo-"))
    # A copy, because a verdict names the user's own files and skips installed packages.
    script = folder / "demo_train.py"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(rankscope.__file__).with_name("demo_job.py"), script)
    except OSError as error:
        raise UsageError(f"{folder}: cannot write the demo there: {error.strerror}") from error
    settings = Settings(str(folder / "dumps"), hang_after=_HANG_AFTER_S)
    print(
        "Training on four ranks. One has a bug that would hang the job for 30 minutes.\n"
        f"$ rankscope run --hang-after {_HANG_AFTER_S:g} --abort-on-hang -- python {script}\n",
        flush=True,
    )
    supervise(
        [sys.executable, str(script)], settings, Policy(abort_on_hang=True, stream=sys.stdout)
    )
    findings = rankscope.analyze(rankscope.load(settings.output))
    return 0 if any(finding.kind == Kind.MISMATCH for finding in findings) else 1
