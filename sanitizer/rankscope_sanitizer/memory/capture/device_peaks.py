"""Finds when a device's allocator reached its peak, by reading its statistics at a few moments.

The counters are the job's, and are never reset. A peak above all earlier readings came since the
last one, whether or not the job has reset them in between.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rankscope.core.capture.interruptions import contained
from rankscope.core.capture.rings import RecordRing
from rankscope.core.model.memory_roles import StepPart
from rankscope_sanitizer.memory.capture.latest_rows import LatestRows
from rankscope_sanitizer.memory.capture.tracks import Tracks

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_COLUMNS = (
    "time:tick,earliest:tick,allocated:i8,step:i4,earliest_step:i4,device:i4,part:u1,"
    "has_gradients:u1,has_optimizer_state:u1"
)


class Reading(NamedTuple):
    allocated: int = 0
    peak: int = 0
    turnover: int = 0
    """All bytes that were ever allocated."""
    blocks: int = 0
    reserved: int = -1


class Contents(NamedTuple):
    """What the job had at a reading."""

    has_gradients: bool = False
    has_optimizer_state: bool = False


class DevicePeaks:
    """One for each dump."""

    def __init__(self, session: "Session") -> None:
        from rankscope._native import capture

        self.latest: dict[int, Reading] = {}
        """For each device that is followed."""
        self.rises = 0
        self._recorder, self._now = session.recorder, capture.now
        self._rows = LatestRows(session.recorder, "peaks/devices", _COLUMNS, 256)
        self._readers: dict[Any, Callable[[], Reading] | None] = {}
        self._peaks: dict[int, tuple[int, ...]] = {}
        self._highest: dict[int, int] = {}
        self._read_at, self._read_in_step = self._now(), session.recorder.step
        self._contents = Contents()

    def follow(self, device: Any) -> None:
        """`device` holds a tensor of the job's, so asking about it initialises nothing."""
        if device not in self._readers and device.type not in ("cpu", "meta"):
            self._readers[device] = _reader_of(device)
            if self._readers[device]:
                self.latest[device.index or 0] = Reading()

    def read(self, part: StepPart, contents: Contents) -> None:
        """`part` is the stretch of the step that ends now."""
        time, step = self._now(), self._recorder.step
        for device, reader in self._readers.items():
            if reader is None:
                continue
            number = device.index or 0
            before, reading = self.latest[number], reader()
            self.latest[number] = reading
            if reading.peak <= self._highest.get(number, 0):
                continue
            # A backward pass frees activations as it makes gradients: its peak is near one end.
            is_early = part is StepPart.BACKWARD and reading.allocated < before.allocated
            held = self._contents if is_early else contents
            when = part if number in self._highest else StepPart.BEFORE_FIRST_READING
            self._highest[number] = reading.peak
            self._peaks[number] = (
                *(time, self._read_at, reading.peak, step, self._read_in_step),
                *(number, when, *held),
            )
            self._rows.write(list(self._peaks.values()))
            self.rises += 1
        self._read_at, self._read_in_step, self._contents = time, step, contents


class DeviceLevels:
    """The history of the devices for which the cuda_memory source keeps none."""

    def __init__(self, session: "Session") -> None:
        from rankscope._native import capture

        self._recorder, self._now = session.recorder, capture.now
        columns = "time:tick,allocated:i8,reserved:i8,device:i4,step:i4"
        self._levels = RecordRing(session.recorder, "memory/devices", columns, 1 << 12)
        self._tracks = Tracks(session.recorder, "device_tracks/others", "key:i4", most=16)

    def record(self, turn: int, readings: Mapping[int, Reading]) -> None:
        for device, reading in readings.items():
            sizes = reading.allocated, reading.reserved
            self._levels.push(self._now(), *sizes, device, self._recorder.step)
        levels = {device: reading.allocated for device, reading in readings.items()}
        self._tracks.record_levels(turn, levels)


def _reader_of(device: Any) -> Callable[[], Reading] | None:
    """None if its allocator keeps no statistics."""
    torch = sys.modules["torch"]
    module = getattr(torch, device.type, None)
    candidates = (
        (_from_nested, getattr(module, "memory_stats_as_nested_dict", None)),  # much the quickest
        (_from_flat, getattr(module, "memory_stats", None)),
        (_from_flat, getattr(getattr(torch, "accelerator", None), "memory_stats", None)),
    )
    for convert, statistics in candidates:
        if statistics:
            reader = functools.partial(convert, statistics, device.index or 0)
            with contained():
                if reader().peak:
                    return reader
    return None


def _from_nested(statistics: Callable[[int], Any], index: int) -> Reading:
    counters = statistics(index)
    sizes = counters["allocated_bytes"]["all"]
    blocks = counters["allocation"]["all"]["current"] if "allocation" in counters else -1
    reserved = counters["reserved_bytes"]["all"]["current"]
    return Reading(sizes["current"], sizes["peak"], sizes.get("allocated", 0), blocks, reserved)


def _from_flat(statistics: Callable[[int], Any], index: int) -> Reading:
    counters = statistics(index)
    return Reading(
        counters["allocated_bytes.all.current"],
        counters["allocated_bytes.all.peak"],
        counters.get("allocated_bytes.all.allocated", 0),
        counters.get("allocation.all.current", -1),
        counters.get("reserved_bytes.all.current", -1),
    )
