"""What the app is handed, and what its screens share."""

import copy
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from rankscope.core.errors import InputError, UsageError
from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Run
from rankscope.core.ranges import parse_ranges
from rankscope.core.text import name_ranks

T = TypeVar("T")

_ALL_SHOWN_UP_TO = 8
_SHOWN_OF_MANY = 4
_MOST_KEPT = 48


class Excerpt(NamedTuple):
    """The part of a run to export. None stands for all."""

    ranks: tuple[int, ...] | None = None
    steps: tuple[int, ...] | None = None
    window: tuple[int, int] | None = None
    """On the aligned clock."""


class NoDumpYet(InputError):
    """The input cannot be read, but a job that is starting would leave it like this."""


Progress = Callable[[str, int, int], None]
Exporter = Callable[[Run, Sequence[Finding], Excerpt], str]
"""Returns what to call the file that it wrote."""


class Source(Protocol):
    """The input."""

    name: str
    can_reload: bool

    def read(self, progress: Progress, attempt: int | None, in_haste: bool) -> "Reading":
        """Runs in another thread. Without `attempt`, it reads the one that `analyze` would.

        In haste it may keep the findings of an earlier reading, and bounds their cost itself.
        """

    def dump_names(self) -> frozenset[str]:
        """A quick look, to notice that a job has started again."""


class Reading:
    """One load of the input. A running job is read again and again."""

    def __init__(
        self,
        run: Run,
        findings: Sequence[Finding],
        *,
        headline: tuple[str, bool, tuple[str, ...]] | None = None,
        attempt: int = 1,
        attempts: int = 1,
        began: int = 0,
        analysis_s: float = 0,
    ) -> None:
        self.run, self.findings = run, findings
        self.headline = headline
        """Where no finding is an error: what to say, whether that is good news, and details."""
        self.attempt, self.attempts = attempt, attempts
        self.began = began
        """When the load began, by this machine's clock."""
        self.analysis_s = analysis_s
        """The processor time that the findings took."""
        self.finding = findings[0] if findings else None
        """The one in view, which alone gives ranks their `roles`."""
        self.roles = _roles_in(self.finding)
        self.lock = threading.Lock()
        """A `Run` decodes on first use, which only one thread may do at a time."""
        self._derived = functools.lru_cache(_MOST_KEPT)(lambda compute, *rest: compute(run, *rest))

    def about(self, finding: Finding) -> "Reading":
        """The same load, with another of its findings in view. That may be from an earlier load."""
        same = [other for other in self.findings if other is finding]
        same = same or [other for other in self.findings if identity(other) == identity(finding)]
        if not same or same[0] is self.finding:
            return self
        reading = copy.copy(self)
        reading.finding, reading.roles = same[0], _roles_in(same[0])
        return reading

    def derived(self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """`compute(run, *arguments)`, kept for a while. Call this with the lock held."""
        result: T = self._derived(compute, *arguments)
        return result

    @functools.cached_property
    def is_live(self) -> bool:
        """A rank runs, or may run on another host."""
        return any(
            rank.ending.fate is Fate.RUNNING
            or (rank.ending.fate is Fate.UNKNOWN and rank.process.clock and rank.process.pid)
            for rank in self.run
        )

    @functools.cached_property
    def numbers(self) -> list[int]:
        return sorted(self.run.ranks)

    @property
    def sample_of_ranks(self) -> tuple[int, ...]:
        """All of a few ranks. Of many, the blamed and some to compare them with."""
        if len(self.numbers) <= _ALL_SHOWN_UP_TO:
            return tuple(self.numbers)
        blamed = [number for number in self.roles if number in self.run.ranks]
        chosen = dict.fromkeys([*blamed[: _SHOWN_OF_MANY // 2], *self.numbers[:_SHOWN_OF_MANY]])
        return tuple(chosen)[:_SHOWN_OF_MANY]

    def ranks_named(self, text: str) -> tuple[int, ...]:
        """Those of the input's ranks that a list such as `0-3,7` names."""
        ranges = parse_ranges(text) if text else []
        chosen = tuple(rank for rank in self.numbers if any(rank in span for span in ranges))
        if ranges and not chosen:
            raise UsageError(f"The input has none of those; it has {name_ranks(self.numbers)}")
        return chosen


def _roles_in(finding: Finding | None) -> dict[int, str]:
    if finding is None or finding.severity == "info":
        return {}
    return dict.fromkeys(finding.culprits, "culprit") | dict.fromkeys(finding.suspects, "suspect")


def identity(finding: Finding) -> Hashable:
    """Equal for what is the same finding in the next reading of a running job."""
    if finding.severity == "error":
        return finding.kind, finding.culprits
    lines = tuple(location.frame for location in finding.locations[:1])
    return finding.kind, finding.culprits, lines, finding.kind is Kind.GAP and finding.summary


@dataclass
class Place:
    """What the user is looking at, which stays the same from screen to screen."""

    rank: int = 0
    first_rank: int | None = None
    """The rank that the app began with, until the user asks for one."""
    chosen: tuple[int, ...] = ()
    step: int = 0
    """The one that is shown beside a typical step."""

    def ranks_to_compare(self, reading: Reading) -> tuple[int, ...]:
        wanted = {*(self.chosen or reading.sample_of_ranks), self.rank}
        return tuple(sorted(number for number in wanted if number in reading.run.ranks))

    def rank_and_others(self, reading: Reading, most: int) -> tuple[int, ...]:
        """The current rank comes first."""
        others = [number for number in self.ranks_to_compare(reading) if number != self.rank]
        return self.rank, *others[: most - 1]
