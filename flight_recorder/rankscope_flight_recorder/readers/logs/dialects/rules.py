"""The form of a dialect: what one launcher, engine or trainer prints, and what that means."""

import enum
from typing import NamedTuple

N = r"\d{1,9}"
RANK = r"\d{1,7}"
DATE = r"\d{4}[-/]\d\d[-/]\d\d[T _]"
TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"


class Says(enum.Enum):
    """The named groups of a rule's pattern give the details.

    A process is named by `rank`, `engine_rank`, `local`, `pid`, or Slurm's `tasks`.
    """

    NOTHING = enum.auto()
    """It shows that this is a job's log, and is not worth quoting."""
    LAUNCH = enum.auto()
    """A launcher begins. It prints this before any of its ranks can fail."""
    STARTED = enum.auto()
    """A process has been started."""
    NODE = enum.auto()
    """This is node `node_rank` of `nodes`, each with `per_node` ranks."""
    PROGRESS = enum.auto()
    """A server has done some work."""
    EXIT = enum.auto()
    """A process ended with `code` or `signal`, on `host`. With neither, it vanished."""
    STOPPING = enum.auto()
    """The launcher tells a process to stop."""
    STEP_ENDING = enum.auto()
    """The launcher will kill whatever is left."""
    OUT_OF_MEMORY = enum.auto()
    NODE_FAILED = enum.auto()
    """The node `host` did, if that is known."""
    STOPPED = enum.auto()
    """The job was stopped from outside, for the rule's `reason`."""
    TIME_LIMIT = enum.auto()
    FINISHED = enum.auto()
    """The program says that its work is done. It may still fail."""
    SUCCEEDED = enum.auto()
    """A launcher says that a process, or else the whole job, exited with status 0."""


class Trait(enum.Flag):
    NONE = 0
    STARTS_RANKS = enum.auto()
    """The writer starts several ranks on its node, so a task around it is no rank."""
    AROUND_LAUNCHERS = enum.auto()
    """The writer may have started launchers, and then its ranks are not torch's."""
    VAGUE = enum.auto()
    """It may be about a launcher or a bystander, so it counts only where nothing else failed."""
    FOLLOW_UP = enum.auto()
    """It is also printed of a bystander when another process has raised an error."""
    LAST_WORD = enum.auto()
    """The writer exits after it, with all of its processes."""
    OF_ITSELF = enum.auto()
    """The line has the prefixes of the process that ended."""
    ONCE_PER_RANK = enum.auto()
    """A second one for the same rank is of another run."""
    IN_TRACEBACK = enum.auto()
    """The line is also the last of a traceback."""


class Rule(NamedTuple):
    mark: str
    """Plain ASCII that the first line holds, at least four characters. Only such lines are read."""
    pattern: str
    says: Says
    traits: Trait = Trait.NONE
    lines: int = 1
    """If more, the pattern sees up to so many lines joined, with all spacing as one space."""
    reason: str = ""
    advice: str = ""


class Dialect(NamedTuple):
    name: str
    rules: tuple[Rule, ...] = ()
    """The first that matches a line counts."""
    prefixes: tuple[str, ...] = ()
    """Patterns for the start of a line. prefixes.py explains their named groups."""
    fatal_titles: tuple[str, ...] = ()
    """Plain text, on or just above a traceback's first line, which says that nothing caught it."""
    wrappers: tuple[str, ...] = ()
    """Patterns for `Type: message` of the errors that only say that another process failed."""
