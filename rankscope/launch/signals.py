"""Passes signals on to the job, but not those that reached it by themselves.

A terminal, Slurm and `kill -- -PGID` signal every process of the group. Passing that on would run
the job's handler twice, and cut its clean-up short. The kernel does not say how a signal was
addressed, so a witness stands in the group: an idle `cat`, which dies of what the group gets.
"""

import contextlib
import os
import signal
import subprocess
import time

_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SENDER_FINISHES_S = 0.1  # it may signal the processes one by one


class Signals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self._witness: subprocess.Popen[bytes] | None = None
        self._earlier = {
            number: signal.signal(number, lambda number, _: self.received.append(number))
            for number in (signal.Signals[name] for name in _FORWARDED)
            if signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
        }

    def pass_on(self, child: subprocess.Popen[bytes]) -> None:
        """Call it often, and first as soon as the child runs."""
        if self._witness and self._witness.poll() is None and not self.received:
            return
        if self._witness:
            time.sleep(_SENDER_FINISHES_S)
        witness, self._witness = self._witness, _new_witness()
        numbers = [self.received.pop(0) for _ in range(len(self.received))]
        died_of = _dismiss(witness)
        with contextlib.suppress(ProcessLookupError):
            if died_of in numbers and os.getpgid(child.pid) == os.getpgrp():
                numbers.remove(died_of)
        for number in numbers:
            child.send_signal(number)

    def close(self) -> None:
        _dismiss(self._witness)
        for number, handler in self._earlier.items():
            signal.signal(number, handler)


def _new_witness() -> subprocess.Popen[bytes] | None:
    import resource

    try:
        witness = subprocess.Popen(
            ["/bin/cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return None
    with contextlib.suppress(OSError):
        resource.prlimit(witness.pid, resource.RLIMIT_CORE, (0, 0))
    return witness


def _dismiss(witness: subprocess.Popen[bytes] | None) -> int:
    """The signal that it died of, or 0."""
    if witness is None:
        return 0
    witness.send_signal(signal.SIGCONT)
    witness.communicate()
    return -witness.returncode
