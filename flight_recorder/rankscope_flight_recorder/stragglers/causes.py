"""Why a rank was slow in an episode."""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.columns import lengths
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.run import Run
from rankscope.core.model.span_kind import SpanKind
from rankscope.core.model.tables import SPANS, UNKNOWN, Rows
from rankscope.core.text import duration
from rankscope.core.timing.intervals import Intervals
from rankscope.core.timing.roles import over_peers
from rankscope.core.timing.sampled_lines import LineTime, Window, costliest_lines
from rankscope.core.timing.step_times import StepTimes
from rankscope.core.timing.timeline import runs_on_device
from rankscope_flight_recorder.stragglers import devices
from rankscope_flight_recorder.stragglers.cpu_limits import confinement
from rankscope_flight_recorder.stragglers.episodes import Episode

_PEERS_COMPARED = 3
_SPAN_CAUSES = {
    SpanKind.GARBAGE_COLLECTION: (
        "in the garbage collector",
        "Call gc.freeze() after start-up, or gc.disable() and collect on all ranks at the same "
        "step.",
    ),
    SpanKind.COMPILE: (
        "in torch.compile",
        "It compiles again and again. `rankscope summary` shows which guard fails.",
    ),
    SpanKind.DATA_LOADER: (
        "in its DataLoader",
        "Check its share of the data, its storage and its workers.",
    ),
}


class Cause(NamedTuple):
    """Ranks whose causes have the same `text` share a finding."""

    text: str
    """`it is slow at train.py:7 in main`, or empty"""
    advice: str
    evidence: str = ""
    stacks: tuple[Stack, ...] = ()


def cause_of(run: Run, times: StepTimes, episode: Episode) -> Cause:
    if cause := _kept_off_the_cores(times, episode):
        return cause
    window, others = _windows(times, episode)
    lines = costliest_lines(run, window, others)
    lines = [line for line in lines if line.time > episode.delay / 4]
    subject = "it"
    if runs_on_device(window.rank):
        subject = "its host"
        host_lines = devices.without_syncs(run, window.rank, lines)
        if devices.is_device_slow(run, times, episode, bool(host_lines), lines != host_lines):
            return _slow_device(run, times, episode)
        lines = host_lines
    line = lines[0] if lines else None
    if cause := _in_spans(run, episode, subject, window, others, line):
        return cause
    if line is None:
        advice = "No single line stands out: compare its host and the size of its batches."
        return Cause("" if subject == "it" else "its host is slow, not its device", advice)
    where = f"at {user_frame(line.stack)}"
    return Cause(
        f"{subject} is slow {where}",
        "Even out that work between the ranks, or move it off the training loop.",
        _spent(episode, line.time, where),
        (line.stack,),
    )


def _windows(times: StepTimes, episode: Episode) -> tuple[Window, list[Window]]:
    """The slow steps on the rank's host, and what to compare them with."""

    def on_host(row: int, columns: Rows) -> Window:
        rank = times.ranks[row]
        if times.steps[0] == UNKNOWN:
            return Window(rank, Intervals.union(times.start[row, columns], times.end[row, columns]))
        steps = rank.steps
        return Window(rank, Intervals.of(steps, np.isin(steps["step"], times.steps[columns])))

    slow = episode.slow_columns
    if episode.has_replicas:
        others = [on_host(peer, slow) for peer in episode.peers[:_PEERS_COMPARED]]
    else:
        quick = episode.quick_columns(times)
        others = [on_host(episode.row, quick)._replace(weight=len(slow) / max(len(quick), 1))]
    return on_host(episode.row, slow), others


def _kept_off_the_cores(times: StepTimes, episode: Episode) -> Cause | None:
    limit = confinement(times.ranks[episode.row], [times.ranks[peer] for peer in episode.peers])
    descheduled = times.descheduled[[episode.row, *episode.peers]][:, episode.slow_columns]
    extra = max(float(over_peers(descheduled)[0].sum()), limit.throttled_ns if limit else 0)
    if limit is None or 2 * extra < episode.delay:
        return None
    evidence = _spent(episode, min(extra, episode.delay), "ready to run, with no core")
    return Cause(limit.reason, limit.advice, evidence)


def _slow_device(run: Run, times: StepTimes, episode: Episode) -> Cause:
    stretch = devices.slowest_stretch(run, times, episode)
    advice = (
        "Compare its batches with the other ranks'. If they are alike, check the device's clocks "
        "and temperature, and what else runs on it."
    )
    if stretch is None:
        return Cause("its device is slow throughout the step", advice)
    after, until = (user_frame(stack) for stack in (stretch.after, stretch.until))
    where = f"in the work queued after {after and after.place} and up to {until}"
    evidence = _spent(episode, stretch.excess * episode.is_slow.sum(), "between these lines")
    return Cause(f"its device is slow {where}", advice, evidence, (stretch.after, stretch.until))


def _in_spans(
    run: Run,
    episode: Episode,
    subject: str,
    window: Window,
    others: list[Window],
    line: LineTime | None,
) -> Cause | None:
    tables = [each.rank.table(SPANS, keep=False) for each in (window, *others)]
    for kind, (where, advice) in _SPAN_CAUSES.items():
        spans = [
            table[(table["kind"] == kind) & each.times.contains(table["start"])]
            for each, table in zip((window, *others), tables, strict=True)
        ]
        totals = [Intervals.of(rows).total for rows in spans]
        extra = totals[0] - float(np.mean(totals[1:])) * others[0].weight
        # A DataLoader that prefetches on another thread shows on no line of the training thread.
        is_felt = line or kind is not SpanKind.DATA_LOADER or not len(window.rank.samples)
        if is_felt and 2 * extra > episode.delay:
            stack = run.stacks[spans[0]["stack"][lengths(spans[0]).argmax()]]
            if line and kind is SpanKind.DATA_LOADER:
                stack, where = line.stack, f"{where}, at {user_frame(line.stack)}"
            return Cause(
                f"{subject} is slow {where}", advice, _spent(episode, extra, where), (stack,)
            )
    return None


def _spent(episode: Episode, extra: float, where: str) -> str:
    return f"In each, it spent {duration(extra / episode.is_slow.sum())} more {where}."
