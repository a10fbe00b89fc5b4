"""Tells apart the runs in a set of logs: a launcher's restarts, and the files of other jobs."""

import re
from collections.abc import Sequence

from rankscope_flight_recorder.readers.logs.evidence import Evidence

_MINUTES_APART = 120
_RUN_IN_NAME = {"job": r"slurm-(\d+)", "attempt": r"attempt_(\d+)/"}


def restarts(log: Evidence) -> list[Evidence]:
    """The parts of one log, oldest first. A part ends with its launchers' last word on it."""
    ends, last_exit = [0], 0
    marks: set[object] = set()
    summed_up = False
    for exit in log.exits:
        in_summary = isinstance(exit.attempt_mark, int)
        # A launcher ends with its summary. What follows is another node's or another run's,
        # and only the ranks in the next summary tell which.
        if exit.attempt_mark is None or (summed_up and not in_summary):
            continue
        if exit.attempt_mark in marks:
            ends.append(last_exit)
            marks.clear()
        marks.add(exit.attempt_mark)
        last_exit, summed_up = exit.line.number, in_summary
    return [log.between(*span) for span in zip(ends, [*ends[1:], None], strict=True)]


def split_runs(logs: Sequence[Evidence]) -> list[list[Evidence]]:
    """Takes and gives the oldest first. Logs are of one run unless they contradict each other."""
    runs: list[tuple[list[Evidence], dict[object, object]]] = []
    for log in reversed(logs):
        claims = _claims(log)
        for members, known in runs:
            agrees = all(known.get(key, value) == value for key, value in claims.items())
            timed = next((one for one in members if one.clock is not None), log)
            if agrees and _is_near_in_time(log, timed):
                members.append(log)
                known.update(claims)
                break
        else:
            runs.append(([log], claims))
    return [members[::-1] for members, _ in reversed(runs)]


def _claims(log: Evidence) -> dict[object, object]:
    """What can be so only once in a run. Of each, a file's first is its claim."""
    claims: dict[object, object] = {}
    for key, pattern in _RUN_IN_NAME.items():
        if found := re.search(pattern, log.file):
            claims[key] = found[1]
    for exit in log.exits:
        if isinstance(exit.attempt_mark, int):
            claims.setdefault(("pid", exit.line.origin.rank), exit.line.origin.pid)
    for work in log.works:
        claims.setdefault(("timeout", work.line.origin.rank), work.seq)
    for failure in log.failures:
        if failure.line.from_hook:
            claims.setdefault(("exception", failure.line.origin.rank), failure.error_type)
    return {
        key: value
        for key, value in claims.items()
        if not isinstance(key, tuple) or key[1] is not None
    }


def _is_near_in_time(one: Evidence, other: Evidence) -> bool:
    return one.clock is None or other.clock is None or abs(one.clock - other.clock) < _MINUTES_APART
