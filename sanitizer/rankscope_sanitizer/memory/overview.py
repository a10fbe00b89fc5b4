"""All that a view shows of a rank's memory."""

from dataclasses import dataclass

import numpy as np

from rankscope.core.model.memory_tables import HOLDERS
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import HOST_DEVICE
from rankscope_sanitizer.memory.curves import Curve, memory_curves
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.memory.holders import (
    HoldingLine,
    by_line,
    growing_stacks,
    most_prominent_first,
    recorded_holders,
)
from rankscope_sanitizer.memory.states import DeviceSnapshot


@dataclass(frozen=True)
class MemoryOverview:
    curves: tuple[Curve, ...]
    lines: tuple[HoldingLine, ...]
    """Those that grow first, then by size."""
    moment: str
    """When the lines held that much, such as "at the peak"."""


def memory_overview(run: Run, rank: Rank) -> MemoryOverview:
    history = History(rank)
    lines, moment = _holding_lines(run, history)
    return MemoryOverview(memory_curves(history), tuple(most_prominent_first(lines)), moment)


def _holding_lines(run: Run, history: History) -> tuple[list[HoldingLine], str]:
    rank, lines = history.rank, []
    if snapshots := rank.facts.of(DeviceSnapshot):
        for snapshot in snapshots:
            lines += by_line(snapshot.peak.holders, snapshot.peak.device)
        return lines, "at the peak"
    # A process that ends in order frees its tensors first.
    is_live = rank.ending.fate in (Fate.RUNNING, Fate.VANISHED) or not len(history.rows)
    for device in np.unique(rank.table(HOLDERS)["device"]).tolist():
        when = "" if is_live and device == HOST_DEVICE else "sampled_"
        holders = recorded_holders(run, rank, device, when)
        lines += by_line(holders, device, growing_stacks(run, history, device))
    return lines, "when last seen" if is_live else f"after the last sampled {history.unit}"
