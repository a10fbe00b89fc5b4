"""Starts one job of the hardware run, and gives its judge what it left."""

import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from support.gpu_standins import standin_environment
from support.jobs import job_environment, started, under_run
from support.samples import ROOT

import rankscope

JOBS = Path(__file__).with_name("jobs")
LAUNCHER = JOBS / "launch.py"
_SEARCH_PATH = (JOBS, ROOT / "tests/accelerator/emulator", ROOT / "tests")


class JobFailed(Exception):
    """Unlike a judgement that fails, this is never excused in a rehearsal."""


@dataclass
class Stage:
    folder: Path
    limit_s: float
    is_rehearsal: bool

    def environment(self, **extra):
        paths = [*map(str, _SEARCH_PATH), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {"PYTHONPATH": os.pathsep.join(paths), **extra}
        if self.is_rehearsal:
            return standin_environment(ACCELERATOR="emulated", **variables)
        # The watchdog would wait a minute for torch's own dump, before it aborts.
        quick_abort = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250"}
        return {"ACCELERATOR": "cuda", "NCCL_DEBUG": "WARN", **quick_abort, **variables}

    @contextlib.contextmanager
    def start(self, command, **variables):
        """Its whole tree of processes ends with the context, or it would keep the GPU busy."""
        environment = self.environment(**variables)
        with started(command, self.folder, environment, fresh=not self.is_rehearsal) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        with contextlib.suppress(psutil.Error):
                            child.kill()

    def run(self, command, **variables):
        """The exit status. The output goes to the folder, also that of a job that never ends."""
        log = self.folder / "output.log"
        with self.start(command, **variables) as process:
            try:
                log.write_text("".join(process.communicate(timeout=self.limit_s)))
            except subprocess.TimeoutExpired as late:
                log.write_text(_as_text(late.stdout) + _as_text(late.stderr))
                raise JobFailed(f"still running after {self.limit_s:.0f} s") from None
        return process.returncode

    def rankscope(self, *words):
        command = [sys.executable, "-m", "rankscope", *words]
        environment = job_environment(**self.environment())
        options = {"cwd": self.folder, "env": environment, "timeout": self.limit_s}
        return subprocess.run(command, capture_output=True, text=True, **options)


def _as_text(output):
    return output.decode(errors="replace") if isinstance(output, bytes) else output or ""


class Outcome:
    def __init__(self, stage, script):
        self.stage, self.script = stage, script

    @functools.cached_property
    def run(self):
        return self.load("dumps")

    def load(self, folder):
        run = rankscope.load(self.stage.folder / folder)
        if broken := [gap.text for gap in run.gaps if "turned itself off" in gap.text]:
            raise JobFailed(broken[0])
        return run

    @functools.cached_property
    def findings(self):
        return [finding for finding in rankscope.analyze(self.run) if finding.severity != "info"]

    @functools.cached_property
    def facts(self):
        """What rank 0 gave to `gpu.report`."""
        return json.loads((self.stage.folder / "facts.json").read_text())

    def lines(self, marker):
        numbered = enumerate(self.script.read_text().splitlines(), 1)
        return {number for number, line in numbered if line.endswith(marker)}

    def expect(self, kind, culprits=(), *, marker=None, step=None, says=""):
        """The first finding. With the kind "healthy", there must be none."""
        summaries = [finding.summary for finding in self.findings]
        if kind == "healthy":
            assert not summaries, summaries
            return None
        assert summaries, "there is no finding"
        first = self.findings[0]
        blamed = {rank for finding in self.findings for rank in finding.culprits}
        assert (first.kind, blamed) == (kind, set(culprits)), summaries
        assert re.search(says, first.summary, re.IGNORECASE), first.summary
        assert step is None or (first.step is not None and abs(first.step - step) <= 1), first.step
        if marker:
            named = {location.line for location in first.locations[:3]}
            assert named & self.lines(marker), f"lines {sorted(named)}: {first.summary}"
        return first


@dataclass
class Check:
    """Runs the function of its name in the script, or else the whole script."""

    name: str
    script: Path
    judge: Callable[[Outcome], object]
    """Asserts. What it returns goes into the table."""
    ranks: int = 1
    options: tuple[str, ...] | None = ()
    """Of `rankscope run`. None for a job that records itself."""
    variables: dict[str, str] = field(default_factory=dict)
    must_succeed: bool = True
    uses_torchrun: bool = False
    needs_gpu: bool = False
    """No stand-in can satisfy its judge."""

    def run(self, stage):
        command = [sys.executable, LAUNCHER, self.ranks, self.script, self.name]
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        if self.uses_torchrun:
            place = ["--master-addr", "127.0.0.1", "--master-port", port]
            torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", self.ranks, *place]
            command[1:1] = torchrun
        if self.options is not None:
            command = under_run(command, *self.options)
        status = stage.run(command, MASTER_ADDR="127.0.0.1", MASTER_PORT=port, **self.variables)
        if self.must_succeed and status != 0:
            output = (stage.folder / "output.log").read_text()
            raise JobFailed(f"the job ended with status {status}: {output[-500:]}")
        return self.judge(Outcome(stage, self.script))
