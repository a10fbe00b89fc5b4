"""An edit moves the lines below it. This finds them again, by the operators that they call."""

import bisect
import difflib
from collections import defaultdict

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.frames import Frame, user_frame
from rankscope.core.model.run import Run

_Function = tuple[str, str]
_Calls = dict[int, set[str]]


class MovedLines:
    def __init__(self, before: Run, after: Run) -> None:
        self._anchors: dict[_Function, list[tuple[int, int]]] = {}
        old, new = _calls_by_function(before), _calls_by_function(after)
        for function in old.keys() & new.keys():
            if old[function].keys() != new[function].keys():
                self._anchors[function] = _same_lines(old[function], new[function])

    def in_after(self, frame: Frame) -> Frame:
        """A line that calls no operator is taken to have moved as the one above it did."""
        anchors = self._anchors.get((frame.file_name, frame.function))
        if not anchors:
            return frame
        above = max(bisect.bisect_right(anchors, frame.line, key=lambda pair: pair[0]) - 1, 0)
        old, new = anchors[above]
        return frame._replace(line=max(frame.line + new - old, 1))


def _calls_by_function(run: Run) -> dict[_Function, _Calls]:
    """From the first rank that has operators."""
    functions: dict[_Function, _Calls] = defaultdict(lambda: defaultdict(set))
    for rank in run:
        operators = rank.table(tables.OPERATORS, keep=False)
        pairs = np.unique(operators["stack"].astype(np.int64) << 32 | operators["name"])
        for pair in pairs.tolist():
            if frame := user_frame(run.stacks[pair >> 32]):
                name = run.strings[pair & 0xFFFFFFFF]
                functions[frame.file_name, frame.function][frame.line].add(name)
        if len(operators):
            break
    return functions


def _same_lines(before: _Calls, after: _Calls) -> list[tuple[int, int]]:
    old, new = sorted(before), sorted(after)
    matcher = difflib.SequenceMatcher(
        a=[frozenset(before[line]) for line in old],
        b=[frozenset(after[line]) for line in new],
        autojunk=False,
    )
    pairs: list[tuple[int, int]] = []
    for _, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        if old_stop - old_start == new_stop - new_start:  # equal, or edited in place
            pairs += zip(old[old_start:old_stop], new[new_start:new_stop], strict=True)
    return pairs
