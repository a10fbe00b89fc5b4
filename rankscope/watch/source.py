"""Starts the host's watcher for a job that uses `rankscope.profile` without `rankscope run`."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path
from typing import BinaryIO

from rankscope.core.capture import identity, placement
from rankscope.core.capture.self_tests import IN_SELF_TEST
from rankscope.core.capture.source import Source


def take_host_lock(output: Path) -> BinaryIO | None:
    """None if a watcher has it. It is held until the file is closed."""
    lock = (placement.host_folder(output) / "watcher.lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


class HostWatcher(Source):
    name = "watcher"
    description = "a process on each host that gives the verdict on a hang"
    needs_torch = False

    def start(self) -> None:
        if identity.RUN_ID in os.environ or IN_SELF_TEST in os.environ:
            return
        output = Path(self.session.settings.output)
        if lock := take_host_lock(output):
            # Through a shell that exits at once, so that it is no child of the rank: launchers
            # kill those, and a job's own `os.wait` must not find it. It inherits the lock.
            watcher = [sys.executable, "-m", "rankscope.watch.detached", str(output)]
            with lock:
                subprocess.run(
                    ["/bin/sh", "-c", '"$@" &', "sh", *watcher],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    cwd="/",
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                    check=True,
                )
