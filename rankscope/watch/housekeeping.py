"""The only places where rankscope deletes a dump."""

import contextlib
from pathlib import Path

from rankscope.core.dump.attempts import Attempt, sort_into_attempts
from rankscope.watch.attempt_files import dumps_in, open_all
from rankscope.watch.local_ranks import LocalRanks


def remove_non_ranks(local: LocalRanks, attempts: list[Attempt]) -> None:
    """Dumps of this run's own launchers and helpers, which might have turned out to be ranks."""
    ranks = {process.token for attempt in attempts for process in attempt.ranks.values()}
    for one in local.all:
        if ranks and not one.alive and not one.process.standing and one.process.token not in ranks:
            with contextlib.suppress(OSError):
                one.path.unlink()


def keep_newest(output: Path, count: int) -> None:
    for attempt in sort_into_attempts(open_all(dumps_in(output)))[:-count]:
        if not any(process.is_alive() for process in attempt.ranks.values()):
            for process in attempt.ranks.values():
                with contextlib.suppress(OSError):
                    process.dump.file.path.unlink()
