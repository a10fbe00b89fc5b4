"""The findings, and how each process ended."""

from collections.abc import Sequence

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.finding import Finding
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.text import rank_ranges
from rankscope_profiler.export.model import Bounds, Look, Track, look, slices_between
from rankscope_profiler.export.selection import Selection

_FATES = {
    Fate.UNKNOWN: "last seen",
    Fate.RUNNING: "last seen, still running",
    Fate.DETACHED: "stopped recording",
    Fate.EXITED: "exited",
    Fate.EXCEPTION: "raised an exception",
    Fate.SIGNAL: "ended by a signal",
    Fate.VANISHED: "vanished",
}


def ending_time(rank: Rank, selection: Selection) -> int | None:
    """On the aligned clock. None if it is unknown or outside the selection."""
    time = rank.process.last_seen if rank.ending.time == UNKNOWN else rank.ending.time
    if time == UNKNOWN or (
        selection.steps is not None and rank.process.step not in selection.steps
    ):
        return None
    aligned = int(selection.aligned(rank, np.array([time]))[0])
    first, last = selection.window or (aligned, aligned)
    return aligned if first <= aligned <= last else None


def ending_track(rank: Rank, time: int) -> Track:
    """It also stretches the trace to the end of a hang, and with it every open slice."""
    ending, main = rank.ending, rank.main_thread
    marker = look(
        "stopped by --abort-on-hang" if ending.stopped_by_us else _FATES[ending.fate],
        "process",
        error=": ".join(filter(None, (ending.error_type, ending.message))),
        exit_code=ending.exit_code,
        signal=ending.signal,
        stack="\n".join(map(str, ending.stack or (main.stack if main else ()))),
    )
    return _track("process", [(time, time, marker)])


def margin_track(bounds: Bounds) -> Track | None:
    """An open slice runs to the end of the trace, so one that begins there would be invisible."""
    if bounds.last_opened is None:
        return None
    time = bounds.last_opened + max((bounds.last - bounds.first) // 20, 1000)
    marker = look("what never ended is drawn up to here", "process")
    return _track("margin", [(time, time, marker)]) if time > bounds.last else None


def finding_track(
    run: Run, selection: Selection, findings: Sequence[Finding], bounds: Bounds
) -> Track:
    """An error lasts to the end, since a viewer writes a slice's name on it and not a moment's."""
    marks = []
    is_partial = selection.steps is not None or selection.window is not None
    for finding in findings:
        time = time_of(run, selection, finding)
        if time is None:
            time = bounds.last if finding.severity == "error" else bounds.first
        if bounds.first <= time <= bounds.last or not is_partial:
            start = min(max(time, bounds.first), bounds.last)
            end = bounds.last if finding.severity == "error" else start
            marks.append((start, end, _look_of(finding)))
    return _track("findings", marks)


def time_of(run: Run, selection: Selection, finding: Finding) -> int | None:
    """On the aligned clock."""
    focus = finding._focus
    concerned = (focus.rank, *finding.culprits, *finding.suspects, *finding.victims, *run.ranks)
    rank = next((run.ranks[number] for number in concerned if number in run.ranks), None)
    if rank is None:
        return None
    steps = rank.table(tables.STEPS, keep=False)
    times = steps["start"][steps["step"] == finding.step] if focus.time == UNKNOWN else [focus.time]
    return int(selection.aligned(rank, np.array(times))[0]) if len(times) else None


def _look_of(finding: Finding) -> Look:
    return look(
        f"{finding.kind}: {finding.summary}",
        "finding",
        severity=finding.severity,
        step=finding.step,
        culprits=rank_ranges(finding.culprits),
        suspects=rank_ranges(finding.suspects),
        victims=rank_ranges(finding.victims),
        lines="\n".join(f"{at.file}:{at.line} in {at.function}" for at in finding.locations),
        evidence="\n".join(finding.evidence),
        advice=finding.advice,
    )


def _track(name: str, marks: list[tuple[int, int, Look]]) -> Track:
    slices = slices_between(*np.array([mark[:2] for mark in marks], np.int64).reshape(-1, 2).T)
    slices["look"] = np.arange(len(marks))
    return Track(name, slices, [mark[2] for mark in marks])
