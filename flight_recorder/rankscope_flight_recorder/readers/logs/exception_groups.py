"""Makes the boxed traceback of an ExceptionGroup read as a plain one with its original."""

import re

from rankscope_flight_recorder.readers.logs.lines import Line
from rankscope_flight_recorder.readers.logs.prefixes import Origin

_TITLE = "Traceback (most recent call last):"
_GROUP = re.compile(r" *([+|]) Exception Group Traceback \(")
_END_OF_MEMBER = re.compile(r" *\+-{8}")
_MARGIN = re.compile(r" *\|(?: |$)")


class ExceptionGroups:
    """Only the first member of a group counts: it is the task that failed first."""

    def __init__(self) -> None:
        self._reading: dict[Origin, bool] = {}
        """For each writer that has begun a group, whether it is still in the first member."""

    def unboxed(self, line: Line) -> Line:
        group = _GROUP.match(line.text)
        if group and group[1] == "+":
            self._reading[line.origin] = True
            return line._replace(text=_TITLE)
        if line.origin not in self._reading:
            return line
        if _END_OF_MEMBER.match(line.text):
            self._reading[line.origin] = False
        elif margin := _MARGIN.match(line.text):
            text = line.text[margin.end() :] if self._reading[line.origin] else ""
            is_title = text and (group or text.startswith(_TITLE))
            return line._replace(text=f"Original {_TITLE}" if is_title else text)
        return line
