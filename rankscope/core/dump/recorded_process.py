"""Who wrote a dump, and when: all that is needed to sort dumps into attempts and ranks."""

import os
from typing import Any, TypeVar

from rankscope.core.capture.identity import boot_id
from rankscope.core.capture.settings import DEFAULT_HANG_AFTER
from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.dump.tick_clock import TickClock
from rankscope.core.errors import InputError
from rankscope.core.inputs.reading import InputFile

T = TypeVar("T")
_LARGEST_WORLD = 1 << 22


class RecordedProcess:
    def __init__(self, file: InputFile) -> None:
        self.dump = DumpFile(file)
        self.facts = self.dump.notes("facts")
        self._identity: dict[str, Any] = {}
        for fact in self.facts:
            if fact["kind"] == "process":
                self._identity.update(fact)
        token = self.get("token", str)
        if token is None:
            state = "cut off" if self.dump.is_cut_short else "half-written"
            raise InputError(file.name, f"the dump is {state} before it says whose it is")
        self.token = token
        self.clock = TickClock(self.dump)
        self.standing = self.get("standing", int) or 0
        self.rank = self._number("rank")
        self.world_size = self._number("world_size")
        self.ancestors = [str(one) for one in self.get("ancestors", list) or []]
        header = self.dump.header
        self._last_tick = max(header.heartbeat, header.exited_at, header.signalled_at)

    def get(self, key: str, kind: type[T]) -> T | None:
        """None unless it has that type: a damaged dump must not crash its reader."""
        value = self._identity.get(key)
        return value if isinstance(value, kind) else None

    @property
    def hang_after(self) -> float:
        seconds = self.get("hang_after", float) or self.get("hang_after", int)
        return seconds if seconds and 0 < seconds < 1e9 else DEFAULT_HANG_AFTER

    @property
    def started(self) -> int:
        return self.clock.time(self.dump.header.first_tick)

    @property
    def last_seen(self) -> int:
        return self.clock.time(self._last_tick)

    def is_alive(self) -> bool | None:
        """None unless this is the very file that the process mapped, on its host."""
        try:
            import fcntl

            with self.dump.file.path.open("rb") as file:
                status = os.fstat(file.fileno())
                here = [status.st_dev, status.st_ino], boot_id()
                if here != (self.get("inode", list), self.get("boot", str)):
                    return None
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (ImportError, OSError):
            return None
        return False

    def _number(self, key: str) -> int | None:
        value = self.get(key, int)
        return value if value is not None and 0 <= value <= _LARGEST_WORLD else None
