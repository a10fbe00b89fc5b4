"""Runs real jobs over loopback. Each `import torch` costs seconds, so share a job between tests."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import rankscope

JOB_LIMIT_S = 600

RANKS_SCRIPT = """
import importlib.util, os, sys
import torch, torch.distributed as dist, torch.multiprocessing as mp, torch._dynamo

def start(rank, world_size, path):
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
        return [one for one in rankscope.analyze(self.load()) if one.severity in wanted]

    def line(self, marker):
        """The number of the script's line that holds this text."""
        lines = self.script.read_text().splitlines()
        return next(number for number, line in enumerate(lines, 1) if marker in line)


def job_environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if "RANKSCOPE" not in name}
    return {**inherited, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **extra}


def write_script(folder, source, name="job.py"):
    script = Path(folder, name)
    script.write_text(textwrap.dedent(source))
    return script


def under_run(command, *options):
    return [sys.executable, "-m", "rankscope", "run", "-o", "dumps", *options, "--", *command]


def finish(command, script, env=None):
    done = subprocess.run(
        [str(word) for word in command],
        cwd=script.parent,
        env=job_environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=JOB_LIMIT_S,
    )
    stdout = re.sub(r"(?m)^\[Gloo\] Rank .*\n", "", done.stdout)  # torch 2.9 prints these
    return Job(done.returncode, stdout, done.stderr, script, script.parent / "dumps")


def run_script(folder, source, *, env=None):
    """Plain `python job.py`, for a script that calls `rankscope.profile("dumps")` itself."""
    script = write_script(folder, source)
    return finish([sys.executable, script], script, env)


def record_script(folder, source, *options, env=None):
    """`rankscope run OPTIONS -- python job.py`"""
    script = write_script(folder, source)
    return finish(under_run([sys.executable, script], *options), script, env)


def record_ranks(folder, source, *options, ranks=2, env=None):
    """Records `main(rank, world_size)` of the source on gloo ranks.

    They are forked after one `import torch`, so four cost little more than one. The script may set
    `INITIALISE = False` to call `init_process_group` itself.
    """
    script = write_script(folder, source)
    launcher = write_script(folder, RANKS_SCRIPT, "launcher.py")
    return finish(under_run([sys.executable, launcher, ranks, script], *options), script, env)
