"""The times of the collectives of ranks that still record, as they were first read.

A large run decodes its tables several times, and by then such a rank has overwritten the oldest
calls. Steps without their calls would show no waiting, which is the sign of a straggler.
"""

import tempfile
import threading
import weakref

import numpy as np

from rankscope.core.model.outline import TIMES
from rankscope.core.model.tables import Rows

_MOST_BYTES_IN_MEMORY = 32 << 20


class SavedTimes:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[int, int] = {}
        self._lock = threading.Lock()

    def __contains__(self, rank: int) -> bool:
        return rank in self._offsets

    def save(self, rank: int, rows: Rows) -> None:
        """Raises OSError."""
        times = np.stack([rows[name] for name in TIMES]).tobytes()
        with self._lock:
            offset = self._file.seek(0, 2)
            self._file.write(times)
            self._file.flush()
            self._offsets[rank] = offset

    def forget(self, rank: int) -> None:
        self._offsets.pop(rank, None)

    def fill_in(self, rank: int, rows: Rows) -> Rows:
        with self._lock:
            self._file.seek(self._offsets[rank])
            for name in TIMES:
                column = rows[name]
                column[:] = np.frombuffer(self._file.read(column.nbytes), column.dtype)
        return rows
