"""What the lines of one log say, before anything is known of who wrote them."""

import bisect
import enum
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rankscope.core.inputs.error_messages import with_cause
from rankscope.core.model.collectives import Call, Op, State
from rankscope.core.model.frames import Frame
from rankscope.core.model.process import Ending, Fate, Quote
from rankscope_flight_recorder.readers.logs.dialects.rules import Rule, Says, Trait
from rankscope_flight_recorder.readers.logs.facts import NanStreak
from rankscope_flight_recorder.readers.logs.lines import Line
from rankscope_flight_recorder.readers.logs.prefixes import Origin
from rankscope_flight_recorder.readers.logs.progress import Pace

DEEPEST_STACK = 500
_KINDS = ("works", "counters", "failures", "exits", "stack_dumps", "reports", "events")


class GroupLabel(NamedTuple):
    name: str
    description: str = ""
    number: int = 0
    """Of the collective that is all that is known of a group with no name."""

    @property
    def is_default(self) -> bool:
        return self.name == "0" or self.description == "default_pg"


@dataclass(eq=False)
class Work:
    """A collective that a rank could not finish."""

    line: Line
    group_rank: int
    seq: int
    op: Op
    call: Call = field(default_factory=Call)
    group: GroupLabel | None = None
    frames: list[Frame] = field(default_factory=list)
    state: State = State.FAILED
    has_error: bool = False
    """NCCL reported an error in it, and it did not time out."""
    counts_sends: bool = False
    """Its number, and so its group's counters, may count sends and not collectives."""


@dataclass(eq=False)
class Counters:
    line: Line
    group_rank: int
    group: GroupLabel | None
    enqueued: int
    completed: int


class Doubt(enum.IntEnum):
    """How many later lines of progress show that the job went on. Programs log what they catch."""

    NONE = 0
    MAY_BE_CAUGHT = 2
    LOOKS_FATAL = 5


@dataclass(eq=False)
class Failure:
    """A process's own account of what went wrong."""

    line: Line
    error_type: str = ""
    message: str = ""
    signal: int | None = None
    frames: list[Frame] = field(default_factory=list)
    quotes: list[Quote] = field(default_factory=list)
    doubt: Doubt = Doubt.NONE
    in_kernel: bool = False
    """A GPU kernel reported it, so the process's own CUDA error is the same failure."""
    of_watchdog: bool = False
    """The watchdog ended the process because something took too long."""
    native_frames: list[Frame] = field(default_factory=list)
    folded: Quote | None = None
    """The line that stands for all of the `native_frames`."""
    vague: bool = False
    """It is a launcher's or an engine's own, so it counts only where nothing else failed."""
    is_wrapper: bool = False
    """It says no more than that some other process failed."""
    relays: bool = False
    """Another rank's error was sent to this one, which raised it too."""
    repeats: int = 1

    @property
    def is_of_a_victim(self) -> bool:
        stack = tuple(self.frames[:1])
        ending = Ending(
            Fate.EXCEPTION, stack=stack, error_type=self.error_type, message=self.message
        )
        return self.relays or with_cause(ending).cause.is_cut_off

    def all_quotes(self) -> list[Quote]:
        first, *others = self.quotes or [self.line.quote()]
        if self.repeats > 1:
            first = first._replace(text=f"{first.text} [{self.repeats:,} times]")
        return [first, *others, *([self.folded] if self.folded else [])]


@dataclass(eq=False)
class Exit:
    """A launcher's account of how a process ended. The line's origin is that process."""

    line: Line
    code: int | None
    """Negative for a signal."""
    host: str | None = None
    out_of_memory: bool = False
    traits: Trait = Trait.NONE
    attempt_mark: object = None
    """Within one attempt, no two exits have the same mark."""

    @property
    def vague(self) -> bool:
        return Trait.VAGUE in self.traits

    @property
    def signal(self) -> int | None:
        return -self.code if self.code is not None and -64 <= self.code < 0 else None


@dataclass(eq=False)
class Event:
    """A turn in the life of the whole job, such as its launch or its time limit."""

    line: Line
    rule: Rule
    host: str | None = None
    pid: int | None = None


@dataclass(eq=False)
class Thread:
    id: int
    name: str = ""
    frames: list[Frame] = field(default_factory=list)


@dataclass(eq=False)
class StackDump:
    line: Line
    threads: dict[int, Thread] = field(default_factory=dict)
    doubt: Doubt = Doubt.NONE


@dataclass(eq=False)
class Report:
    """Something that ends no process, or that no rank is to blame for."""

    line: Line
    kind: str
    """The kind of its finding; empty if it is only evidence for another."""
    subject: str
    frames: list[Frame] = field(default_factory=list)
    size: int = 0
    repeats: int = 1


@dataclass
class Evidence:
    file: str
    works: list[Work] = field(default_factory=list)
    counters: list[Counters] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    stack_dumps: list[StackDump] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    origins: set[Origin] = field(default_factory=set)
    launcher_nodes: set[str] = field(default_factory=set)
    """Nodes on which a launcher started several ranks."""
    stopped: set[tuple[str, int]] = field(default_factory=set)
    """Nodes and ids of the processes that were alive when their launcher stopped the job."""
    progress_lines: dict[Origin, list[int]] = field(default_factory=dict)
    steps: list[Line] = field(default_factory=list)
    """The first few different steps after each piece of evidence, whoever printed them."""
    last_step: Line | None = None
    pace: Pace | None = None
    """Up to its time limit, or else to its end."""
    nan: NanStreak | None = None
    lines_before_exit: list[Line] = field(default_factory=list)
    last_lines: list[Line] = field(default_factory=list)
    """Both hold only what the job itself printed."""
    is_understood: bool = False
    """A dialect knew one of its lines."""
    world_size: int = 0
    clock: int | None = None
    """The minute of the year at which torch last logged an error. A warning may be days older."""

    @property
    def is_empty(self) -> bool:
        return not any(getattr(self, kind) for kind in _KINDS)

    def lines_about_processes(self) -> list[Line]:
        """Their origins are those of the processes that they tell of."""
        return [dump.line for dump in self.stack_dumps] + [exit.line for exit in self.exits]

    def events_that_say(self, *wanted: Says) -> list[Event]:
        return [event for event in self.events if event.rule.says in wanted]

    def steps_after(self, line: Line) -> int:
        return len(self.steps) - bisect.bisect(
            self.steps, line.number, key=lambda step: step.number
        )


class Scanner(Protocol):
    def feed(self, line: Line) -> bool:
        """Whether the line was its own, so that no other scanner needs to see it."""


def add_frame(frames: list[Frame], frame: Frame) -> None:
    if len(frames) < DEEPEST_STACK:
        frames.append(frame)


def written_by(
    line: Line, local_rank: int | None = None, rank: int | None = None, pid: int | None = None
) -> Line:
    """The same line, as if the process that it is about had written it."""
    return line._replace(origin=Origin(line.origin.node, None, local_rank, rank, pid))
