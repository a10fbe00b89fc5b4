"""Writes a run as one trace for Perfetto or Chrome, or as flame graphs for speedscope."""

import os
from collections.abc import Iterable, Sequence

from rankscope.core.model.finding import Finding
from rankscope.core.model.run import Run
from rankscope_profiler.export.destination import open_output, open_writer
from rankscope_profiler.export.drawing import draw_run
from rankscope_profiler.export.selection import Selection
from rankscope_profiler.export.speedscope import SUFFIX, write_speedscope


def export(
    run: Run,
    path: str | os.PathLike[str],
    *,
    ranks: Iterable[int] | None = None,
    steps: Iterable[int] | None = None,
    window: tuple[int, int] | None = None,
    findings: Sequence[Finding] = (),
) -> int:
    """Returns the number of events. `window` is on the aligned clock; what touches it is kept."""
    selection = Selection(run, ranks, steps, window)
    if os.fspath(path).lower().endswith(SUFFIX):
        with open_output(path, run) as file:
            return write_speedscope(run, selection, file)
    with open_writer(path, run) as writer:
        return draw_run(run, selection, findings, writer)
