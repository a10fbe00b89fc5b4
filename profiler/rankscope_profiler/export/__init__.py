"""Writes a run as one trace for Perfetto or Chrome, or as flame graphs for speedscope."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rankscope.core.model.finding import Finding, Kind
from rankscope.core.model.run import Run
from rankscope_profiler.export.abridging import abridge_flame_graphs, abridge_trace
from rankscope_profiler.export.destination import open_output, open_writer
from rankscope_profiler.export.drawing import draw_run
from rankscope_profiler.export.selection import Selection
from rankscope_profiler.export.speedscope import SUFFIX, write_speedscope


class Exported(NamedTuple):
    events: int
    left_out: str
    """What was too much for a viewer, and how to get it. Empty if nothing was."""


def export(
    run: Run,
    path: str | os.PathLike[str],
    *,
    ranks: Iterable[int] | None = None,
    steps: Iterable[int] | None = None,
    window: tuple[int, int] | None = None,
    findings: Sequence[Finding] = (),
) -> Exported:
    """`window` is on the aligned clock; what touches it is kept."""
    selection = Selection(run, ranks, steps, window)
    if os.fspath(path).lower().endswith(SUFFIX):
        left_out = abridge_flame_graphs(run, selection, findings) if ranks is None else ""
        with open_output(path, run) as file:
            return Exported(write_speedscope(run, selection, file), left_out)
    left_out = abridge_trace(run, selection, findings) if ranks is None else ""
    if left_out:
        findings = [*findings, Finding(Kind.GAP, left_out)]
    with open_writer(path, run) as writer:
        return Exported(draw_run(run, selection, findings, writer), left_out)
