"""Writes what torch's CUDA caching allocator says into one dump. It never calls CUDA itself."""

import inspect
import sys
from typing import TYPE_CHECKING, Any

from rankscope.core.capture.events import Signal
from rankscope.core.capture.rings import RecordRing
from rankscope.core.capture.source import shield
from rankscope_sanitizer.memory.capture.tracks import Tracks
from rankscope_sanitizer.memory.notes import DeviceCapacity

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_HOLDER_ROWS = 256
_FAILURE_COLUMNS = (
    "time:tick,requested:u8,allocated:i8,reserved:i8,largest_free:i8,device_free:i8,"
    "stack:stack,step:i4,device:i4"
)

Held = dict[tuple[int, int], list[int]]
"""The sizes of the live blocks of each device and stack."""


class DeviceMemory:
    """One for each dump, made once the job has initialised CUDA."""

    def __init__(self, session: "Session") -> None:
        from rankscope._native import capture

        self._torch: Any = sys.modules["torch"]
        self._session, self._now = session, capture.now
        recorder = self._recorder = session.recorder
        columns = "time:tick,allocated:i8,reserved:i8,device:i4,step:i4"
        self._levels = RecordRing(recorder, "memory/cuda", columns, 1 << 12)
        self._failures = RecordRing(recorder, "out_of_memory/cuda", _FAILURE_COLUMNS, 1 << 4)
        self._sampled_holders = _HolderRows(session, "sampled")
        self._failure_holders = _HolderRows(session, "failure")
        self.totals = Tracks(recorder, "device_tracks", "key:i4", most=16)
        self.stacks = Tracks(recorder, "device_stack_tracks", "stack:stack", most=128)
        self.stack_at: dict[int, int] = {}
        """The stack of each block's address, as of the last sample."""
        self._in_use: list[int] = []
        self.ran_out: Signal[tuple[int, int, int]] = Signal()
        """With the device, the bytes asked for, and those that the driver had."""
        # An observer can never be detached, so all of this dump's sources share one.
        self._torch._C._cuda_attach_out_of_memory_observer(
            shield(lambda device, asked, _, free: self.ran_out.emit((device, asked, free)))
        )

    def find_devices_in_use(self) -> None:
        for device in range(self._torch.cuda.device_count()):
            if device not in self._in_use and self._read(device)[1]:
                self._in_use.append(device)
                total = self._torch.cuda.get_device_properties(device).total_memory
                self._session.record(DeviceCapacity(device=device, total=total))

    def log_levels(self) -> dict[int, int]:
        """The allocated bytes of each device in use."""
        levels = {device: self._read(device) for device in self._in_use}
        for device, (allocated, reserved) in levels.items():
            self._levels.push(self._now(), allocated, reserved, device, self._recorder.step)
        return {device: allocated for device, (allocated, _) in levels.items()}

    def sample_stacks(self, turn: int) -> None:
        held, _ = self._snapshot()
        self._sampled_holders.write(held)
        levels: dict[int, int] = {}
        for (_, stack), sizes in held.items():
            levels[stack] = levels.get(stack, 0) + sum(sizes)
        self.stacks.record_levels(turn, levels)

    def note_failure(self, device: int, requested: int, device_free: int) -> None:
        held, largest_free = self._snapshot()
        self._failure_holders.write({key: held[key] for key in held if key[0] == device})
        state = *self._read(device), largest_free.get(device, 0), device_free
        where = self._recorder.stack(), self._recorder.step, device
        self._failures.push(self._now(), requested, *state, *where)

    def _read(self, device: int) -> tuple[int, int]:
        stats = self._torch.cuda.memory_stats_as_nested_dict(device)
        return stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]

    def _snapshot(self) -> tuple[Held, dict[int, int]]:
        from rankscope_sanitizer.memory.snapshot_content import StackDecoder, sort_by_device

        snapshot = self._torch.cuda.memory_snapshot
        # A trace that the job records may be huge, and each of its stacks would be symbolized.
        can_omit = "include_traces" in inspect.signature(snapshot).parameters
        segments = snapshot(include_traces=False) if can_omit else snapshot()
        devices = sort_by_device(segments, sys.maxsize)
        decoder = StackDecoder()
        ids: dict[object, int] = {(): 0}
        held: Held = {}
        self.stack_at = {}
        for device, content in devices.items():
            for address, block in content.blocks:
                stack = decoder.stack(block.frames)
                if stack not in ids:
                    frames = [frame[:3] for frame in reversed(stack)]
                    ids[stack] = self._session.intern_frames(frames)
                self.stack_at[address] = ids[stack]
                held.setdefault((device, ids[stack]), []).append(block.size)
        return held, {device: content.largest_free for device, content in devices.items()}


class _HolderRows:
    """The largest holders at one moment, written over those of the moment before."""

    def __init__(self, session: "Session", when: str) -> None:
        columns = f"{when}_bytes:i8,{when}_blocks:i8,device:i4,stack:stack"
        self._ring = RecordRing(
            session.recorder, f"holders/cuda_{when}", columns, _HOLDER_ROWS, kept=True
        )
        self._written = 0

    def write(self, held: Held) -> None:
        rows = sorted(((sum(sizes), len(sizes), *key) for key, sizes in held.items()), reverse=True)
        rows += [(0, 0, 0, 0)] * (self._written - len(rows))
        for number, row in enumerate(rows[: self._ring.capacity], 1):
            if number <= self._written:
                self._ring.replace(number, *row)
            else:
                self._written = self._ring.push(*row)
