"""What leaks, and how much growth is worth a finding."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from rankscope.core.model.frames import Stack, line_of
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import HOST_DEVICE, UNKNOWN
from rankscope_sanitizer.memory.growth import Growth
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.memory.holders import HoldingLine, by_line
from rankscope_sanitizer.memory.notes import Keeper, TracedGrowth
from rankscope_sanitizer.memory.states import Holder

LEAST_IN_TENSORS = 512 << 10
LEAST_IN_PROCESS = 16 << 20
"""Interpreters and allocators creep by a few MiB, and give no line to check."""
_HARMLESS_RATE = 1 / 512
"""Of those two amounts, per step: a metric that is kept for each step is no leak."""
_NEVER_HARMLESS = 64
_LEAST_TRACED_SHARE = 0.25
_LEAST_SHARE_OF_A_LINE = 0.05
_FEWEST_PILING_OBJECTS = 2


class Place(enum.Enum):
    TENSORS = "tensors"
    OUTSIDE = "memory outside tensors"
    RESIDENT = "resident memory"
    """Where tensors were not recorded."""
    SHARED = "shared memory"
    WORKERS = "memory in DataLoader workers"
    HOLES = "holes in a fragmented heap"


@dataclass(frozen=True)
class Leak:
    history: History
    place: Place
    growth: Growth
    room: int
    """Bytes left below the limit, or UNKNOWN."""
    device: int = HOST_DEVICE
    lines: Sequence[HoldingLine] = ()
    """Those that allocate what grows, fastest first."""
    small_tensors: Sequence[HoldingLine] = ()
    """Lines whose tensors pile up without weighing much themselves."""
    sums: Sequence[Stack] = ()
    """Those that may pile up an autograd graph."""
    objects: Sequence[Stack] = ()
    """Those whose Python objects pile up, small themselves."""
    loader: Stack = ()
    """The one that started the workers."""
    keepers: Sequence[Keeper] = ()
    searched_at_step: int = UNKNOWN
    was_traced: bool = False

    @property
    def rank(self) -> Rank:
        return self.history.rank

    @property
    def bytes_per_ns(self) -> float:
        return self.growth.per_turn / self.history.turn_ns()

    @property
    def stack(self) -> Stack:
        """The first place to look."""
        stacks = [line.stack for line in (*self.lines, *self.small_tensors)]
        return next(filter(None, [*stacks, *self.sums, *self.objects, self.loader]), ())


def matters(growth: Growth, least: int) -> bool:
    is_fast = growth.amount >= least and growth.per_turn >= least * _HARMLESS_RATE
    return is_fast or growth.amount >= least * _NEVER_HARMLESS


def growing_lines(stacks: dict[Stack, Growth], device: int) -> list[HoldingLine]:
    holders = [Holder(stack, int(growth.amount), 0) for stack, growth in stacks.items()]
    lines = by_line(holders, device, stacks)
    # Small blocks have no stack until their growth is noticed.
    return sorted(lines, key=lambda line: not line.stack)


def traced_lines(run: Run, notes: Sequence[TracedGrowth], growth: Growth) -> list[HoldingLine]:
    """From the latest trace that explains the growth, whose rate they share out."""
    for note in reversed(notes):
        traced = sum(line.bytes for line in note.lines)
        if traced > 0 and traced >= _LEAST_TRACED_SHARE * note.process_bytes:
            amounts: dict[Stack, float] = {}
            for line in note.lines:
                if line.bytes >= _LEAST_SHARE_OF_A_LINE * traced:
                    stack = run.stacks[line.stack]
                    amounts[stack] = amounts.get(stack, 0) + growth.amount * line.bytes / traced
            first, last = growth.first_turn, growth.last_turn
            stacks = {stack: Growth(first, last, amount) for stack, amount in amounts.items()}
            return growing_lines(stacks, HOST_DEVICE)
    return []


def piling_objects(run: Run, notes: Sequence[TracedGrowth]) -> list[Stack]:
    """Where the traces explain nothing: the lines whose objects may own what Python cannot see."""
    longest = max(notes, key=lambda note: note.process_bytes, default=None)
    lines = sorted(longest.lines if longest else [], key=lambda line: -line.objects)
    lines = [line for line in lines if any(not at.is_framework for at in run.stacks[line.stack])]
    fewest = max(_FEWEST_PILING_OBJECTS, lines[0].objects // 2) if lines else 0
    stacks = [run.stacks[line.stack] for line in lines if line.objects >= fewest]
    return list({line_of(stack): stack for stack in stacks}.values())


def room_for(history: History, column: str) -> int:
    limit = history.latest(f"{column}_limit")
    return max(limit - history.latest(column), 0) if limit >= 0 else UNKNOWN
