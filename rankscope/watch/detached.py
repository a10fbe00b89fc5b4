"""The watcher that a rank starts. It kills nothing, and leaves when the ranks have."""

import sys
import time
from pathlib import Path

from rankscope.core.dump.reader import run_of
from rankscope.core.model.finding import Finding
from rankscope.core.model.run import Run
from rankscope.verdict import find_all, has_error
from rankscope.watch.announcer import Announcer
from rankscope.watch.host_lock import remove_host_lock
from rankscope.watch.watcher import POLL_S, Watcher

_STAYS_FOR_S = 30  # after the last rank has left `profile`, which it may enter again


def watch(output: Path, run_id: str | None, folder: Path, lock: str) -> None:
    watcher = Watcher(output, run_id, folder, Announcer(output))
    needed_at = time.monotonic()
    while time.monotonic() - needed_at < _STAYS_FOR_S:
        watcher.look()
        living = watcher.local.living
        if not living:
            break
        # A dump in shared memory stays there for ever unless somebody sees its process end.
        if any(not rank.header.detached_at or rank.is_mirrored for rank in living):
            needed_at = time.monotonic()
        time.sleep(POLL_S)
    remove_host_lock(lock)
    leads = watcher.finish()
    if leads and not watcher.local.living:
        for run, findings in watcher.files.reading(lambda: _failures(watcher)):
            watcher.announcer.at_the_end(run, findings)


def _failures(watcher: Watcher) -> list[tuple[Run, list[Finding]]]:
    """A lone process's traceback speaks for itself, and a healthy job needs no word from us."""
    runs = [run_of(attempt) for attempt in watcher.files.own_attempts(other_hosts=True)[-1:]]
    verdicts = [(run, find_all(run)) for run in runs if run.world_size != 1]
    return [(run, findings) for run, findings in verdicts if has_error(findings)]


if __name__ == "__main__":
    watch(Path(sys.argv[1]), sys.argv[2] or None, Path(sys.argv[3]), sys.argv[4])
