"""The hints of the summary, as findings."""

from collections.abc import Iterable

from rankscope.core.model import tables
from rankscope.core.model.finding import Finding
from rankscope.core.model.run import Run

_EVIDENCE = (tables.STEPS, tables.SPANS, tables.DEVICE_EVENTS)


def analyze(run: Run) -> Iterable[Finding]:
    ranks = [rank for rank in run if any(map(rank.has, _EVIDENCE))]
    if not ranks:
        return []
    # Logs and Flight Recorder dumps have no use for these, and should not wait for the import.
    from rankscope_profiler.summary.activity import Activity
    from rankscope_profiler.summary.hints import losses_of, merged
    from rankscope_profiler.summary.hints.screening import may_have_hints
    from rankscope_profiler.summary.what_if.losses import for_the_whole_job

    if not may_have_hints(run, ranks):
        return []
    losses = {rank.number: losses_of(Activity(run, rank)) for rank in ranks}
    return [hint.finding for hint in merged(run, for_the_whole_job(run, losses, workers=False))]
