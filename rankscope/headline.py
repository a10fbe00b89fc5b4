"""What to say first of a job in which no error was found. "No problem found" is a claim too."""

from collections.abc import Sequence
from typing import NamedTuple

from rankscope.core.model import tables
from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.outcome import Checked, EarlierFailure, Result, outcome_of
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Run
from rankscope.core.model.values import STEP_VALUES
from rankscope.core.text import counted

_SUBJECTS = (
    (tables.COLLECTIVES, "collectives"),
    (tables.STEPS, "step times"),
    (tables.SAMPLES, "stacks"),
    (tables.DEVICE_EVENTS, "GPU work"),
    (tables.MEMORY, "memory"),
    (STEP_VALUES, "the loss and the updates"),
)


class Headline(NamedTuple):
    text: str
    is_good: bool
    details: tuple[str, ...]
    """The line that shows how the job ended, and what was checked."""


def headline(run: Run, findings: Sequence[Finding], *, had_findings: bool = False) -> Headline:
    """`had_findings`: something was reported while the job ran, which may have passed since."""
    outcome = outcome_of(run)
    scope = f" in {counted(len(run.ranks), 'rank')}" if run.ranks else ""
    has_findings = any(
        finding.severity != "info" or finding.kind is Kind.PAUSE for finding in findings
    )
    text = {
        Result.FINISHED: f"No {'error' if has_findings else 'problem'} found{scope}.",
        Result.FAILED: "The job failed, and these files do not show why.",
        Result.CUT_SHORT: f"The job was cut short, with no error{scope} until then.",
        Result.RUNNING: f"No error so far{scope}. The job is still running.",
        Result.UNKNOWN: f"No error seen{scope}, but these files do not show how the job ended.",
    }[outcome.result]
    is_good = outcome.result in (Result.FINISHED, Result.RUNNING)
    if outcome.result is Result.FINISHED and had_findings and not has_findings:
        text, is_good = "The job finished, after the trouble that was reported above.", False
    elif outcome.result is Result.FINISHED and run.facts.of(EarlierFailure):
        text, is_good = (
            f"The last attempt finished with no error{scope}. An earlier one failed.",
            False,
        )
    details = [str(outcome.quote)] if outcome.quote else []
    return Headline(text, is_good, (*details, *_checked(run)))


def _checked(run: Run) -> list[str]:
    subjects = [
        subject
        for table, subject in _SUBJECTS
        if any(len(rank.table(table, keep=False)) for rank in run)
    ]
    if any(rank.ending.fate not in (Fate.UNKNOWN, Fate.RUNNING, Fate.DETACHED) for rank in run):
        subjects.append("how each rank ended")
    subjects += [subject for checked in run.facts.of(Checked) for subject in checked.subjects]
    return [f"Checked: {', '.join(subjects)}."] if subjects else []
