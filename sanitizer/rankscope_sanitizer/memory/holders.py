"""The lines of code that hold a rank's tensors, and those whose tensors grow."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rankscope.core.model.frames import Frame, Line, Stack, line_of, user_frame
from rankscope.core.model.memory_tables import HOLDERS
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import HOST_DEVICE
from rankscope_sanitizer.memory import tables
from rankscope_sanitizer.memory.growth import Growth
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.memory.states import Holder


@dataclass(frozen=True)
class HoldingLine:
    """A line of the user's code, with all that was allocated beneath it."""

    stack: Stack
    """The one through this line that grows fastest, or else holds most. Empty if none is known."""
    device: int
    bytes: int
    blocks: int
    bytes_per_step: float = 0.0
    """0 unless it grows steadily. In a job without steps, per collective."""

    @property
    def frame(self) -> Frame | None:
        return user_frame(self.stack)


def recorded_holders(run: Run, rank: Rank, device: int, when: str) -> list[Holder]:
    """`when` is the prefix of a pair of columns in `HOLDERS`."""
    rows = rank.table(HOLDERS)
    rows = rows[(rows["device"] == device) & (rows[f"{when}bytes"] > 0)]
    return [
        Holder(run.stacks[stack], size, blocks)
        for stack, size, blocks in rows[["stack", f"{when}bytes", f"{when}blocks"]].tolist()
    ]


def growing_stacks(run: Run, history: History, device: int) -> dict[Stack, Growth]:
    table = tables.HOST_TRACKS if device == HOST_DEVICE else tables.DEVICE_STACK_TRACKS
    return {run.stacks[stack]: growth for stack, growth in history.growing(table, "stack").items()}


def by_line(
    holders: Iterable[Holder], device: int, growing: Mapping[Stack, Growth] | None = None
) -> list[HoldingLine]:
    rates = {stack: growth.per_turn for stack, growth in (growing or {}).items()}
    holders_at: dict[Line | None, list[Holder]] = {}
    for holder in holders:
        holders_at.setdefault(line_of(holder.stack), []).append(holder)
    lines = [
        HoldingLine(
            max(group, key=lambda holder: (rates.get(holder.stack, 0), holder.bytes)).stack,
            device,
            sum(holder.bytes for holder in group),
            sum(holder.blocks for holder in group),
            sum(rates.get(stack, 0.0) for stack in {holder.stack for holder in group}),
        )
        for group in holders_at.values()
    ]
    return most_prominent_first(lines)


def most_prominent_first(lines: Iterable[HoldingLine]) -> list[HoldingLine]:
    """Those that grow first, then by size."""
    return sorted(lines, key=lambda line: (-line.bytes_per_step, -line.bytes))
