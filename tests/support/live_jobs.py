"""Jobs that a test talks to while they run."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil

from support.jobs import JOB_LIMIT_S, job_environment, under_run, write_script

# With these a process is recorded from its start, and need not spend seconds importing torch.
AS_RANK = {"RANK": "0", "WORLD_SIZE": "1"}


@contextlib.contextmanager
def live_job(folder, source, *, run=None, env=None):
    """`python job.py` in a process group of its own, under `rankscope run` if `run` has options."""
    command = [sys.executable, str(write_script(folder, source))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command if run is None else under_run(command, *run),
        cwd=folder,
        env=job_environment(**(env or {})),
        text=True,
        bufsize=1,
        start_new_session=True,
        **pipes,
    ) as job:
        try:
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def ask(job, line=""):
    print(line, file=job.stdin, flush=True)
    return job.stdout.readline().strip()


def until(condition):
    deadline = time.monotonic() + JOB_LIMIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def watchers_of(dumps):
    """The detached ones."""
    everyone = psutil.process_iter(["cmdline"])
    return [one for one in everyone if str(dumps) in (one.info["cmdline"] or ())]
