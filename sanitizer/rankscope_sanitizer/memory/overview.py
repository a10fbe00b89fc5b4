"""A rank's memory for views to draw: its history, and the lines that hold it and grow."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import HOST_DEVICE, UNKNOWN, Rows
from rankscope_sanitizer.memory import tables
from rankscope_sanitizer.memory.growth import Growth
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.memory.states import DeviceSnapshot, Holder


@dataclass(frozen=True)
class Curve:
    name: str
    """Such as "host tensors", "GPU 0 allocated", "resident" or "descriptors"."""
    in_bytes: bool
    times: NDArray[np.int64]
    """Ascending and unevenly spaced. A lone point may be at UNKNOWN."""
    steps: NDArray[np.int64]
    values: NDArray[np.int64]


@dataclass(frozen=True)
class Line:
    """A line of the user's code, with all that was allocated beneath it."""

    frame: Frame | None
    """None for blocks whose allocation was not seen."""
    stack: Stack
    """The one through this line that grows fastest, or else holds most."""
    device: int
    bytes: int
    blocks: int
    bytes_per_step: float = 0.0
    """0 unless it grows steadily. In a job without steps, per collective."""


@dataclass(frozen=True)
class MemoryOverview:
    curves: tuple[Curve, ...]
    """Tensors on each device first, then the process."""
    lines: tuple[Line, ...]
    """Those that grow first, then by size."""
    moment: str
    """When the lines held that much, such as "at the peak"."""


def memory_overview(run: Run, rank: Rank) -> MemoryOverview:
    history = History(rank)
    curves = (*_tensor_curves(history), *_process_curves(history))
    if snapshots := rank.facts.of(DeviceSnapshot):
        lines = [line for one in snapshots for line in by_line(one.peak.holders, one.peak.device)]
        return MemoryOverview(curves, tuple(sorted(lines, key=_prominence)), "at the peak")
    # A process that ends in order frees its tensors first.
    is_live = rank.ending.fate in (Fate.RUNNING, Fate.VANISHED) or not len(history.rows)
    lines = []
    for device in np.unique(rank.table(tables.HOLDERS)["device"]).tolist():
        when = "" if is_live and device == HOST_DEVICE else "sampled_"
        holders = recorded_holders(run, rank, device, when)
        lines += by_line(holders, device, growing_stacks(run, history, device))
    moment = "when last seen" if is_live else f"after the last sampled {history.unit}"
    return MemoryOverview(curves, tuple(sorted(lines, key=_prominence)), moment)


def recorded_holders(run: Run, rank: Rank, device: int, when: str) -> list[Holder]:
    """`when` is the prefix of a pair of columns in `HOLDERS`."""
    rows = rank.table(tables.HOLDERS)
    rows = rows[(rows["device"] == device) & (rows[f"{when}bytes"] > 0)]
    return [
        Holder(run.stacks[stack], size, blocks)
        for stack, size, blocks in rows[["stack", f"{when}bytes", f"{when}blocks"]].tolist()
    ]


def growing_stacks(run: Run, history: History, device: int) -> dict[Stack, Growth]:
    table = tables.HOST_TRACKS if device == HOST_DEVICE else tables.DEVICE_STACK_TRACKS
    return {run.stacks[stack]: one for stack, one in history.growing(table, "stack").items()}


def by_line(
    holders: Iterable[Holder], device: int, growing: Mapping[Stack, Growth] | None = None
) -> list[Line]:
    rates = {stack: growth.per_turn for stack, growth in (growing or {}).items()}
    at: dict[Frame | None, list[Holder]] = {}
    for holder in holders:
        at.setdefault(user_frame(holder.stack), []).append(holder)
    lines = [
        Line(
            frame,
            max(own, key=lambda one: (rates.get(one.stack, 0), one.bytes)).stack,
            device,
            sum(one.bytes for one in own),
            sum(one.blocks for one in own),
            sum(rates.get(stack, 0.0) for stack in {one.stack for one in own}),
        )
        for frame, own in at.items()
    ]
    return sorted(lines, key=_prominence)


def device_name(device: int) -> str:
    return "the host" if device == HOST_DEVICE else f"GPU {device}"


def _prominence(line: Line) -> tuple[float, int]:
    return -line.bytes_per_step, -line.bytes


def _tensor_curves(history: History) -> Iterable[Curve]:
    recent = history.rank.memory
    tracks = {key: track for key, *track in history.tracks(tables.DEVICE_TRACKS, "key")}
    for device in sorted(set(recent["device"].tolist()), key=lambda one: (one < 0, one)):
        rows = recent[recent["device"] == device]
        # The ring has only the latest steps; the thinned history supplies those before.
        older = history.rows[history.rows["time"] < rows["time"][0]]
        if device == HOST_DEVICE:
            older = older[older["tensors"] >= 0]
            levels = older["tensors"]
        else:
            older = older if device in tracks else older[:0]
            levels = np.interp(older["turn"], *tracks.get(device, ([0], [0])))
        yield Curve(
            "host tensors" if device == HOST_DEVICE else f"GPU {device} allocated",
            True,
            np.concatenate([older["time"], rows["time"]]),
            np.concatenate([older["step"], rows["step"]]),
            np.concatenate([levels.astype(np.int64), rows["allocated"]]),
        )
        if device != HOST_DEVICE:
            yield from _curve(f"GPU {device} reserved", True, rows, "reserved")


def _process_curves(history: History) -> Iterable[Curve]:
    yield from _curve("resident", True, history.rows, "resident")
    yield from _curve("shared memory", True, history.rows, "shared")
    yield from _curve("descriptors", False, history.rows, "descriptors")
    yield from _curve("threads", False, history.rows, "threads")


def _curve(name: str, in_bytes: bool, rows: Rows, column: str) -> Iterable[Curve]:
    rows = rows[rows[column] != UNKNOWN]
    if len(rows):
        yield Curve(name, in_bytes, rows["time"], rows["step"].astype(np.int64), rows[column])
