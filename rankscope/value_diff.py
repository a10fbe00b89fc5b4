"""What `diff --values` prints."""

import json
from typing import TextIO

from rankscope.core.model.run import Run
from rankscope.verdict import complete, has_error, json_report
from rankscope_sanitizer.hashes.analysis.comparison import compare_values


def report_value_diff(first: Run, second: Run, stream: TextIO, *, as_json: bool) -> int:
    """Returns the exit status."""
    comparison = compare_values(first, second)
    findings = [complete(second, finding) for finding in comparison.findings]
    if as_json:
        print(json.dumps(json_report(second, findings), indent=2), file=stream)
    else:
        from rankscope.report import print_findings  # rich takes a while to import

        if not has_error(findings):
            print(f"The two runs are equal in {comparison.scope}.", file=stream)
        if findings:
            print_findings(findings, stream)
    return int(has_error(findings))
