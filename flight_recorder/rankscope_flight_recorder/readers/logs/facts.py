"""What a log says that fits no table of a run. The analyzer of log reports reads these."""

from typing import NamedTuple

from rankscope.core.model.frames import Stack
from rankscope.core.model.process import Quote, ThreadState

GROUP_LEFT_OPEN = "destroy_process_group() was not called"
STOPPED_FROM_OUTSIDE = "The scheduler stopped the job"
LAUNCHER_STOPPED = "A signal from outside told torchrun to stop the job"


class LogReport(NamedTuple):
    kind: str
    """The kind of its finding; empty if it is only evidence for another."""
    subject: str
    rank: int | None
    stack: Stack
    size: int
    repeats: int
    quote: Quote


class UnrankedProcess(NamedTuple):
    """A process whose stacks are in a log that does not tell its rank."""

    pid: int | None
    main: ThreadState
    quote: Quote
