"""The verdict as text: the answer first, the evidence beside it, then what to do."""

import re
from collections.abc import Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from rankscope.core.model.finding import Finding, title_of, whereabouts
from rankscope.core.model.run import Run
from rankscope.core.text import printable
from rankscope.headline import headline
from rankscope.verdict import has_error

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}


def print_verdict(
    run: Run,
    findings: Sequence[Finding],
    stream: TextIO,
    explore: str = "",
    *,
    had_findings: bool = False,
) -> None:
    lines = []
    if not has_error(findings):
        text, is_good, details = headline(run, findings, had_findings=had_findings)
        lines.append(Text(text, "bold green" if is_good else "bold yellow"))
        lines += [*(Text(f"  {printable(detail)}") for detail in details), Text()]
    for finding in findings:
        lines += [*_finding_lines(finding), Text()]
    lines += [Text(printable(f"  Explore: {explore}"), "dim")] if explore else []
    _print(lines, stream)


def print_findings(findings: Sequence[Finding], stream: TextIO) -> None:
    _print([line for finding in findings for line in (*_finding_lines(finding), Text())], stream)


def _print(lines: list[Text], stream: TextIO) -> None:
    # One write, so that the job's own output cannot land in the middle.
    Console(file=stream, soft_wrap=True).print(Text("\n").join(lines))


def _finding_lines(finding: Finding) -> list[Text]:
    title = title_of(finding)
    summary = re.sub(r"^(Ranks?|The|An?|Every)\b", lambda word: word[0].lower(), finding.summary)
    lines = [Text.assemble((f"{title}: ", _STYLES[finding.severity]), (printable(summary), "bold"))]
    where = whereabouts(finding)[:4]
    for paragraph in (finding.evidence, [*where, *finding.advice.splitlines()]):
        if paragraph:
            lines += [Text()] if finding.severity != "info" else []
            lines += [Text(f"  {printable(line)}".rstrip()) for line in paragraph]
    return lines
