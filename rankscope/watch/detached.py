"""The watcher that `rankscope.profile` starts. It kills nothing, and leaves when the ranks have."""

import contextlib
import sys
import time
from pathlib import Path

from rankscope.core.dump.reader import run_of
from rankscope.core.errors import RankscopeError
from rankscope.verdict import find_all, has_error
from rankscope.watch.announcer import Announcer
from rankscope.watch.watcher import POLL_S, Watcher

_STAYS_FOR_S = 30  # after the last rank has left `profile`, which it may enter again


def watch(output: Path) -> None:
    watcher = Watcher(output, None, Announcer(output))
    needed_at = time.monotonic()
    while time.monotonic() - needed_at < _STAYS_FOR_S:
        with contextlib.suppress(OSError, RankscopeError):
            watcher.look()
        if not watcher.local.living:
            _conclude(watcher)
            break
        if any(not rank.header.detached_at for rank in watcher.local.living):
            needed_at = time.monotonic()
        time.sleep(POLL_S)
    if watcher.lease:
        watcher.lease.release()


def _conclude(watcher: Watcher) -> None:
    """A lone process's traceback speaks for itself, and a healthy job needs no word from us."""
    if watcher.lease and watcher.lease.is_ours:
        for attempt in watcher.files.own_attempts(other_hosts=True)[-1:]:
            run = run_of(attempt)
            if run.world_size != 1 and has_error(findings := find_all(run)):
                watcher.announcer.at_the_end(run, findings)


if __name__ == "__main__":
    watch(Path(sys.argv[1]))
