"""What holds more or less memory at one run's peak than at another's."""

import collections
from collections.abc import Callable
from dataclasses import dataclass

from rankscope.core.model.frames import Frame, Line, line_of
from rankscope.core.model.run import Run
from rankscope.core.text import byte_size
from rankscope_profiler.summary.memory import memory_figures
from rankscope_profiler.summary.peak_memory import Peak, peaks_of
from rankscope_profiler.summary.text.memory import NO_LINE, role_label
from rankscope_profiler.summary.text.page import Page

_LEAST_SHARE = 0.01
"""Of the higher peak. Less may be only the moment at which each peak was caught."""


@dataclass(frozen=True)
class HolderChange:
    name: str | None
    """A line. None for all of the role, in `PeakChanges.roles`, or for bytes that have no line."""
    role: str
    before_bytes: int
    after_bytes: int

    @property
    def difference(self) -> int:
        return self.after_bytes - self.before_bytes


@dataclass(frozen=True)
class PeakChanges:
    """Of the rank with the highest peak in each run. The largest differences come first."""

    phase_before: str | None
    phase_after: str | None
    roles: list[HolderChange]
    lines: list[HolderChange]


def peak_changes(
    before_run: Run, after_run: Run, moved: Callable[[Frame], Frame]
) -> PeakChanges | None:
    """`moved` gives a line of the run before the number that it has after."""
    before, after = _highest_peak(before_run), _highest_peak(after_run)
    if not before or not after or (before.device is None) != (after.device is None):
        return None
    least = _LEAST_SHARE * max(before.bytes, after.bytes)
    roles = [
        HolderChange(None, role, size, after.bytes_by_role[role])
        for role, size in before.bytes_by_role.items()
    ]
    held_before, held_after = _by_line(before, moved), _by_line(after, lambda frame: frame)
    lines = [
        HolderChange(*key, held_before[key], held_after[key]) for key in held_before | held_after
    ]
    return PeakChanges(before.phase, after.phase, _notable(roles, least), _notable(lines, least))


def peak_changes_section(page: Page, changes: PeakChanges, top: int) -> None:
    if not changes.roles and not changes.lines:
        return
    if changes.phase_before and changes.phase_after not in (None, changes.phase_before):
        page.say(f"The peak moved from {changes.phase_before} to {changes.phase_after}.")
    page.table(
        ("change", "before", "after", "kind"),
        ((*_sizes(change), role_label(change.role)) for change in changes.roles),
    )
    if any(change.name for change in changes.lines):
        rows = (
            (*_sizes(change), role_label(change.role), change.name or NO_LINE)
            for change in changes.lines[:top]
        )
        page.table(("change", "before", "after", "kind", "allocated at"), rows)


def _highest_peak(run: Run) -> Peak | None:
    figures = {rank: memory for rank in run if (memory := memory_figures(rank))}
    if not figures:
        return None
    peaks = peaks_of(run, max(figures, key=lambda rank: figures[rank].peak_allocated_bytes))
    return max(peaks, key=lambda peak: (peak.device is not None, peak.bytes), default=None)


def _by_line(
    peak: Peak, moved: Callable[[Frame], Frame]
) -> collections.Counter[tuple[str | None, str]]:
    held: collections.Counter[tuple[str | None, str]] = collections.Counter()
    for holder in peak.lines:
        line = line_of(holder.stack)
        name = str(Line(moved(line.user), line.library)) if line else None
        held[name, holder.role] += holder.bytes
    return held


def _notable(changes: list[HolderChange], least: float) -> list[HolderChange]:
    notable = [change for change in changes if abs(change.difference) >= least]
    return sorted(notable, key=lambda change: -abs(change.difference))


def _sizes(change: HolderChange) -> tuple[str, str, str]:
    sign = "+" if change.difference > 0 else "-"
    difference = sign + byte_size(abs(change.difference))
    return difference, byte_size(change.before_bytes), byte_size(change.after_bytes)
