"""Lines of evidence that the findings about memory and resources share."""

from collections.abc import Sequence

from rankscope.core.model.frames import Stack, line_of, user_frame
from rankscope.core.model.run import Rank
from rankscope.core.model.tables import HOST_DEVICE
from rankscope.core.quoting import quote_stack
from rankscope.core.text import byte_size, columns, counted, duration, name_ranks
from rankscope_sanitizer.memory.growth import Growth
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.memory.holders import by_line
from rankscope_sanitizer.memory.states import MemoryState

MOST_LINES = 5
_MODULE_METHODS = ("forward", "__call__")


def holder_cells(stack: Stack, rank: Rank) -> Sequence[str]:
    """Where it is, and its source text."""
    if not stack:
        return "no line", "(small, made before the recording, or on a native thread)"
    return str(line_of(stack)), quote_stack(stack, rank).source


def device_name(device: int) -> str:
    return "the host" if device == HOST_DEVICE else f"GPU {device}"


def calling_stack(stack: Stack) -> Stack:
    """From the user's line that led to the innermost one, past the lines of modules."""
    users = [index for index, frame in enumerate(stack) if frame.is_user_code]
    callers = [index for index in users[1:] if stack[index].function not in _MODULE_METHODS]
    return stack[callers[0] :] if callers else ()


def called_from(stack: Stack) -> list[str]:
    callers = [frame for frame in stack if frame.is_user_code and frame != user_frame(stack)]
    return [f"called from {', '.join(map(str, callers[:4]))}"] if callers else []


def ranks_leak(ranks: Sequence[int]) -> str:
    """`rank 3 leaks` or `ranks 0-2 leak`"""
    return f"{name_ranks(ranks)} {'leaks' if len(ranks) == 1 else 'leak'}"


def piled_up(amount: str, history: History, growth: Growth) -> str:
    """`On rank 0, 54 files piled up from step 6 to step 60.`"""
    first, last = history.step_at(growth.first_turn), history.step_at(growth.last_turn)
    if first is None:
        span = f"over {counted(growth.turns, 'collective')}"
    else:
        span = f"from step {first:,} to step {last:,}"
    return f"On rank {history.rank.number}, {amount} piled up {span}."


def time_left(history: History, turns: float) -> str:
    """`about 3.02 min (1,200 steps)`"""
    rounded = int(float(f"{turns:.2g}"))
    return f"about {duration(rounded * history.turn_ns())} ({counted(rounded, history.unit)})"


def holder_table(state: MemoryState, rank: Rank) -> list[str]:
    lines = by_line(state.holders, state.device)
    rows: list[Sequence[str]] = [
        [byte_size(line.bytes), counted(line.blocks, "block"), *holder_cells(line.stack, rank)]
        for line in lines[:MOST_LINES]
    ]
    if rest := lines[MOST_LINES:]:
        size, blocks = sum(line.bytes for line in rest), sum(line.blocks for line in rest)
        rows.append(
            [byte_size(size), counted(blocks, "block"), counted(len(rest), "other line"), ""]
        )
    return [f"  {row}" for row in columns(rows)]
