"""Finds the attempt that a watcher's own ranks belong to, among all that its folder holds."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from rankscope.core.capture.placement import DUMP_SUFFIX
from rankscope.core.capture.stalls import Stalled, is_stalled, unless_stalled
from rankscope.core.dump.attempts import Attempt, sort_into_attempts
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.errors import InputError
from rankscope.watch.local_ranks import LocalRanks, opened

T = TypeVar("T")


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

    def reading(self, work: Callable[[], T]) -> T:
        """Does work on `own_attempts`, and again without the output folder if that stalls."""
        try:
            return unless_stalled(self._local.output, work)
        except Stalled:
            return work()

    def own_attempts(self, *, other_hosts: bool) -> list[Attempt]:
        """Oldest first. An elastic job has several."""
        output = self._local.output
        answers = not is_stalled(output)
        paths = {path.name: path for path in dumps_in(output)} if other_hosts and answers else {}
        paths |= {
            rank.name: rank.path
            for rank in self._local.all
            if answers or rank.path.parent != output
        }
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
