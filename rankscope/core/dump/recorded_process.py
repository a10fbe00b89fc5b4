"""Who wrote a dump, and when: all that is needed to sort dumps into attempts and ranks."""

import functools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rankscope.core.capture.identity import boot_id
from rankscope.core.capture.settings import DEFAULT_HANG_AFTER
from rankscope.core.dump import layout
from rankscope.core.dump.birth_time import birth_time
from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.dump.tick_clock import TickClock
from rankscope.core.errors import InputError
from rankscope.core.inputs.file_names import MOST_RANKS
from rankscope.core.inputs.reading import InputFile
from rankscope.core.model.ending_notes import Ended, ExecRequested
from rankscope.core.model.tables import UNKNOWN

T = TypeVar("T")
_own_boot = functools.cache(boot_id)
_LOCAL_HOSTS = ("localhost:", "127.", "0.0.0.0:", "::1:", "[::1]:")


@dataclass
class World:
    """A default process group, as one process saw it. Before the first, what its variables say."""

    rank: int | None
    size: int | None
    master: str | None
    rendezvous: str | None
    published_id: str | None
    groups: list[dict[str, Any]] = field(default_factory=list)


class RecordedProcess:
    def __init__(self, file: InputFile) -> None:
        self.dump = DumpFile(file)
        self.facts = self.dump.notes("facts")
        self.clock = TickClock(self.dump)
        self.worlds: list[World] = []
        self.joined_at = UNKNOWN
        """When its first world was complete."""
        self.peer_numbers: dict[int, dict[int, int]] = {}
        """By group id, where the group's world numbered the ranks otherwise than the attempt."""
        self._identity: dict[str, Any] = {}
        self._read_facts()
        token = self.get("token", str)
        if token is None:
            state = "cut off" if self.dump.is_cut_short else "half-written"
            raise InputError(file.name, f"the dump is {state} before it says whose it is")
        self.token = token
        self.standing = self.get("standing", int) or 0
        self.ancestors = [str(ancestor) for ancestor in self.get("ancestors", list) or []]
        self.seat_position = self.seat_positions()[-1]
        """Which of its worlds gives the process its rank."""

    @classmethod
    def at(cls, path: Path) -> "RecordedProcess":
        return cls(InputFile(path, str(path)))

    def get(self, key: str, kind: type[T]) -> T | None:
        """None unless it has that type: a damaged dump must not crash its reader."""
        value = self._identity.get(key)
        return value if isinstance(value, kind) else None

    def seat_positions(self) -> list[int]:
        """Those of its largest worlds. A smaller one has no number for every rank."""
        sizes = [world.size or 0 for world in self.worlds]
        largest = max(sizes)
        return [position for position, size in enumerate(sizes) if size == largest]

    @property
    def seat(self) -> World:
        return self.worlds[self.seat_position]

    @property
    def rank(self) -> int | None:
        return self.seat.rank

    @property
    def world_size(self) -> int | None:
        return self.seat.size

    @property
    def hang_after(self) -> float:
        seconds = self.get("hang_after", float) or self.get("hang_after", int)
        return seconds if seconds and 0 < seconds < 1e9 else DEFAULT_HANG_AFTER

    @property
    def started(self) -> int:
        return self.clock.time(self.dump.header.first_tick)

    @property
    def last_seen(self) -> int:
        header = self.dump.header
        return self.clock.time(max(header.heartbeat, header.exited_at, header.signalled_at))

    @functools.cached_property
    def was_seen_to_end(self) -> bool:
        return any(note["kind"] == Ended.KIND for note in self.dump.notes("observations"))

    def has_ended(self) -> bool:
        """False where that is not known."""
        alive = self.is_alive()
        if alive is not None:
            return not alive
        header = self.dump.header
        return bool(header.exited_at or header.signalled_at) or self.was_seen_to_end

    def has_failed(self) -> bool:
        """By its exit status alone. The verdict may know of more."""
        header = self.dump.header
        if header.exited_at or header.detached_at:
            return header.exit_code > 0
        if not self.has_ended():
            return False
        last_kinds = [note["kind"] for note in self.dump.notes("notes")[-8:]]
        return ExecRequested.KIND not in last_kinds

    def is_alive(self) -> bool | None:
        """None unless the very file that the process mapped is within reach, on its host."""
        alive = self._is_locked(self.dump.file.path)
        original = self.get("path", str)
        if alive is not None or original is None or self._is_locked(Path(original)) is not False:
            return alive
        # This is a mirror. If its watcher was killed with the process, no last copy will come.
        try:
            with Path(original).open("rb") as file:
                header = layout.parse_header(file.read(layout.SECTION_BYTES), original)
        except (OSError, InputError):
            return None
        has_ending = header.exited_at or header.signalled_at or header.detached_at
        return None if has_ending or header.first_tick != self.dump.header.first_tick else False

    def _is_locked(self, path: Path) -> bool | None:
        try:
            import fcntl

            if self.get("boot", str) != _own_boot() or not path.is_file():
                return None
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                if [status.st_dev, status.st_ino] != self.get("inode", list):
                    return None
                # A copy may have been given the number of the dump, once that was deleted.
                if self.get("born", int) not in (None, birth_time(path)):
                    return None
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (ImportError, OSError, ValueError):
            return None
        return False

    def _read_facts(self) -> None:
        groups: list[dict[str, Any]] = []
        for fact in self.facts:
            if fact["kind"] == "group":
                groups.append(fact)
            elif fact["kind"] == "process":
                if "world" in fact:
                    self.worlds.append(self._present_world(groups))
                    groups = []
                if fact.get("initialised") and self.joined_at == UNKNOWN:
                    self.joined_at = self.clock.time(fact.get("tick"))
                self._identity.update(fact)
        self.worlds.append(self._present_world(groups))

    def _present_world(self, groups: list[dict[str, Any]]) -> World:
        return World(
            self._number("rank"),
            self._number("world_size"),
            self._address("master"),
            self._address("rendezvous"),
            self.get("attempt", str),
            groups,
        )

    def _number(self, key: str) -> int | None:
        value = self.get(key, int)
        if value is not None and value > MOST_RANKS:
            raise InputError(
                self.dump.file.name,
                f"its {key} is {value:,}; at most {MOST_RANKS:,} ranks are read",
            )
        return value if value is not None and value >= 0 else None

    def _address(self, key: str) -> str | None:
        """Each host and container has a localhost:29500 of its own."""
        address = self.get(key, str)
        if address and address.startswith(_LOCAL_HOSTS):
            return f"{self.get('network', str)}:{address.rpartition(':')[2]}"
        return address
