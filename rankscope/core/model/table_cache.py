"""The decoded tables that a run holds. Those of a thousand ranks would fill the memory."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from rankscope.core.model.tables import Rows

MOST_BYTES = 96 << 20


class TableCache:
    """Drops the tables that were used longest ago."""

    def __init__(self) -> None:
        self._tables: OrderedDict[Hashable, Rows] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Rows | None:
        with self._lock:
            if key in self._tables:
                self._tables.move_to_end(key)
            return self._tables.get(key)

    def put(self, key: Hashable, rows: Rows) -> None:
        with self._lock:
            self._drop(key)
            self._tables[key] = rows
            self._bytes += rows.nbytes
            while self._bytes > MOST_BYTES and len(self._tables) > 1:
                self._drop(next(iter(self._tables)))

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._drop(key)

    def _drop(self, key: Hashable) -> None:
        if key in self._tables:
            self._bytes -= self._tables.pop(key).nbytes
