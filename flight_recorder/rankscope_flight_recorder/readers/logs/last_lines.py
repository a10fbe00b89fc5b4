"""What a job printed last, for where no rule knows its wording."""

import itertools
import re
from collections.abc import Iterable

from rankscope_flight_recorder.readers.logs.dialects.rules import Says
from rankscope_flight_recorder.readers.logs.launchers import meaning_of
from rankscope_flight_recorder.readers.logs.lines import Line
from rankscope_flight_recorder.readers.logs.progress import BAR, PROGRESS

_MOST_KEPT = 5
_MOST_SEARCHED = 200
# What libraries print while any job shuts down, and the rules around banners.
_NOISE = re.compile(
    r"^\W*$|^wandb:(?! ERROR api_key)|destroy_process_group\(\)|resource_tracker|warnings\.warn\("
    r"|NCCL INFO|distributed[./](?:elastic|run\b|launch)|\[launch\.py:\d|HYDRA_FULL_ERROR"
    r"|^sys:1: |^slurmstepd\S*: error: (?:_is_a_lwp|.*cgroup|Exceeded step memory)"
)

FINISH = re.compile(
    r"(?i)(?:^|[\]:>=*-] )\W*(?:all )?(?:done|finished|completed?|success)"
    r"\W*(?:(?:at|in|on)\b.{0,60})?$"
    r"|\b(?:job|run|script|program|evaluation|inference|experiments?|test(?:ing)?|benchmark|tuning)"
    r"(?: \S+)? (?:is |has )?(?:finished|completed?|done|ended)\b"
    r"|(?:finished|completed) successfully"
)
_STATUS = re.compile(
    r"(?i)\b(?:exit(?:ed)?(?: with)?(?: exit)?[ _]?(?:code|status)|return[ _]?code|done, status)"
    r"[ :=]{1,4}(-?\d{1,3})\b"
)
_ERROR = re.compile(
    r"\b(?:ERROR|FATAL|CRITICAL|FAILED)\b(?![_=]|\W*(?:0\b|False))"
    r"|(?:^|[\s\]])(?:[Ff]atal )?[\w.]*(?:[Ee]rror|Exception): (?![-\d.]+\b%?(?:$|[ ,]+\w+[:=]))\S"
    r"|: (?:command not found|No such file or directory|Permission denied)"
    r"|: (?:syntax error|unbound variable)"
    r'|^ *File "[^"]+", line \d+, in |^Traceback \(most recent|Watchdog caught'
    r"|: not found$|: can't open file |: No module named |error while loading shared libraries"
    r"|(?i:\b(?:job|training|run|script|command) (?:has )?failed\b|\b(?:aborting|giving up)\W*$)"
)
_HARMLESS = re.compile(
    r"(?i)\bwarn|\bretry|ignor|\bINFO: |\| stderr \||\b0 (?:failed|errors)"
    r"|pip's dependency|Unable to register cu\w+ factory"
)


def telling_lines(newest_first: Iterable[Line]) -> list[Line]:
    """The last few that the job itself printed, the oldest first."""
    recent = itertools.islice(newest_first, _MOST_SEARCHED)
    telling = (
        line
        for line in recent
        if not _NOISE.search(line.text) and meaning_of(line.text) in (None, Says.PROGRESS)
    )
    return list(itertools.islice(telling, _MOST_KEPT))[::-1]


def shows_work(line: Line) -> bool:
    text = line.text
    return bool(PROGRESS.search(text) or BAR.search(text)) or meaning_of(text) is Says.PROGRESS


def status_in(line: Line) -> int | None:
    """An exit status that a job's script printed."""
    status = _STATUS.search(line.text)
    return int(status[1]) if status else None


def reads_as_an_error(line: Line) -> bool:
    return bool(_ERROR.search(line.text)) and not _HARMLESS.search(line.text)
