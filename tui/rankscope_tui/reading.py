"""What the app is handed, and what its screens share."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from rankscope.core.model.finding import Finding
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Run

T = TypeVar("T")

_ALL_SHOWN_UP_TO = 8
_SHOWN_OF_MANY = 4
_MOST_KEPT = 32


class Excerpt(NamedTuple):
    """The part of a run to export. None stands for all."""

    ranks: tuple[int, ...] | None = None
    steps: tuple[int, ...] | None = None
    window: tuple[int, int] | None = None
    """On the aligned clock."""


Progress = Callable[[str, int, int], None]
Loader = Callable[[Progress], tuple[Run, Sequence[Finding]]]
Exporter = Callable[[Run, Sequence[Finding], Excerpt], str]
"""Returns the name of the file that it wrote."""


class Reading:
    """One load of the input. A running job is read again and again."""

    def __init__(self, run: Run, findings: Sequence[Finding]) -> None:
        self.run = run
        self.findings = findings
        self.lock = threading.Lock()
        """A `Run` decodes on first use, which only one thread may do at a time."""
        self._derived = functools.lru_cache(_MOST_KEPT)(lambda compute, *rest: compute(run, *rest))

    def derived(self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """`compute(run, *arguments)`, kept for a while. Call this with the lock held."""
        found: T = self._derived(compute, *arguments)
        return found

    @functools.cached_property
    def is_live(self) -> bool:
        """A rank runs, or may run on another host."""
        return any(
            rank.ending.fate is Fate.RUNNING
            or (rank.ending.fate is Fate.UNKNOWN and rank.process.clock and rank.process.pid)
            for rank in self.run
        )

    @functools.cached_property
    def roles(self) -> dict[int, str]:
        """ "culprit" or "suspect", for the ranks that an error or a warning names."""
        roles: dict[int, str] = {}
        for finding in self.findings:
            if finding.severity != "info":
                for number in finding.culprits:
                    roles[number] = "culprit"
                for number in finding.suspects:
                    roles.setdefault(number, "suspect")
        return roles

    @functools.cached_property
    def numbers(self) -> list[int]:
        return sorted(self.run.ranks)

    @functools.cached_property
    def sample_of_ranks(self) -> tuple[int, ...]:
        """All of a few ranks. Of many, the blamed and some to compare them with."""
        if len(self.numbers) <= _ALL_SHOWN_UP_TO:
            return tuple(self.numbers)
        blamed = [number for number in self.roles if number in self.run.ranks]
        chosen = dict.fromkeys([*blamed[: _SHOWN_OF_MANY // 2], *self.numbers[:_SHOWN_OF_MANY]])
        return tuple(chosen)[:_SHOWN_OF_MANY]


@dataclass
class Place:
    """The ranks that the user is looking at, which stay the same from screen to screen."""

    rank: int = 0
    chosen: tuple[int, ...] = ()

    def ranks_to_compare(self, reading: Reading) -> tuple[int, ...]:
        wanted = {*(self.chosen or reading.sample_of_ranks), self.rank}
        return tuple(sorted(number for number in wanted if number in reading.run.ranks))
