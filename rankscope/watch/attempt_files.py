"""Finds the attempt that a watcher's own ranks belong to, among all that its folder holds."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from rankscope.core.capture.placement import DUMP_SUFFIX
from rankscope.core.dump.attempts import Attempt, sort_into_attempts
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.errors import InputError
from rankscope.watch.local_ranks import LocalRanks, opened


def open_all(paths: Iterable[Path]) -> list[RecordedProcess]:
    processes = []
    for path in paths:
        with contextlib.suppress(InputError):
            processes.append(opened(path))
    return processes


def dumps_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{DUMP_SUFFIX}"))


class AttemptFiles:
    def __init__(self, local: LocalRanks) -> None:
        self._local = local
        self._earlier: set[str] = set()

    def own_attempts(self, *, other_hosts: bool) -> list[Attempt]:
        """Oldest first. An elastic job has several."""
        paths = {path.name: path for path in dumps_in(self._local.output)} if other_hosts else {}
        paths |= {rank.path.name: rank.path for rank in self._local.all}
        attempts = sort_into_attempts(
            open_all(path for name, path in paths.items() if name not in self._earlier)
        )
        tokens = {rank.process.token for rank in self._local.all}
        own = [
            one
            for one in attempts
            if any(process.token in tokens for process in one.ranks.values())
        ]
        for attempt in attempts:
            if own and attempt.last_seen < own[0].started - 600 * 10**9:
                self._earlier.update(one.dump.file.path.name for one in attempt.ranks.values())
        return own
