"""Runs the job, and gives the verdict at its end."""

import dataclasses
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankscope.core.capture.settings import Settings
from rankscope.core.errors import RankscopeError, UsageError
from rankscope.core.reading import ReadOptions
from rankscope.launch.job import Job, require_linux
from rankscope.loading import load_run
from rankscope.report import print_verdict
from rankscope.verdict import find_all


@dataclass(frozen=True)
class Policy:
    abort_on_hang: bool = False
    on_hang: str | None = None
    keep: int | None = None


def supervise(command: Sequence[str], settings: Settings, policy: Policy) -> int:
    require_linux()
    _check_writable(Path(settings.output))
    job = Job(command, dataclasses.replace(settings, output=os.path.abspath(settings.output)))
    while (status := job.wait(0.2)) is None:
        job.reap_orphans(())
    try:
        run = load_run([settings.output], ReadOptions())
        print_verdict(run, find_all(run), sys.stderr)
    except RankscopeError as error:
        print(f"rankscope: {error}", file=sys.stderr)
    return status


def _check_writable(output: Path) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise UsageError(f"{output}: cannot write dumps there: {error.strerror}") from error
