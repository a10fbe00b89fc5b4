"""The processes that one watcher looks after: those of its own run, on its own host."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from rankscope.core.capture import identity, placement
from rankscope.core.dump import layout
from rankscope.core.dump.observations import add_observation
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.snapshots import refresh_status, write_snapshot
from rankscope.core.dump.threads import thread_rows
from rankscope.core.errors import InputError
from rankscope.core.reading import InputFile
from rankscope.watch.cgroups import oom_counter_of, oom_kills

_MIRROR_EVERY_S = 30.0
_MIRROR_IN_TROUBLE_S = 3.0
_STATUS_EVERY_S = 1.0
IDLE_AFTER_S = 1.25


def opened(path: Path) -> RecordedProcess:
    return RecordedProcess(InputFile(path, str(path)))


class LocalRank:
    def __init__(self, path: Path, process: RecordedProcess, output: Path) -> None:
        self.path = path
        self.process = process
        self.header = process.dump.header
        self.alive = True
        self.active_at = time.monotonic()
        # From another container's namespace, the number would be some other process's.
        same_namespace = process.get("pid_namespace", str) == identity.namespace("pid")
        self.pid = process.get("pid", int) if same_namespace else None
        self._mirror = output / path.name if path.parent != output else None
        self._mirrored_at = self._status_at = -_MIRROR_EVERY_S + time.monotonic()
        self._oom_counter = oom_counter_of(self.pid) if self.pid else None
        self._oom_kills = self._kills_at_last_poll = oom_kills(self._oom_counter)

    @property
    def idle(self) -> float:
        """Seconds since it last issued or finished a collective, or finished a step."""
        return time.monotonic() - self.active_at

    def poll(self) -> None:
        kills = oom_kills(self._oom_counter)
        self.alive = self.process.is_alive() is True
        with self.path.open("rb") as file:
            header = layout.parse_header(file.read(layout.SECTION_BYTES), str(self.path))
        if (header.activity, header.step) != (self.header.activity, self.header.step):
            self.active_at = time.monotonic()
        is_beating = header.heartbeat != self.header.heartbeat
        self.header = header
        if self.process.standing < identity.Standing.MEMBER or not self.alive:
            self.process = opened(self.path)
        if not self.alive:
            # The kernel counts a kill well before a large victim has let go of its lock.
            recently = max(kills, oom_kills(self._oom_counter)) > self._oom_kills
            self.observe("ended", out_of_memory=recently)
        elif is_beating:  # so it has outlived the kills that we counted at the last poll
            self._oom_kills, self._kills_at_last_poll = self._kills_at_last_poll, kills

    def observe(self, kind: str, **data: object) -> None:
        add_observation(self.path, kind, **data)
        self._mirrored_at = time.monotonic() - _MIRROR_EVERY_S

    def freeze(self) -> None:
        """Says that whatever happens to it from now on is our doing."""
        self.observe("aborted", threads=thread_rows(opened(self.path).dump))

    def mirror(self, *, trouble: bool) -> None:
        if self._mirror is None:
            return
        now = time.monotonic()
        is_current = self._mirrored_at > self.active_at
        age = now - self._mirrored_at
        settled = self.idle >= IDLE_AFTER_S or trouble
        if age >= _MIRROR_EVERY_S or (not is_current and settled and age >= _MIRROR_IN_TROUBLE_S):
            write_snapshot(self.path, self._mirror, is_live=self.alive)
            self._mirrored_at = self._status_at = now
            if not self.alive:
                self.path.unlink()  # it lies in shared memory
                self.path, self._mirror = self._mirror, None
        elif is_current and now - self._status_at >= _STATUS_EVERY_S:
            refresh_status(self.path, self._mirror)
            self._status_at = now


class LocalRanks:
    def __init__(self, output: Path, run_id: str | None) -> None:
        self.output = output
        self.all: list[LocalRank] = []
        self._run_id = run_id
        self._folder = placement.mapping_folder(output)
        self._seen: set[str] = set()

    @property
    def living(self) -> list[LocalRank]:
        return [rank for rank in self.all if rank.alive]

    def poll(self, *, trouble: bool = False) -> None:
        self.all += self._new()
        for rank in self.all:
            # A deleted folder or a full disk ends the mirroring, and never the watching.
            with contextlib.suppress(OSError, InputError):
                if rank.alive:
                    rank.poll()
                rank.mirror(trouble=trouble)

    def _new(self) -> Iterator[LocalRank]:
        try:
            names = set(os.listdir(self._folder)) - self._seen
        except OSError:
            return
        for name in sorted(name for name in names if name.endswith(placement.DUMP_SUFFIX)):
            path = self._folder / name
            try:
                process = opened(path)
            except InputError:
                continue  # it is still being created
            self._seen.add(name)
            if self._is_ours(process) and not path.is_symlink():
                yield LocalRank(path, process, self.output)

    def _is_ours(self, process: RecordedProcess) -> bool:
        if (
            process.get("run", str) != self._run_id
            or process.get("host", str) != socket.gethostname()
        ):
            return False
        unmirrored = process.dump.file.path.parent != self.output
        observed = any(note["kind"] == "ended" for note in process.dump.notes("observations"))
        return process.is_alive() is not None and (unmirrored or not observed)
