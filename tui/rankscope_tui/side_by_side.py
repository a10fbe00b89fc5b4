"""Two stacks next to each other, with the frame at which they part marked."""

import itertools
from typing import NamedTuple

from rich.text import Text

from rankscope.core.model.frames import Frame, Stack, parting_frames
from rankscope.core.source_lines import source_line
from rankscope_tui.code import comparable, frame_label
from rankscope_tui.looks import BAD, MUTED, fit, plain, rule


class Side(NamedTuple):
    title: Text
    stack: Stack
    recorded_at: int


def side_by_side(sides: list[Side], width: int, height: int) -> list[Text]:
    """Outermost frames first. Where there is too little room, those around the parting."""
    stacks = [_own_frames(side.stack) for side in sides]
    depth = _parting_depth(*stacks) if len(stacks) == 2 else None
    has_source = any(
        source_line(frame, side.recorded_at)
        for side, stack in zip(sides, stacks, strict=True)
        for frame in stack
    )
    each = 2 if has_source else 1
    room, rows = (width + 3) // len(sides) - 3, (height - 1) // each
    deepest = max(map(len, stacks))
    first = max(min(deepest - rows, deepest if depth is None else depth - (rows - 1) // 2), 0)
    columns = []
    for side, stack in zip(sides, stacks, strict=True):
        lines = [rule(side.title, room)]
        for at, frame in [*enumerate(reversed(stack))][first : first + rows]:
            lines += _frame_lines(frame, side.recorded_at, parts=at == depth)[:each]
        columns.append(lines if stack else [*lines, Text("  The input has no stack.", MUTED)])
    return [
        Text("   ").join(fit(cell, room) for cell in cells)
        for cells in itertools.zip_longest(*columns, fillvalue=Text())
    ]


def _own_frames(stack: Stack) -> Stack:
    return tuple(frame for frame in comparable(stack) if not frame.is_framework) or stack


def _parting_depth(first: Stack, second: Stack) -> int | None:
    for depth in range(min(len(first), len(second))):
        if parting_frames((first[-1 - depth],), (second[-1 - depth],)):
            return depth
    return None


def _frame_lines(frame: Frame, recorded_at: int, *, parts: bool) -> list[Text]:
    label = Text.assemble(("≠ " if parts else "  ", BAD), frame_label(frame))
    source = plain(f"    {source_line(frame, recorded_at)}", "bold" if parts else MUTED)
    return [label, source]
