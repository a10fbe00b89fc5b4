"""The user's command as a child process, which must behave as it would without us."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

import psutil

import rankscope
from rankscope.core.capture import identity
from rankscope.core.capture.settings import Settings
from rankscope.core.errors import UsageError

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_S = 5


class Job:
    def __init__(self, command: Sequence[str], settings: Settings) -> None:
        self.run_id = os.urandom(8).hex()
        self._unclaimed: int | None = None
        # Ranks whose launcher dies then become our children, so `abort` still finds them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            # It keeps our process group and descriptors, which a terminal and MPI need.
            self._child = subprocess.Popen(
                command, env=self._environment(settings), close_fds=False
            )
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror}") from error
        for name in _FORWARDED:
            if signal.getsignal(signal.Signals[name]) is not signal.SIG_IGN:  # as under nohup
                signal.signal(signal.Signals[name], self._forward)

    def wait(self, seconds: float) -> int | None:
        """Its exit status as a shell reports it, or None if it is still running."""
        try:
            status = self._child.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        return status if status >= 0 else 128 - status

    def reap_orphans(self) -> None:
        """Collects adopted processes that have ended. Our own are collected by whoever waits."""
        with contextlib.suppress(ChildProcessError):
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            pid = ended.si_pid if ended else None
            if pid and pid == self._unclaimed and pid != self._child.pid:
                os.waitpid(pid, 0)
            self._unclaimed = pid

    def abort(self) -> None:
        """Ends every process that the command started."""
        for stop in (psutil.Process.terminate, psutil.Process.kill, psutil.Process.kill):
            family = psutil.Process().children(recursive=True)
            for member in family:
                with contextlib.suppress(psutil.Error):
                    stop(member)
                    member.resume()  # a stopped process acts on SIGTERM only once it runs
            psutil.wait_procs(family, _GRACE_S)

    def _environment(self, settings: Settings) -> dict[str, str]:
        startup = str(Path(rankscope.__file__).with_name("startup"))
        python_path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
        return {
            **os.environ,
            **settings.as_environment(),
            identity.RUN_ID: self.run_id,
            "PYTHONPATH": python_path,
        }

    def _forward(self, number: int, _: FrameType | None) -> None:
        if self._child.returncode is not None and number in (signal.SIGINT, signal.SIGTERM):
            raise KeyboardInterrupt
        # A terminal sends these to the whole group, and a second would cut a clean-up short.
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():
            self._child.send_signal(number)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def require_linux() -> None:
    if sys.platform != "linux":
        raise UsageError("recording needs Linux; analysis works here")
