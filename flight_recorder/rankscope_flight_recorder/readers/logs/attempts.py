"""Tells apart the runs in a set of logs: those appended to one file, and other jobs' files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankscope.core.inputs.reading import Advance, InputFile
from rankscope.core.model.process import Quote
from rankscope_flight_recorder.readers.logs.dialects.rules import Trait
from rankscope_flight_recorder.readers.logs.evidence import Evidence
from rankscope_flight_recorder.readers.logs.lines import WHOLE_FILE, Part
from rankscope_flight_recorder.readers.logs.outcomes import first_error
from rankscope_flight_recorder.readers.logs.restarts import SECONDS_APART, last_lines_of_runs
from rankscope_flight_recorder.readers.logs.scanning import scan

_RUN_IN_NAME = {"job": r"slurm-(\d+)", "attempt": r"attempt_(\d+)/"}
_MOST_RUNS_TRIED = 32


class LoggedPart(NamedTuple):
    """The lines of one run in one file."""

    file: InputFile
    part: Part
    error: Quote | None
    evidence: Evidence | None = None
    """Only the last run of a file is read before it is asked for."""

    def read(self) -> Evidence:
        return self.evidence or scan(self.file, part=self.part)


def scan_parts(file: InputFile, advance: Advance) -> list[LoggedPart]:
    """The oldest first. The last is read again by itself, so that it inherits nothing."""
    whole = scan(file, advance)
    parts, first = [], 1
    for last in last_lines_of_runs(whole):
        parts.append(Part(first, last))
        first = last + 1
    parts.append(WHOLE_FILE._replace(first=first))
    *earlier, newest = (
        LoggedPart(file, *pair) for pair in zip(parts, first_error(whole, parts), strict=True)
    )
    return [*earlier, newest._replace(evidence=scan(file, part=newest.part) if earlier else whole)]


@dataclass
class _Job:
    parts: list[LoggedPart]
    claims: dict[object, object]
    clock: int | None

    def admits(self, claims: dict[object, object], clock: int | None) -> bool:
        if (
            clock is not None
            and self.clock is not None
            and abs(clock - self.clock) * 60 >= SECONDS_APART
        ):
            return False
        return all(self.claims.get(key, value) == value for key, value in claims.items())


def split_runs(parts: Sequence[LoggedPart]) -> list[list[LoggedPart]]:
    """Takes and gives the oldest first. Logs are of one run unless they contradict each other."""
    jobs: list[_Job] = []
    for part in reversed(parts):
        log = part.read()
        claims = _claims(log)
        # The newest run is the one that is read. Of the rest, a file's own is among the last few.
        tried = jobs[:1] + jobs[max(len(jobs) - _MOST_RUNS_TRIED, 1) :]
        if job := next((job for job in tried if job.admits(claims, log.clock)), None):
            job.parts.append(part)
            job.claims.update(claims)
            job.clock = log.clock if job.clock is None else job.clock
        else:
            jobs.append(_Job([part], claims, log.clock))
    return [job.parts[::-1] for job in reversed(jobs)]


def _claims(log: Evidence) -> dict[object, object]:
    """What can be so only once in a run. Of each, a file's first is its claim."""
    claims: dict[object, object] = {}
    for key, pattern in _RUN_IN_NAME.items():
        if named := re.search(pattern, log.file):
            claims[key] = named[1]
    for exit in log.exits:
        if Trait.ONCE_PER_RANK in exit.traits:
            claims.setdefault(("pid", exit.line.origin.rank), exit.line.origin.pid)
    for work in log.works:
        claims.setdefault(("timeout", work.line.origin.rank), work.seq)
    for failure in log.failures:
        if failure.line.from_hook and not failure.relays:
            claims.setdefault(("exception", failure.line.origin.rank), failure.error_type)
    return {
        key: value
        for key, value in claims.items()
        if not isinstance(key, tuple) or key[1] is not None
    }
