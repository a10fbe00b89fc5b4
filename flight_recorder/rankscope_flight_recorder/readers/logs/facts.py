"""What a log says that fits no table of a run. The analyzer of log reports reads these."""

from typing import NamedTuple

from rankscope.core.model.frames import Stack
from rankscope.core.model.process import Quote, ThreadState

GROUP_LEFT_OPEN = "destroy_process_group() was not called"


class LogReport(NamedTuple):
    kind: str
    """The kind of its finding; empty if it is only evidence for another."""
    subject: str
    rank: int | None
    stack: Stack
    size: int
    repeats: int
    quote: Quote


class NanStreak(NamedTuple):
    """A value that is NaN from some step to the end."""

    name: str
    step: int | None
    first: Quote
    last_finite: Quote | None


class NodeFailure(NamedTuple):
    host: str | None
    ranks: tuple[int, ...]
    """Those that are known to have run there."""
    quote: Quote


class Stop(NamedTuple):
    """The job was stopped from outside."""

    reason: str
    advice: str
    quote: Quote


class Silence(NamedTuple):
    """Far longer than any pause between the steps before it, and ended by the time limit."""

    seconds: float
    longest_gap_s: float
    step: int | None
    quotes: tuple[Quote, Quote]


class TeardownErrors(NamedTuple):
    """They came after the job had said that it was done."""

    finish: Quote
    quotes: tuple[Quote, ...]
    ranks: tuple[int, ...]
    is_fatal: bool
    """A launcher reported a failure."""


class UnexplainedFailure(NamedTuple):
    """It counts only where the verdict finds no cause."""

    status: int | None
    error: Quote | None
    """The last line that reads as an error."""
    quotes: tuple[Quote, ...]


class UnrankedProcess(NamedTuple):
    """A process whose stacks are in a log that does not tell its rank."""

    pid: int | None
    main: ThreadState
    quote: Quote
