"""How the other attempts in an input are named."""

from rich.text import Text

from rankscope.core.model.finding import Finding, title_of
from rankscope_tui.looks import ACCENT, SEVERITIES, WARNING, plain
from rankscope_tui.reading import Reading


def finding_line(finding: Finding) -> Text:
    return Text.assemble(_heading(finding), "  ", plain(finding.summary))


def _heading(finding: Finding) -> Text:
    """Reports call another attempt a gap, since it was not read."""
    attempt, failure = finding._focus.attempt, finding._focus.failure
    if attempt and failure:
        return Text(f"! {failure.upper()} in attempt {attempt}", WARNING)
    if attempt:
        return Text(f"i ATTEMPT {attempt}", ACCENT)
    sign, style = SEVERITIES[finding.severity]
    return Text(f"{sign} {title_of(finding)}", style)


def attempt_labels(reading: Reading) -> list[Text]:
    """The oldest first."""
    labels = {finding._focus.attempt: finding_line(finding) for finding in reading.findings}
    labels[reading.attempt] = Text(f"  Attempt {reading.attempt}, in view", "bold")
    numbers = range(1, reading.attempts + 1)
    return [labels.get(number) or Text(f"  Attempt {number}") for number in numbers]
