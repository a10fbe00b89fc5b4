"""The moments at which the replicas of a tensor parted."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rankscope.core.model.tables import Rows
from rankscope_sanitizer.drift.analysis.history import Copy, TensorKey
from rankscope_sanitizer.drift.analysis.replicas import Alignment


@dataclass(frozen=True)
class Side:
    """One rank's tensor, with the rows of its history before and after the replicas parted."""

    copy: Copy
    before: int | None
    after: int

    @property
    def checks(self) -> tuple[int, int]:
        checks = self.copy.history.checks
        return -1 if self.before is None else int(checks[self.before]), int(checks[self.after])

    @property
    def steps(self) -> tuple[int, int]:
        """Where nothing counts steps, each check stands for one."""
        steps = self.copy.history.steps
        if not steps.any():
            return self.checks
        return -1 if self.before is None else int(steps[self.before]), int(steps[self.after])


@dataclass(frozen=True)
class Divergence:
    tensor: TensorKey
    camps: list[list[Side]]
    """The ranks that agree with each other, the most first."""
    is_lasting: bool
    """They were not made equal again, and stayed apart for longer than ever before."""
    unchecked: int
    """The replicas that have no check of that moment."""

    @property
    def sides(self) -> list[Side]:
        return [side for camp in self.camps for side in camp]

    @property
    def step(self) -> int:
        return max(camp[0].steps[1] for camp in self.camps)


def divergences(
    tensor: TensorKey, copies: Sequence[Copy], alignment: Alignment
) -> Iterator[Divergence]:
    sums = np.stack(
        [
            np.where(rows < 0, 0, copy.history.column(copy.slot)[rows])
            for copy, rows in zip(copies, alignment.rows, strict=True)
        ]
    )
    differs = ((sums != sums.max(0)) & (sums != 0)).any(0)
    if not differs.any():
        return
    agrees = ~differs & (sums != 0).all(0)
    compared = np.flatnonzero(differs | agrees)
    edges = np.flatnonzero(np.diff(differs[compared], prepend=False, append=False))
    longest_healed = 0
    for start, end in zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True):
        moment = int(compared[start])
        before = int(compared[start - 1]) if start else None
        # Ranks that no longer exchange anything have gone their own ways on purpose.
        is_talking = before is None or alignment.positions[-1] > alignment.positions[before]
        is_lasting = end == len(compared) and end - start > longest_healed
        longest_healed = max(longest_healed, end - start)
        if is_talking:
            camps = _camps(copies, alignment.rows, sums[:, moment], before, moment)
            yield Divergence(tensor, camps, is_lasting, len(copies) - sum(map(len, camps)))


def _camps(
    copies: Sequence[Copy], rows: Rows, sums: Rows, before: int | None, moment: int
) -> list[list[Side]]:
    camps = collections.defaultdict(list)
    for copy, own, value in zip(copies, rows, sums.tolist(), strict=True):
        if value:
            side = Side(copy, None if before is None else int(own[before]), int(own[moment]))
            camps[value].append(side)
    return sorted(camps.values(), key=len, reverse=True)
