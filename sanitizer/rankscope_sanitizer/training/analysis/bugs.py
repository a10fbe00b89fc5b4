"""Runs the checks of the training loop, and makes one finding of each bug that ranks share."""

import collections

from rankscope.core.model.finding import Finding, Kind, locate, ranks_of
from rankscope.core.model.run import Run
from rankscope.core.quoting import quote_stack
from rankscope.core.text import columns
from rankscope_sanitizer.training.analysis import data_order, modes, resumes
from rankscope_sanitizer.training.analysis.bug import Bug
from rankscope_sanitizer.training.analysis.history import histories
from rankscope_sanitizer.training.analysis.updates import UpdateChecks


def bug_findings(run: Run) -> list[Finding]:
    by_rank = run.once(histories)
    updates = UpdateChecks(by_rank)
    bugs = [*data_order.equal_batches(by_rank), *resumes.lost_state(run, by_rank)]
    for rank, history in by_rank.items():
        of_rank = [
            *updates.bugs(history),
            *modes.bugs(history),
            *data_order.repeated_order(history),
        ]
        bugs += [(rank, bug) for bug in of_rank]
    shared: dict[str, dict[int, Bug]] = collections.defaultdict(dict)
    for rank, bug in bugs:
        shared[bug.name][rank] = bug
    findings = [_finding(run, of_ranks) for of_ranks in shared.values()]
    return sorted(findings, key=lambda finding: finding.step or 0)


def _finding(run: Run, bugs: dict[int, Bug]) -> Finding:
    rank = min(bugs, key=lambda number: (bugs[number].step, number))
    bug = bugs[rank]
    if bug.is_hint:
        return Finding(Kind.HINT, bug.summary, evidence=tuple(bug.evidence), advice=bug.advice)
    sides = []
    table = []
    for label, stack in bug.lines:
        stacks = {
            number: run.stacks[dict(other.lines).get(label, 0)] for number, other in bugs.items()
        }
        sides.append(stacks)
        if run.stacks[stack]:
            table.append((label, *quote_stack(run.stacks[stack], run.ranks[rank])))
    return Finding(
        Kind.TRAINING_BUG,
        bug.summary,
        bug.step,
        ranks_of(bugs),
        locations=tuple(dict.fromkeys(locate(*sides))),
        evidence=(*columns(table), *([""] if table else []), *bug.evidence),
        advice=bug.advice,
    )
