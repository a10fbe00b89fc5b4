"""Recognises a finding when it is found again, with other figures, more ranks or its line."""

from collections.abc import Iterable
from dataclasses import dataclass

from rankscope.core.model.finding import Finding, Kind

FAILURES = (Kind.MISMATCH, Kind.CRASH, Kind.DEADLOCK, Kind.STALL, Kind.HANG)
_KNOWN_BY_LINE = (Kind.LEAK, Kind.RESOURCE_LEAK, Kind.TRAINING_BUG, Kind.NAN, Kind.RACE)
_EVENTS = (*FAILURES, Kind.SPIKE)
"""These can happen again on the same ranks. Of the others, the step is an estimate that moves."""


@dataclass(frozen=True)
class Fingerprint:
    kind: Kind
    step: int | None
    ranks: frozenset[int]
    culprits: frozenset[int]
    lines: tuple[tuple[str, int], ...]

    @staticmethod
    def of(finding: Finding) -> "Fingerprint":
        ranks = frozenset((*finding.culprits, *finding.suspects))
        lines = tuple((location.file, location.line) for location in finding.locations)
        return Fingerprint(finding.kind, finding.step, ranks, frozenset(finding.culprits), lines)

    def is_among(self, others: Iterable["Fingerprint"]) -> bool:
        """Not if it convicts another rank, unless the fault is that of a line, which all run."""
        same = [other for other in others if self.matches(other)]
        convicted = frozenset().union(*(other.culprits for other in same))
        return bool(same) and (self.kind in _KNOWN_BY_LINE or self.culprits <= convicted)

    def matches(self, other: "Fingerprint") -> bool:
        if self.kind is not other.kind:
            return False
        if self.kind in _EVENTS and self.step != other.step:
            return False
        if self.kind in _KNOWN_BY_LINE:
            if self.lines and other.lines:  # of two lines that leak, either may lead
                return self.lines[0] in other.lines or other.lines[0] in self.lines
            if not self.lines and not other.lines:
                return True
        return not self.ranks or not other.ranks or not self.ranks.isdisjoint(other.ranks)
