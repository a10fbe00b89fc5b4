"""Mismatches whose collectives the rings no longer hold."""

from dataclasses import replace

from rankscope.core.model.columns import is_message
from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.lasting import DIGESTS
from rankscope.core.model.run import Rank, Run


def with_earlier_mismatches(run: Run, findings: list[Finding]) -> list[Finding]:
    """One cause is one finding, so of mismatches by the same ranks only one is told."""
    recorded = [rank for rank in run if rank.has(DIGESTS)]
    if not any(map(_has_lost_collectives, recorded)):
        return findings
    from rankscope_flight_recorder.earlier.digests import digest_mismatches
    from rankscope_flight_recorder.earlier.reports import reported_mismatches

    merged = list(findings)
    for earlier in reported_mismatches(run):
        present = _same_cause(earlier, merged)
        if present is None:
            merged.append(earlier)
        elif _is_before(earlier, present):
            merged[merged.index(present)] = earlier
    for earlier in digest_mismatches(run):
        present = _same_cause(earlier, merged)
        if present is None:
            merged.append(earlier)
        elif earlier.culprits and not present.culprits and earlier.step == present.step:
            merged[merged.index(present)] = earlier  # the other saw too few ranks to decide
        elif _is_before(earlier, present):
            line = f"The ranks had differed before, by step {earlier.step}: {earlier.summary}."
            merged[merged.index(present)] = replace(present, evidence=(*present.evidence, line))
    return merged


def _has_lost_collectives(rank: Rank) -> bool:
    issued = sum(progress.issued for progress in rank.progress.values())
    outline = rank.outline
    return issued > int(outline.facts["count"][~is_message(outline.kinds)].sum())


def _same_cause(earlier: Finding, findings: list[Finding]) -> Finding | None:
    blamed = {*earlier.culprits, *earlier.suspects}
    for finding in findings:
        if finding.kind is Kind.MISMATCH and blamed & {*finding.culprits, *finding.suspects}:
            return finding
    return None


def _is_before(first: Finding, second: Finding) -> bool:
    return first.step is not None and second.step is not None and first.step < second.step
