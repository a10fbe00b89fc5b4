"""The mismatches that the watcher saw while the rings still held them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.lasting import Reported
from rankscope.core.model.run import Run

_ORIGIN = "This was found while the job ran. The dumps no longer hold these collectives."


def reported_mismatches(run: Run) -> Iterator[Finding]:
    """The best informed first: the watcher speaks before the last rank has arrived."""
    findings = []
    for rank in run:
        for note in rank.notes_of(Reported):
            with contextlib.suppress(msgspec.ValidationError):
                findings.append(msgspec.convert(note.finding, Finding))
    for finding in sorted(findings, key=_ranks_named, reverse=True):
        if finding.kind is Kind.MISMATCH:
            yield replace(finding, evidence=(*finding.evidence, _ORIGIN))


def _ranks_named(finding: Finding) -> int:
    return len({*finding.culprits, *finding.suspects, *finding.victims})
