"""Joins the profiler's figures with the lines that hold memory, which the sanitizer knows."""

from rankscope.core.model.frames import line_of
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import HOST_DEVICE
from rankscope_profiler.summary.memory import Holders, MemoryLine

_MOST_LINES = 50


def memory_holders(run: Run, rank: Rank) -> Holders | None:
    from rankscope_sanitizer.memory.overview import memory_overview

    overview = memory_overview(run, rank)
    lines = [
        MemoryLine(
            name=str(line_of(line.stack) or "(no line)"),
            device=None if line.device == HOST_DEVICE else line.device,
            bytes=line.bytes,
            blocks=line.blocks,
            growth_bytes_per_step=round(line.bytes_per_step),
        )
        for line in overview.lines[:_MOST_LINES]
    ]
    return Holders(overview.moment, lines) if lines else None
