"""Holds back what the analyzers find in a running job, until it has lasted.

They judge a record as if it were whole. In a running job a cache that fills looks like a leak, a
rank that warms up like a straggler, and the ranks are read at different moments.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN
from rankscope.watch.monitoring.fingerprint import FAILURES, Fingerprint


class _Trial(NamedTuple):
    """For how long a finding must go on being found."""

    seconds: float
    steps: int


_TRENDS = {
    Kind.STRAGGLER: _Trial(10, 20),
    Kind.LEAK: _Trial(60, 100),
    Kind.RESOURCE_LEAK: _Trial(60, 100),
    Kind.TRAINING_BUG: _Trial(60, 100),
}
_SECOND_LOOK = _Trial(1, 0)
_LONGEST_TRIAL_S = 600


class _Candidate(NamedTuple):
    fingerprint: Fingerprint
    due_time: float
    due_step: int


class Confirmation:
    def __init__(self) -> None:
        self._candidates: list[_Candidate] = []

    def confirmed(self, run: Run, findings: Sequence[Finding], now: float) -> list[Finding]:
        """Call it with all that each look finds. What one look does not find starts anew."""
        step = max((rank.process.step for rank in run), default=0)
        earlier, self._candidates = self._candidates, []
        confirmed = []
        for finding in findings:
            if not _can_be_judged(run, finding):
                continue
            fingerprint = Fingerprint.of(finding)
            same = (known for known in earlier if _is_unchanged(known.fingerprint, fingerprint))
            candidate = next(same, None) or _new_candidate(run, finding, now, step)
            self._candidates.append(candidate)
            if now >= candidate.due_time and step >= candidate.due_step:
                confirmed.append(finding)
        return confirmed


def _can_be_judged(run: Run, finding: Finding) -> bool:
    # Whether a wait is a failure is the watcher's to say. Suspects may be cleared by unseen ranks.
    is_wait = finding.kind in FAILURES and finding.kind is not Kind.MISMATCH
    is_guess = not finding.culprits and bool(run.missing_ranks)
    return finding.severity != "info" and not is_wait and not is_guess


def _is_unchanged(earlier: Fingerprint, later: Fingerprint) -> bool:
    if later.kind is Kind.STRAGGLER:  # a rank that joins must stand its own trial
        return earlier.matches(later) and earlier.ranks == later.ranks
    return earlier.matches(later) and earlier.ranks <= later.ranks


def _new_candidate(run: Run, finding: Finding, now: float, step: int) -> _Candidate:
    seconds, steps = _TRENDS.get(finding.kind, _SECOND_LOOK)
    if finding.kind in _TRENDS:  # it must last as long again
        seconds = max(seconds, min(_age_s(run, finding), _LONGEST_TRIAL_S))
    due_step = step + steps if step > 0 else step
    return _Candidate(Fingerprint.of(finding), now + seconds, due_step)


def _age_s(run: Run, finding: Finding) -> float:
    focus = finding._focus
    if focus.time == UNKNOWN or focus.rank is None:
        return 0
    return (run.ranks[focus.rank].process.last_seen - focus.time) / 1e9
