"""The user's command as a child process, which must behave as it would without us."""

import contextlib
import ctypes
import hashlib
import os
import signal
import subprocess
import sys
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import psutil

import rankscope
from rankscope.core.capture import identity
from rankscope.core.capture.settings import Settings
from rankscope.core.errors import UsageError
from rankscope.launch.signals import Signals
from rankscope.watch.monitoring.options import Monitoring

_POLL_S = 0.1
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_SCHEDULER_VARIABLES = ("RANKSCOPE_JOB", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_GRACE_S = 5


class Job:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._unclaimed: set[psutil.Process] = set()
        # Ranks whose launcher dies then become our children, so `abort` still finds them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.signals = Signals()  # first, so that none can end us and leave the job behind
        try:
            # It keeps our process group and descriptors, which a terminal and MPI need.
            self._child = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            self.signals.close()
            raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error

    def wait(self) -> int:
        """Its exit status, or minus the signal that it died of."""
        while True:
            self.signals.pass_on(self._child)
            try:
                return self._child.wait(_POLL_S)
            except subprocess.TimeoutExpired:
                self._reap_orphans()

    def abort(self, spared_sessions: Container[int]) -> None:
        """Ends every process that the command started."""
        for stop in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill):
            family = _descendants_outside(spared_sessions)
            for member in family:
                with contextlib.suppress(psutil.Error):
                    stop(member)
                    member.resume()  # a stopped process acts on SIGTERM only once it runs
            psutil.wait_procs(family, _GRACE_S)

    def _reap_orphans(self) -> None:
        """Collects adopted processes that have ended. Our own are collected by whoever waits."""
        ended = set()
        with contextlib.suppress(ChildProcessError, psutil.Error):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                ended = {
                    child
                    for child in psutil.Process().children()
                    if child.pid != self._child.pid and child.status() == psutil.STATUS_ZOMBIE
                }
            for orphan in ended & self._unclaimed:
                os.waitpid(orphan.pid, os.WNOHANG)
        self._unclaimed = ended


def _descendants_outside(sessions: Container[int]) -> list[psutil.Process]:
    descendants = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(process.pid) not in sessions:
                descendants.append(process)
    return descendants


def recording_environment(
    command: Sequence[str], settings: Settings, run_id: str, monitoring: Monitoring | None = None
) -> dict[str, str]:
    startup = str(Path(rankscope.__file__).with_name("startup"))
    variables = {name: value for name, value in os.environ.items() if name.startswith("RANKSCOPE_")}
    variables |= settings.as_environment()
    variables |= (monitoring or Monitoring()).as_environment()
    variables |= {identity.RUN_ID: run_id, identity.COMMAND: command_id(command)}
    # startup/sitecustomize.py unpacks them. Hexadecimal survives any launcher's quoting.
    packed = b"\0".join(os.fsencode(f"{name}={value}") for name, value in variables.items())
    return {
        **os.environ,
        **variables,
        "PYTHON_RANKSCOPE": packed.hex(),
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
    }


def command_id(command: Sequence[str]) -> str:
    """Equal when a job is started again: the same words, folder and place in the scheduler."""
    scheduled_as = [os.environ.get(name, "") for name in _SCHEDULER_VARIABLES]
    with contextlib.suppress(OSError):  # the folder has been deleted
        scheduled_as.append(os.getcwd())
    return hashlib.sha256(os.fsencode("\0".join([*command, *scheduled_as]))).hexdigest()[:16]


def die_of(number: int) -> None:
    """A shell stops its loop only if the command itself died of the Ctrl-C.

    It returns in a container's process 1, which no signal of its own can kill.
    """
    import resource

    sys.stdout.flush()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the job's core file
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


def require_linux() -> None:
    if sys.platform != "linux":
        raise UsageError("recording needs Linux; analysis works here")
