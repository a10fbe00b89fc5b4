"""What `summary` and `diff` make of a run, for the commands and for the API."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from rankscope.core.errors import UsageError
from rankscope.core.model.run import Run
from rankscope.core.ranges import whole_numbers
from rankscope.summaries import memory_holders
from rankscope.verdict import find_all
from rankscope_profiler.summary import hint_findings
from rankscope_profiler.summary.overview import Summary, summarize


def summarize_run(run: Run, rank: int | None = None, steps: Iterable[int] | None = None) -> Summary:
    chosen = None if steps is None else whole_numbers(steps, "steps")
    # The summary works the hints out for its steps.
    findings = find_all(run, without=hint_findings.analyze)
    return summarize(run, rank, memory_holders, steps=chosen, findings=findings)


def compare_runs(before: Run, after: Run, threshold: float | None) -> dict[str, Any]:
    from rankscope_profiler.diff.comparison import compare

    is_percentage = isinstance(threshold, numbers.Real) and 0 <= threshold < math.inf
    if threshold is not None and not is_percentage:
        raise UsageError(f"threshold must be a percentage from 0 up, such as 5, not {threshold!r}")
    return compare(before, after, strict=threshold is not None).as_json(threshold)
