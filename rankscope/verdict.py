"""Runs every analyzer on a `Run`, and puts the findings in the order in which to read them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rankscope import catalog
from rankscope.core.finding import Finding, Machine, as_json, urgency
from rankscope.core.process import Process
from rankscope.core.run import Run
from rankscope.core.text import capitalized, name_ranks

SCHEMA = 1


def find_all(run: Run) -> list[Finding]:
    findings = [finding for analyze in catalog.analyzers() for finding in analyze(run)]
    # Last, because decoding a table for an analyzer can uncover a gap.
    findings += _gaps(run)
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
    return {"schema": SCHEMA, "ranks": sorted(run.ranks), "findings": [*map(as_json, findings)]}


def has_error(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _gaps(run: Run) -> list[Finding]:
    ranks_with: dict[tuple[str, str], set[int]] = {}
    for gap in run.gaps:
        ranks = ranks_with.setdefault((gap.text, gap.advice), set())
        ranks.update([] if gap.rank is None else [gap.rank])
    if run.missing_ranks:
        ranks_with["no record in this input", ""] = set(run.missing_ranks)
    return [
        Finding(
            "gap", capitalized(f"{name_ranks(ranks)}: {text}" if ranks else text), advice=advice
        )
        for (text, advice), ranks in ranks_with.items()
    ]
