"""The user's command as a child process, which must behave as it would without us."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

import rankscope
from rankscope.core.capture import identity
from rankscope.core.capture.settings import Settings
from rankscope.core.errors import UsageError
from rankscope.launch.signals import Signals

_POLL_S = 0.1
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_S = 5


class Job:
    def __init__(self, command: Sequence[str], settings: Settings, run_id: str) -> None:
        self._unclaimed: set[psutil.Process] = set()
        # Ranks whose launcher dies then become our children, so `abort` still finds them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.signals = Signals()  # first, so that none can end us and leave the job behind
        try:
            # It keeps our process group and descriptors, which a terminal and MPI need.
            self._child = subprocess.Popen(
                command, env=_environment(settings, run_id), close_fds=False
            )
        except OSError as error:
            self.signals.close()
            raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error

    def wait(self) -> int:
        """Its exit status, as a shell reports it."""
        while True:
            self.signals.pass_on(self._child)
            try:
                status = self._child.wait(_POLL_S)
            except subprocess.TimeoutExpired:
                self._reap_orphans()
            else:
                return status if status >= 0 else 128 - status

    def abort(self) -> None:
        """Ends every process that the command started."""
        for stop in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill):
            family = psutil.Process().children(recursive=True)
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
                children = [
                    one for one in psutil.Process().children() if one.pid != self._child.pid
                ]
                ended = {one for one in children if one.status() == psutil.STATUS_ZOMBIE}
            for orphan in ended & self._unclaimed:
                os.waitpid(orphan.pid, os.WNOHANG)
        self._unclaimed = ended


def _environment(settings: Settings, run_id: str) -> dict[str, str]:
    startup = str(Path(rankscope.__file__).with_name("startup"))
    python_path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    return {
        **os.environ,
        **settings.as_environment(),
        identity.RUN_ID: run_id,
        "PYTHONPATH": python_path,
    }


def require_linux() -> None:
    if sys.platform != "linux":
        raise UsageError("recording needs Linux; analysis works here")
