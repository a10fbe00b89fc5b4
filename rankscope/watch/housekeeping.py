"""The only places where rankscope deletes a dump from an output folder."""

import contextlib
import os
from pathlib import Path

from rankscope.core.capture.identity import MOST_LINKS
from rankscope.core.dump.attempts import Attempt, jobs_among, main_attempt, sort_into_attempts
from rankscope.core.dump.reader import run_of
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.verdict import find_all, has_error
from rankscope.watch.attempt_files import dumps_in, open_all
from rankscope.watch.local_ranks import LocalRanks


def remove_non_ranks(local: LocalRanks, attempts: list[Attempt]) -> None:
    """Dumps of this run's own launchers and helpers, which might have turned out to be ranks."""
    ranks = {process.token for attempt in attempts for process in attempt.ranks.values()}
    for rank in local.all:
        process = rank.process
        if ranks and not rank.alive and not process.standing and process.token not in ranks:
            with contextlib.suppress(OSError):
                rank.path.unlink()


def keep_newest(output: Path, count: int, run_id: str, command_id: str) -> None:
    """Deletes older attempts, unless somebody may still need them."""
    dumps = [path for path in dumps_in(output) if not path.is_symlink()]
    attempts = sort_into_attempts(open_all(dumps))
    own = [attempt for attempt in attempts if run_id in attempt.runs]
    if not own:
        return
    # The attempt that tells how this job ended counts first, whatever ran after it.
    outcome = main_attempt(own)
    others = [attempt for attempt in jobs_among(attempts) if attempt is not outcome]
    kept = [outcome, *others[::-1]][:count]
    for attempt in attempts:
        if attempt in kept or not _may_delete(attempt, own, command_id):
            continue
        for process in [*attempt.ranks.values(), *attempt.helpers]:
            with contextlib.suppress(OSError):
                process.dump.file.path.unlink()


def _may_delete(attempt: Attempt, own: list[Attempt], command_id: str) -> bool:
    ranks = attempt.ranks.values()
    if not all(process.has_ended() for process in ranks) or any(map(_is_linked_to, ranks)):
        return False
    if attempt in own:
        was_restarted = any(
            later.program == attempt.program for later in own if later.started > attempt.started
        )
        return was_restarted or not _has_failed(attempt)
    if attempt.last_seen >= own[0].started:  # a neighbour, which may have yet to give its verdict
        return False
    is_same_job = any(process.get("command", str) == command_id for process in ranks)
    return is_same_job or not _has_failed(attempt)


def _has_failed(attempt: Attempt) -> bool:
    return attempt.has_failed() or has_error(find_all(run_of(attempt)))


def _is_linked_to(process: RecordedProcess) -> bool:
    """From a folder that the job named in `profile`."""
    links = process.get("links", list) or []
    return len(links) >= MOST_LINKS or any(os.path.lexists(str(link)) for link in links)
