"""Jobs that a test talks to while they run."""

import sys
import time

import psutil

from support.jobs import JOB_LIMIT_S, started, under_run, write_script

# With these a process is recorded from its start, and need not spend seconds importing torch.
AS_RANK = {"RANK": "0", "WORLD_SIZE": "1"}


def live_job(folder, source, *, run=None, env=None, fresh=False):
    """`python job.py` in a process group of its own, under `rankscope run` if `run` has options."""
    command = [sys.executable, write_script(folder, source)]
    if run is not None:
        command = under_run(command, *run)
    return started(command, folder, env, fresh=fresh)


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
    return [process for process in everyone if str(dumps) in (process.info["cmdline"] or ())]
