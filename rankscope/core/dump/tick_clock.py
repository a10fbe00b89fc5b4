"""Turns a dump's ticks into nanoseconds, piece by piece between its anchors."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rankscope._native import rings
from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.model.tables import UNKNOWN


class TickClock:
    """Times are the host's monotonic clock plus `epoch`, so a wall-clock step moves nothing."""

    def __init__(self, dump: DumpFile) -> None:
        header = dump.header
        anchors = dump.records("anchors", tick="u8", monotonic="i8", realtime="i8")
        self._first_monotonic = header.first_monotonic % 2**60
        ticks = (anchors["tick"] - np.uint64(header.first_tick)).view(np.int64)
        elapsed = anchors["monotonic"] - self._first_monotonic
        origin = self._first_monotonic + (header.first_realtime - self._first_monotonic) % 2**61
        self.native = rings.TickClock(header.first_tick, origin, ticks.tolist(), elapsed.tolist())

    @property
    def epoch(self) -> int:
        """The wall clock's time at the monotonic clock's zero. A host's dumps share one."""
        return self.native.origin - self._first_monotonic

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.native.origin = self._first_monotonic + epoch

    def times(self, ticks: ArrayLike) -> NDArray[np.int64]:
        raw = np.asarray(ticks, np.uint64)
        times = np.empty(len(raw), np.int64)
        rings.convert([], [(raw, times)], self.native, [])
        return times

    def time(self, tick: object) -> int:
        return self.native.time(tick) if type(tick) is int and 0 < tick < 2**64 else UNKNOWN
