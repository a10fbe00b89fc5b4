"""Lines that show a job at work, and the pace at which they came."""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from rankscope.core.model.process import Quote
from rankscope_flight_recorder.readers.logs.lines import Line
from rankscope_flight_recorder.readers.logs.stamps import Stamp, stamp_of

PROGRESS = re.compile(
    r"(?i)(?<![a-z])(?<!\*\* )(?:step|epoch|iter(?:ation)?|(?<!_)batch|loss)s?\W{1,8}\d[\d.]*"
)
BAR = re.compile(r"\d%\|[^|]{0,200}\| *((\d{1,12})/(\d{1,12})) \[")
_STEP = re.compile(
    r"(?i)(?<![a-z])(?:step|iter(?:ation)?|update)s?[\s:='\"\[#(]{1,12}(\d{1,3}(?:,\d{3})+|\d{1,12})(?![\d.])"
)
_FRACTION = re.compile(
    r"(?i)(?<![a-z])(?:step|epoch|iter(?:ation)?|batch)s?\W{1,12}(\d{1,12}) ?/ *(\d{1,12})"
)
_EPOCH = re.compile(r"(?i)epoch\W{1,8}\d+(?![\d.]| ?/)")
_MOST_LINES = 400
_MOST_STAMPS = 40
_SHUTDOWN_S = 300


class Pace(NamedTuple):
    """How the lines of progress came, up to the last sign of life."""

    last_stamp: Stamp
    last_line: Quote
    longest_gap_s: float


def step_in(text: str) -> int | None:
    if step := _STEP.search(text):
        return int(step[1].replace(",", ""))
    bar = BAR.search(text)
    return int(bar[2]) if bar and not _EPOCH.search(text) else None


def is_at_the_end(text: str) -> bool | None:
    """Whether a line of progress has counted up to its total. None if it has no total."""
    fractions = _FRACTION.findall(text)
    if not fractions:
        return None
    if any(int(done) + 1 < int(total) for done, total in fractions):
        return False
    # The last step of one epoch says nothing of the epochs to come.
    is_whole = all(done == total for done, total in fractions) and not _EPOCH.search(text)
    return True if is_whole else None


def pace_of(newest_first: Iterable[Line], end: Stamp | None = None) -> Pace | None:
    """None unless the last lines of progress have times. The shutdown at `end` is no life."""
    latest: tuple[Stamp, Line] | None = None
    stamps: list[Stamp] = []
    for line in itertools.islice(newest_first, _MOST_LINES):
        stamp = stamp_of(line.start)
        is_progress = PROGRESS.search(line.text) or BAR.search(line.text)
        if not stamp:
            if is_progress and not stamps:
                return None
            continue
        if is_progress or not end or end.seconds_since(stamp) > _SHUTDOWN_S:
            latest = latest or (stamp, line)
        if is_progress and stamp not in stamps[-1:]:
            stamps.append(stamp)
        if len(stamps) == _MOST_STAMPS:
            break
    if not latest or len(stamps) < 3:
        return None
    gap = max(later.seconds_since(earlier) for later, earlier in itertools.pairwise(stamps))
    stamp, line = latest
    return Pace(stamp, Quote(line.file, line.number, line.start), gap)
