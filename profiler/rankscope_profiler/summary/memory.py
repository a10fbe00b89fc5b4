"""How many bytes of tensors a rank holds."""

from dataclasses import dataclass, field, replace

import numpy as np

from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import HOST_DEVICE, MEMORY, Rows
from rankscope_profiler.summary.peak_memory import Peak, peak_bytes, peaks_of, unseen_bytes


@dataclass(frozen=True)
class MemoryLine:
    name: str
    device: int | None
    bytes: int
    blocks: int
    growth_bytes_per_step: int


@dataclass(frozen=True)
class Holders:
    moment: str
    """Such as "at the peak"."""
    lines: list[MemoryLine]


@dataclass(frozen=True)
class Memory:
    """Summed over the accelerators; the host's tensors if there is no accelerator."""

    allocated_bytes: int
    reserved_bytes: int | None
    peak_allocated_bytes: int
    on_host: bool
    holders: Holders | None = None
    peaks: list[Peak] = field(default_factory=list)
    """For each device and then for the host, where the input says what held them."""


def memory_figures(rank: Rank, steps: Rows | None = None) -> Memory | None:
    """A device has one peak for the whole run, so `steps` narrows only that of the host."""
    rows = rank.table(MEMORY, keep=False)
    peaks = peak_bytes(rank)
    if steps is not None and HOST_DEVICE in peaks:
        del peaks[HOST_DEVICE]
        rows = rows[np.isin(rows["step"] - 1, steps)]  # a row follows its step
    elif steps is not None:
        rows = rows[np.isin(rows["step"], steps)]
    rows_of = {device: rows[indexes] for device, indexes in rows_by_key(rows["device"])}
    devices = sorted({*rows_of, *peaks})
    if not devices:
        return None
    on_host = devices == [HOST_DEVICE]
    unseen = unseen_bytes(rank) if on_host else 0
    allocated, reserved, peak = 0, [], 0
    for device in devices if on_host else set(devices) - {HOST_DEVICE}:
        highest = peaks.get(device, 0)
        if device in rows_of:
            levels = rows_of[device]
            allocated += int(levels["allocated"][-1]) + unseen
            reserved += [size for size in levels["reserved"][-1:].tolist() if size >= 0]
            seen = max(levels["allocated"].max(), levels["peak"].max())
            highest = max(highest, int(seen) + unseen)
        peak += highest
    return Memory(allocated, sum(reserved) if reserved else None, peak, on_host)


def memory_with_peaks(run: Run, rank: Rank, steps: Rows | None = None) -> Memory | None:
    memory = memory_figures(rank, steps)
    if memory is None:
        return None
    peaks = peaks_of(run, rank)
    if steps is not None:
        peaks = [peak for peak in peaks if peak.device is not None or peak.step in steps]
    return replace(memory, peaks=peaks)
