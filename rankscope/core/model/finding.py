"""A finding is one cause, with the ranks, the lines and the evidence that go with it."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.tables import UNKNOWN


class Kind(str, enum.Enum):
    """Equal to its name in the JSON report. A kind that can cause another stands before it."""

    DIVERGENCE = "divergence"
    NAN = "nan"
    RACE = "race"
    DRIFT = "drift"
    MISMATCH = "mismatch"
    CRASH = "crash"
    DEADLOCK = "deadlock"
    STALL = "stall"
    HANG = "hang"

    TRAINING_BUG = "training_bug"
    SPIKE = "spike"
    LEAK = "leak"
    STRAGGLER = "straggler"
    RESOURCE_LEAK = "resource_leak"

    PAUSE = "pause"
    HINT = "hint"
    GAP = "gap"

    # The public API promises a string, also where it is printed.
    __str__ = str.__str__
    __repr__ = str.__repr__


_WARNINGS = {Kind.TRAINING_BUG, Kind.SPIKE, Kind.LEAK, Kind.STRAGGLER, Kind.RESOURCE_LEAK}
_INFORMATION = {Kind.PAUSE, Kind.HINT, Kind.GAP}


@dataclass(frozen=True)
class Location:
    ranks: tuple[int, ...]
    file: str
    line: int
    function: str
    stack: Stack = field(default=(), compare=False, repr=False)

    @property
    def frame(self) -> Frame:
        return Frame(self.file, self.line, self.function)


@dataclass(frozen=True)
class Machine:
    rank: int
    host: str | None
    pid: int | None
    device: int | None


class Focus(NamedTuple):
    """The place in the run that proves a finding, for views to go to."""

    time: int = UNKNOWN
    """On the clock of `rank`."""
    rank: int | None = None
    group: int | None = None
    seq: int | None = None
    cycle: tuple[int, ...] = ()
    """Each of these ranks waits for the next, and the last for the first."""
    attempt: int | None = None
    """The other attempt in the input that a gap tells of, as `--attempt` numbers it."""
    failure: Kind | None = None
    """What ended that attempt."""


@dataclass(frozen=True)
class Finding:
    """Its attributes are those of the JSON report. Names with an underscore are not public."""

    kind: Kind
    summary: str
    step: int | None = None
    culprits: tuple[int, ...] = ()
    """Only ranks that the evidence convicts. Where it does not decide, they are suspects."""
    suspects: tuple[int, ...] = ()
    victims: tuple[int, ...] = ()
    locations: tuple[Location, ...] = ()
    evidence: tuple[str, ...] = ()
    """Lines, in reading order."""
    advice: str = ""
    machines: tuple[Machine, ...] = ()
    """Filled in by `rankscope.analyze`."""
    cause: str | None = None
    """Of a divergence: the kind of thing that differs first, if the dumps tell."""
    _focus: Focus = field(default=Focus(), compare=False, repr=False)

    @property
    def severity(self) -> str:
        if self.kind in _INFORMATION:
            return "info"
        return "warning" if self.kind in _WARNINGS else "error"


def urgency(finding: Finding) -> int:
    """A sort key that puts root causes first."""
    return list(Kind).index(finding.kind)


def locate(*sides: Mapping[int, Stack]) -> tuple[Location, ...]:
    """The user's line in each rank's stack. Sides keep their order; in each, equal lines fold."""
    locations = []
    for stacks in sides:
        ranks_at: dict[Frame, list[int]] = {}
        for rank, stack in sorted(stacks.items()):
            if frame := user_frame(stack):
                ranks_at.setdefault(frame, []).append(rank)
        locations += [
            Location(tuple(ranks), frame.file, frame.line, frame.function, stacks[ranks[0]])
            for frame, ranks in ranks_at.items()
        ]
    return tuple(locations)


def title_of(finding: Finding) -> str:
    """`RESOURCE LEAK at step 7`"""
    step = "" if finding.step is None else f" at step {finding.step}"
    return finding.kind.upper().replace("_", " ") + step


def whereabouts(finding: Finding) -> list[str]:
    """A sentence for each blamed rank whose host is known."""
    sentences = []
    for machine in finding.machines:
        if machine.host and finding.severity != "info":
            process = f"process {machine.pid} " if machine.pid else ""
            sentences.append(f"Rank {machine.rank} is {process}on {machine.host}.")
    return sentences


def known_step(step: int) -> int | None:
    return None if step < 0 else int(step)


def ranks_of(ranks: Iterable[int]) -> tuple[int, ...]:
    """Sorted, distinct and free of numpy's integer types."""
    return tuple(sorted({int(rank) for rank in ranks}))


def as_json(finding: Finding) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "kind": str(finding.kind),
        "severity": finding.severity,
        "step": finding.step,
        "summary": finding.summary,
        "culprits": list(finding.culprits),
        "suspects": list(finding.suspects),
        "victims": list(finding.victims),
        "machines": [vars(machine) for machine in finding.machines],
        "locations": [
            {"ranks": list(at.ranks), "file": at.file, "line": at.line, "function": at.function}
            for at in finding.locations
        ],
        "evidence": list(finding.evidence),
        "advice": finding.advice,
    }
    if finding.kind == Kind.DIVERGENCE:
        fields["cause"] = finding.cause
    return fields
