"""The time that a line of a log begins with."""

import contextlib
import datetime
import re
from typing import NamedTuple

STAMP_WITHIN = 120  # characters
_CLOCK = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)"
_FORMS = [
    re.compile(form, re.ASCII)
    for form in (
        rf"(?P<year>\d{{4}})[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T _-]{_CLOCK}",
        rf"(?P<month>\d\d)/(?P<day>\d\d)/(?P<year>\d{{4}})[ -]{_CLOCK}",
        rf"\b[IWEF](?P<month>\d\d?)(?P<day>\d\d) {_CLOCK}",  # torch and glog
        rf"(?P<month>\d\d)[-/](?P<day>\d\d) {_CLOCK}",  # vLLM, detectron2
    )
]
_ANY_YEAR = 2001


class Stamp(NamedTuple):
    """In whatever time zone the writer had."""

    year: int | None
    month: int
    day: int
    hour: int
    minute: int
    second: int

    def seconds_since(self, earlier: "Stamp") -> float:
        """0 if either is no date."""
        year = self.year or earlier.year or _ANY_YEAR
        with contextlib.suppress(ValueError):
            end = datetime.datetime(self.year or year, *self[1:])
            return (end - datetime.datetime(earlier.year or year, *earlier[1:])).total_seconds()
        return 0


def stamp_of(text: str) -> Stamp | None:
    for form in _FORMS:
        if match := form.search(text, 0, STAMP_WITHIN):
            year = match.groupdict().get("year")
            return Stamp(int(year) if year else None, *map(int, match.group(*Stamp._fields[1:])))
    return None
