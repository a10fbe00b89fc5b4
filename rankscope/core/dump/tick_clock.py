"""Turns a dump's ticks into nanoseconds, piece by piece between its anchors."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.model.tables import UNKNOWN

_LIMIT = 2.0**61


class TickClock:
    """Times are the host's monotonic clock plus `epoch`, so a wall-clock step moves nothing."""

    def __init__(self, dump: DumpFile) -> None:
        header = dump.header
        self.anchors = dump.records("anchors", tick="u8", monotonic="i8", realtime="i8")
        self._first_tick = np.uint64(header.first_tick)
        self._first_monotonic = header.first_monotonic % 2**60
        self.epoch = (header.first_realtime - self._first_monotonic) % 2**61
        """The wall clock's time at the monotonic clock's zero. A host's dumps share one."""
        ticks = np.append(0.0, self._since_first(self.anchors["tick"]))
        elapsed = np.append(0.0, self.anchors["monotonic"] - self._first_monotonic)
        self._ticks, first_of_each = np.unique(ticks, return_index=True)
        self._elapsed = elapsed[first_of_each]
        self._rate = self._elapsed[-1] / self._ticks[-1] if self._ticks[-1] > 0 else 1.0

    def times(self, ticks: ArrayLike) -> NDArray[np.int64]:
        raw = np.asarray(ticks, np.uint64)
        since = self._since_first(raw)
        beyond = since - np.clip(since, self._ticks[0], self._ticks[-1])
        elapsed = np.interp(since, self._ticks, self._elapsed) + beyond * self._rate
        whole = np.clip(elapsed, -_LIMIT, _LIMIT).round().astype(np.int64)
        return np.where(raw == 0, UNKNOWN, whole + (self._first_monotonic + self.epoch))

    def time(self, tick: object) -> int:
        return int(self.times([tick])[0]) if type(tick) is int and 0 < tick < 2**64 else UNKNOWN

    def _since_first(self, ticks: NDArray[np.uint64]) -> NDArray[np.float64]:
        return (ticks - self._first_tick).view(np.int64).astype(np.float64)
