"""Finds the attempt that a watcher's own ranks belong to, among all that its folder holds."""

import contextlib
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rankscope.core.capture.stalls import Stalled, is_stalled, unless_stalled
from rankscope.core.dump.attempts import Attempt, sort_into_attempts
from rankscope.core.dump.layout import DUMP_SUFFIX
from rankscope.core.dump.reader import run_of
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.errors import InputError
from rankscope.core.model.run import Run
from rankscope.watch.local_ranks import LocalRanks

T = TypeVar("T")
_LONG_BEFORE_NS = 600 * 10**9


def open_all(paths: Iterable[Path]) -> list[RecordedProcess]:
    processes = []
    for path in paths:
        with contextlib.suppress(InputError):
            processes.append(RecordedProcess.at(path))
    return processes


def dumps_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{DUMP_SUFFIX}"))


def watched_run(own_attempts: list[Attempt]) -> Run | None:
    return run_of(own_attempts[-1]) if own_attempts else None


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

    def jobs_in_folder(self) -> list[Attempt]:
        """Also those of earlier launches. None if the folder has stalled."""

        def read() -> list[Attempt]:
            output = self._local.output
            return [] if is_stalled(output) else sort_into_attempts(open_all(dumps_in(output)))

        return self.reading(read)

    def own_attempts(
        self,
        *,
        other_hosts: bool,
        except_for: Container[str] = (),
        excerpts: Sequence[RecordedProcess] = (),
    ) -> list[Attempt]:
        """An elastic job has several. The one to watch is last, and the rest are oldest first."""
        output = self._local.output
        answers = not is_stalled(output)
        in_folder = dumps_in(output) if other_hosts and answers else []
        paths = {path.name: path for path in in_folder if path.name not in except_for}
        paths |= {
            rank.name: rank.path
            for rank in self._local.all
            if answers or rank.path.parent != output
        }
        processes = open_all(path for name, path in paths.items() if name not in self._earlier)
        # Of two records of one process that are equally new, the later one counts.
        attempts = sort_into_attempts([*excerpts, *processes])
        tokens = {rank.process.token for rank in self._local.all}
        own_attempts = [attempt for attempt in attempts if attempt.tokens & tokens]
        for attempt in attempts:
            if own_attempts and attempt.last_seen < own_attempts[0].started - _LONG_BEFORE_NS:
                self._earlier.update(rank.dump.file.path.name for rank in attempt.ranks.values())
        if watched := self.attempt_to_watch(own_attempts):
            own_attempts.sort(key=lambda attempt: attempt is watched)
        return own_attempts

    def attempt_to_watch(self, attempts: list[Attempt]) -> Attempt | None:
        """The newest that runs here. A lone Python beside the training does not take its place."""
        living = {rank.process.token for rank in self._local.living}
        running = [attempt for attempt in attempts if attempt.tokens & living]
        return max(running, key=_importance, default=None)


def _importance(attempt: Attempt) -> tuple[bool, bool, int]:
    return (attempt.world_size or 1) > 1, attempt.standing > 0, attempt.started
