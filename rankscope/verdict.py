"""Runs every analyzer on a `Run`, and puts the findings in the order in which to read them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from rankscope import catalog
from rankscope.core.dump.other_attempt import OtherAttempt
from rankscope.core.model.analyzer import Analyzer
from rankscope.core.model.finding import Finding, Focus, Kind, Machine, as_json, urgency
from rankscope.core.model.outcome import EarlierFailure, outcome_of
from rankscope.core.model.process import Process
from rankscope.core.model.run import Gap, Run
from rankscope.core.text import capitalized, counted, name_ranks
from rankscope_flight_recorder.earlier import with_earlier_mismatches
from rankscope_flight_recorder.readers import logs
from rankscope_flight_recorder.readers.logs import job_findings
from rankscope_flight_recorder.verdict import failures

SCHEMA = 1
_MOST_ATTEMPTS_NAMED = 5


def find_all(run: Run, *, without: Analyzer | None = None) -> list[Finding]:
    has_only_logs = run.formats == [logs.READER.name]
    analyzers = catalog.log_analyzers() if has_only_logs else catalog.analyzers()
    findings = [one for analyze in analyzers if analyze is not without for one in analyze(run)]
    if not has_error(findings):
        findings += job_findings.last_resort(run)
    findings = with_earlier_mismatches(run, findings)
    # Last, because decoding a table for an analyzer can uncover a gap.
    findings += [*_gaps(run), *_other_attempts(run)]
    return sorted((complete(run, finding) for finding in findings), key=urgency)


def complete(run: Run, finding: Finding) -> Finding:
    """Adds the machines, and the evidence that other packages have for it."""
    more = [line for explain in catalog.explainers() for line in explain(run, finding)]
    machines = []
    for number in sorted({*finding.culprits, *finding.suspects}):
        process = run.ranks[number].process if number in run.ranks else Process()
        machines.append(Machine(number, process.host, process.pid, process.device))
    return dataclasses.replace(
        finding, evidence=(*finding.evidence, *more), machines=tuple(machines)
    )


def json_report(run: Run, findings: Sequence[Finding]) -> dict[str, Any]:
    result, quote = outcome_of(run)
    return {
        "schema": SCHEMA,
        "ranks": sorted(run.ranks),
        "outcome": result.value,
        "outcome_line": str(quote) if quote else None,
        "findings": [*map(as_json, findings)],
    }


def has_error(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _other_attempts(run: Run) -> Iterator[Finding]:
    others = run.facts.of(OtherAttempt)
    if not others:
        return
    from rankscope.core.dump.reader import run_of

    if unnamed := len(others[:-_MOST_ATTEMPTS_NAMED]):
        yield Finding(
            Kind.GAP, f"{counted(unnamed, 'older attempt')} not read; --attempt selects one"
        )
    for other in others[-_MOST_ATTEMPTS_NAMED:]:
        errors = failures.analyze(run_of(other.attempt))
        if errors:
            run.facts.add(EarlierFailure())
        outcome = (
            f"ended in a {errors[0].kind}: {errors[0].summary}" if errors else "shows no failure"
        )
        name = f"Attempt {other.number}" if other.number else "An earlier attempt"
        advice = f"--attempt {other.number} reads it." if other.number and errors else ""
        focus = Focus(attempt=other.number, failure=errors[0].kind if errors else None)
        summary = f"{name}, started {other.started}, {outcome}"
        yield Finding(Kind.GAP, summary, advice=advice, _focus=focus)


def _gaps(run: Run) -> list[Finding]:
    ranks_with: dict[Gap, set[int]] = {}
    for gap in run.gaps:
        ranks = ranks_with.setdefault(dataclasses.replace(gap, rank=None), set())
        ranks.update([] if gap.rank is None else [gap.rank])
    if missing := run.missing_ranks:
        unnamed = (run.world_size or 0) - len(run.world)
        more = f", nor of {counted(unnamed, 'more rank')}" if unnamed else ""
        ranks_with[Gap(f"no record in this input{more}")] = set(missing)
    findings = []
    for gap, ranks in ranks_with.items():
        summary = capitalized(f"{name_ranks(ranks)}: {gap.text}" if ranks else gap.text)
        focus = Focus(attempt=gap.attempt, failure=Kind.CRASH if gap.has_crashed else None)
        findings.append(Finding(Kind.GAP, summary, advice=gap.advice, _focus=focus))
    return findings
