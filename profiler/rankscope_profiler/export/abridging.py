"""Cuts the trace of many ranks down to what a viewer can open, and says what that leaves out."""

from collections.abc import Sequence

from rankscope.core.model.finding import Finding
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import counted, name_ranks
from rankscope_profiler.export.markers import time_of
from rankscope_profiler.export.selection import DRAWN_TABLES, Selection

MOST_EVENTS = 1_000_000
_MOST_RANKS_NEVER_CUT = 8
_MOST_LEADING_RANKS = 8
_MOST_RANKS = 1024
_ADVICE = "Ranks that you name with --ranks are exported whole; --steps chooses another time."


def abridge_trace(run: Run, selection: Selection, findings: Sequence[Finding]) -> str:
    """The leading ranks get half of the events. The others keep only the moments that matter."""
    if len(selection.ranks) <= _MOST_RANKS_NEVER_CUT or not _has_too_many_events(selection):
        return ""
    leading = _leading_ranks(run, findings)
    others = [rank for rank in run if rank not in leading]
    left_out = others[_MOST_RANKS - len(leading) :]
    del others[_MOST_RANKS - len(leading) :]
    alarms = [finding for finding in findings if finding.severity != "info"]
    moments = [time for finding in alarms[:1] if (time := time_of(run, selection, finding))]
    for ranks in (leading, others):
        for rank in ranks:
            selection.keep_nearest(rank, moments, MOST_EVENTS // 2 // len(ranks))
    selection.bystanders = {rank.number for rank in others} & selection.nearby.keys()
    selection.ranks = sorted(leading + others, key=lambda rank: rank.number)

    whole = [rank.number for rank in selection.ranks if rank.number not in selection.nearby]
    kept = "the first finding and the end" if moments else "the end"
    sentences = ["The whole run is too large for a viewer."]
    if whole:
        sentences.append(f"The trace has all of {name_ranks(whole)}.")
    if selection.nearby:
        sentences.append(f"Of {name_ranks(selection.nearby)} it has only the time around {kept}.")
    if left_out:
        sentences.append(f"It leaves out {name_ranks(rank.number for rank in left_out)}.")
    return " ".join([*sentences, _ADVICE])


def abridge_flame_graphs(run: Run, selection: Selection, findings: Sequence[Finding]) -> str:
    if not run.is_large:
        return ""
    selection.ranks = _leading_ranks(run, findings)
    kept = name_ranks(rank.number for rank in selection.ranks)
    return (
        f"Of {counted(len(run.ranks), 'rank')}, the file has only {kept}. --ranks chooses others."
    )


def _has_too_many_events(selection: Selection) -> bool:
    count = 0
    for rank in selection.ranks:
        count += sum(len(selection.choose(rank, table).rows) for table in DRAWN_TABLES)
        if count > MOST_EVENTS:
            return True
    return False


def _leading_ranks(run: Run, findings: Sequence[Finding]) -> list[Rank]:
    """Those that the findings blame, the most urgent first, and one that none of them blames."""
    blamed = dict.fromkeys(
        number
        for finding in findings
        for number in (*finding.culprits, *finding.suspects)
        if number in run.ranks
    )
    typical = [rank.number for rank in run if rank.number not in blamed][:1]
    numbers = [*blamed][: _MOST_LEADING_RANKS - len(typical)] + typical
    return [run.ranks[number] for number in numbers]
