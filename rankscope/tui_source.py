"""The files and folders that the terminal UI reads."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rankscope.core.dump.layout import DUMP_SUFFIX
from rankscope.core.dump.other_attempt import OtherAttempt
from rankscope.core.errors import InputError, NewerFormatError
from rankscope.core.inputs.reading import ReadOptions
from rankscope.core.model.finding import Finding
from rankscope.core.model.outcome import Result, outcome_of
from rankscope.core.model.run import Run
from rankscope.headline import Headline, headline
from rankscope.loading import load_run
from rankscope.verdict import find_all, has_error
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_tui.models.standing import SHOWN_AFTER_NS
from rankscope_tui.reading import NoDumpYet, Progress, Reading

_YOUNG_S = 60
"""A dump that is older than this and cannot be read is damaged, not unfinished."""
_PAUSE_PER_ANALYSIS = 36
_PAUSE_PER_ANALYSIS_WHILE_RANKS_WAIT = 9


class _Analysis(NamedTuple):
    findings: list[Finding]
    headline: Headline | None
    attempt: int
    ranks: frozenset[int]
    ended: float
    cost_s: float

    def serves(self, run: Run, attempt: int) -> bool:
        """Findings cost far more than the pulse, which must not wait for them."""
        is_same_job = (attempt, frozenset(run.ranks)) == (self.attempt, self.ranks)
        if not is_same_job or outcome_of(run).result is not Result.RUNNING:
            return False
        ranks_wait = job_state(run).longest_wait(run.ranks) >= SHOWN_AFTER_NS
        factor = _PAUSE_PER_ANALYSIS_WHILE_RANKS_WAIT if ranks_wait else _PAUSE_PER_ANALYSIS
        return time.monotonic() - self.ended < factor * self.cost_s


class PathSource:
    def __init__(self, paths: Sequence[str], attempt: str | None = None) -> None:
        self._paths, self._attempt = paths, attempt
        self.name = "stdin" if paths[0] == "-" else paths[0]
        self.name += f" and {len(paths) - 1} more" if paths[1:] else ""
        self.can_reload = not any(map(_is_pipe, paths))
        self._analysis: _Analysis | None = None

    def read(self, progress: Progress, attempt: int | None, in_haste: bool) -> Reading:
        began, asked_for = time.time_ns(), str(attempt) if attempt else self._attempt
        # Asked first, as the job may write its dump between a failure and a look at the folder.
        is_starting = self.can_reload and any(map(_awaits_dump, map(Path, self._paths)))
        try:
            run = load_run(self._paths, ReadOptions(asked_for, progress))
        except InputError as error:
            if is_starting and not isinstance(error, NewerFormatError):
                raise NoDumpYet(error.name, error.cause) from error
            raise
        number, count = _attempts(run, asked_for)
        analysis, cost_s = self._analysis, 0.0
        if not (in_haste and analysis and analysis.serves(run, number)):
            progress("Looking for the cause", 1, 1)
            analysis = _analyzed(run, number)
            cost_s = analysis.cost_s
            # The first one's cost is mostly that of importing the analyzers.
            self._analysis = analysis if self._analysis else analysis._replace(cost_s=0)
        return Reading(
            run,
            analysis.findings,
            headline=analysis.headline,
            attempt=number,
            attempts=count,
            began=began,
            analysis_s=cost_s,
        )

    def dump_names(self) -> frozenset[str]:
        return frozenset(str(dump) for path in self._paths for dump in _dumps_in(Path(path)))


def _analyzed(run: Run, attempt: int) -> _Analysis:
    before = time.thread_time()
    findings = find_all(run)
    first_words = None if has_error(findings) else headline(run, findings)
    cost_s = time.thread_time() - before
    return _Analysis(findings, first_words, attempt, frozenset(run.ranks), time.monotonic(), cost_s)


def _is_pipe(path: str) -> bool:
    is_regular = os.path.isdir(path) or os.path.isfile(path)
    return path == "-" or (os.path.exists(path) and not is_regular)


def _dumps_in(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if path.name.endswith(DUMP_SUFFIX)]
    except OSError:
        return []


def _awaits_dump(path: Path) -> bool:
    """It is a folder that has yet to be made, is empty, or has a dump that was just begun."""
    try:
        if not path.exists():
            return not path.suffix[1:].isalpha()
        if all(entry.name.startswith(".") for entry in path.iterdir()):
            return True
        return any(time.time() - dump.stat().st_mtime < _YOUNG_S for dump in _dumps_in(path))
    except OSError:
        return False


def _attempts(run: Run, asked_for: str | None) -> tuple[int, int]:
    """The number of the attempt that was read, and how many the input holds."""
    if others := {other.number for other in run.facts.of(OtherAttempt)}:
        count = len(others) + 1
        return next(number for number in range(1, count + 1) if number not in others), count
    # Other formats name only their latest attempts, and read the last unless one is asked for.
    last_other = max((gap.attempt or 0 for gap in run.gaps), default=0)
    number = int(asked_for) if last_other and asked_for else last_other + 1
    return number, max(number, last_other)
