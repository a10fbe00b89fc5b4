"""Races, NaN, drift and spikes. Each can cause the next, and is then reported alone."""

import dataclasses
from collections.abc import Iterator

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.run import Run
from rankscope_sanitizer.drift.analysis.verdict import drift_findings
from rankscope_sanitizer.nan.analysis import verdict as nan
from rankscope_sanitizer.nan.records import Cause
from rankscope_sanitizer.race.analysis.verdict import race_findings
from rankscope_sanitizer.training.analysis.bugs import bug_findings
from rankscope_sanitizer.training.analysis.spike_text import spike_findings

_EFFECTS = {
    "nan": "It also explains the NaN or infinity at step {}.",
    "drift": "It also explains why a parameter drifts at step {}.",
    "spike": "It may also explain the spike at step {}.",
}


def analyze(run: Run) -> Iterator[Finding]:
    causes = race_findings(run)
    faults = nan.faults(run)
    for fault in faults:
        finding, origin = nan.finding_of(run, fault), fault[0].origin
        # A buffer that is read before it is filled holds anything at all.
        raced = [one for one in causes if one.kind == Kind.RACE and origin.rank in one.culprits]
        is_garbage = origin["cause"] != Cause.MADE or any(one.step == finding.step for one in raced)
        if not (is_garbage and _follows_from(finding, raced, causes)):
            causes.append(finding)
    earlier = len(causes)
    for finding in drift_findings(run):
        if not _follows_from(finding, causes[:earlier], causes):
            causes.append(finding)
    earlier = len(causes)
    for spike in spike_findings(run):
        if not _follows_from(spike, causes[:earlier], causes):
            causes.append(spike)
    yield from causes
    yield from bug_findings(run)
    if not faults:
        yield from nan.hints(run)


def _follows_from(effect: Finding, candidates: list[Finding], causes: list[Finding]) -> bool:
    """If so, the cause in `causes` gets a line about it."""
    for cause in candidates:
        if (cause.step or 0) <= (effect.step or 0):
            line = _EFFECTS[effect.kind].format(effect.step)
            evidence = (*cause.evidence, "", line)
            causes[causes.index(cause)] = dataclasses.replace(cause, evidence=evidence)
            return True
    return False
