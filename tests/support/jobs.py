"""Runs real jobs over loopback.

`import torch` costs seconds, so a script that mentions torch is forked from a process that has
imported torch and Dynamo. Pass `fresh=True` for a new interpreter: where the test is about imports,
start-up or libtorch's destructors, or reads the job's command line or environment from /proc.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import rankscope
from support.forked_process import ForkedProcess, can_fork

JOB_LIMIT_S = 600

RANKS_SCRIPT = """
import importlib.util, os, sys
import torch, torch.distributed as dist, torch.multiprocessing as mp, torch._dynamo

def start(rank, world_size, path):
    # The ranks share a pipe. Under PYTHONUNBUFFERED, `print` would write word by word.
    sys.stdout.reconfigure(line_buffering=True, write_through=False)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    specification = importlib.util.spec_from_file_location("job", path)
    job = sys.modules["job"] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(job)
    if getattr(job, "INITIALISE", True):
        store = f"file://{os.getcwd()}/store"
        dist.init_process_group("gloo", store, rank=rank, world_size=world_size)
    job.main(rank, world_size)
    if dist.is_initialized():
        dist.destroy_process_group()

mp.start_processes(start, (int(sys.argv[1]), sys.argv[2]), int(sys.argv[1]), start_method="fork")
"""


class Job(NamedTuple):
    status: int
    stdout: str
    stderr: str
    script: Path
    dumps: Path

    def load(self):
        return rankscope.load(self.dumps)

    def findings(self, *severities):
        """Errors and warnings, unless other severities are named."""
        wanted = severities or ("error", "warning")
        findings = rankscope.analyze(self.load())
        return [finding for finding in findings if finding.severity in wanted]

    def line(self, marker):
        """The number of the script's line that holds this text."""
        lines = self.script.read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if marker in line)


def job_environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if "RANKSCOPE" not in name}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # or every job compiles rankscope anew
    return {**inherited, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **extra}


def write_script(folder, source, name="job.py"):
    script = Path(folder, name)
    script.write_text(textwrap.dedent(source))
    return script


def under_run(command, *options):
    return [sys.executable, "-m", "rankscope", "run", "-o", "dumps", *options, "--", *command]


@contextlib.contextmanager
def started(command, folder, env=None, *, fresh=False):
    """The command's process, with three text pipes, in a process group of its own."""
    command = [str(word) for word in command]
    environment = job_environment(**(env or {}))
    forks = not fresh and can_fork(command, folder, environment)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    start = ForkedProcess if forks else subprocess.Popen
    with start(
        command, cwd=folder, env=environment, text=True, bufsize=1, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(command, script, env=None, *, fresh=False):
    with started(command, script.parent, env, fresh=fresh) as process:
        stdout, stderr = process.communicate(timeout=JOB_LIMIT_S)
    stdout = re.sub(r"(?m)^\[Gloo\] Rank .*\n", "", stdout)  # torch 2.9 prints these
    return Job(process.returncode, stdout, stderr, script, script.parent / "dumps")


def run_script(folder, source, *, env=None, fresh=False):
    """Plain `python job.py`, for a script that calls `rankscope.profile("dumps")` itself."""
    script = write_script(folder, source)
    return finish([sys.executable, script], script, env, fresh=fresh)


def record_script(folder, source, *options, env=None, fresh=False):
    """`rankscope run OPTIONS -- python job.py`"""
    script = write_script(folder, source)
    return finish(under_run([sys.executable, script], *options), script, env, fresh=fresh)


def record_ranks(folder, source, *options, ranks=2, env=None, fresh=False):
    """Records `main(rank, world_size)` of the source on gloo ranks.

    They are forked after one `import torch`, so four cost little more than one. The script may set
    `INITIALISE = False` to call `init_process_group` itself.
    """
    script = write_script(folder, source)
    launcher = write_script(folder, RANKS_SCRIPT, "launcher.py")
    command = under_run([sys.executable, launcher, ranks, script], *options)
    return finish(command, script, env, fresh=fresh)
