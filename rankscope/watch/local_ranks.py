"""The processes that one watcher looks after: those of its own run, on its own host."""

import contextlib
import operator
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from rankscope.core.capture import identity
from rankscope.core.cgroups import cgroups_of
from rankscope.core.dump import layout
from rankscope.core.dump.layout import DUMP_SUFFIX
from rankscope.core.dump.observations import write_observation
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.snapshots import write_snapshot
from rankscope.core.dump.threads import thread_rows
from rankscope.core.errors import InputError
from rankscope.core.model.ending_notes import Aborted, Ended
from rankscope.core.model.notes import Note
from rankscope.watch.clock import Clock
from rankscope.watch.mirror import Mirror
from rankscope.watch.oom_kills import oom_counter_in, oom_kills

IDLE_AFTER_S = 1.25
_PROGRESS = operator.attrgetter("activity", "step", "detached_at")


class LocalRank:
    def __init__(self, path: Path, process: RecordedProcess, output: Path, clock: Clock) -> None:
        self._clock = clock
        self.path = path
        self.name = path.name
        self.process = process
        self.header = process.dump.header
        self.alive = True
        self.active_at = self._clock.now()
        # From another container's namespace, the number would be some other process's.
        same_namespace = process.get("pid_namespace", str) == identity.namespace("pid")
        self.pid = process.get("pid", int) if same_namespace else None
        self._output = output
        self._file = path.open("rb")  # keeps the dump within reach if somebody deletes it
        self._mirror = Mirror(output / path.name, clock) if path.parent != output else None
        self._oom_counter = oom_counter_in(cgroups_of(self.pid, "memory")) if self.pid else None
        self._oom_kills = self._kills_at_last_poll = oom_kills(self._oom_counter)

    @property
    def idle(self) -> float:
        """Seconds since a collective was issued or ended, a step ended, or it left `profile`."""
        return self._clock.now() - self.active_at

    @property
    def is_mirrored(self) -> bool:
        """Its dump in the output folder is a copy that we have yet to complete."""
        return self._mirror is not None

    def poll(self) -> None:
        kills = oom_kills(self._oom_counter)
        is_deleted = not self.path.exists()
        if is_deleted:
            self.path = Path(f"/proc/self/fd/{self._file.fileno()}")
            self.process = RecordedProcess.at(self.path)
        self.alive = self.process.is_alive() is not False
        start = os.pread(self._file.fileno(), layout.HEADER_BYTES, 0)
        header = layout.parse_header(start, self.name)
        if _PROGRESS(header) != _PROGRESS(self.header):
            self.active_at = self._clock.now()
        is_beating = header.heartbeat != self.header.heartbeat
        self.header = header
        if is_deleted and not self._mirror and not header.detached_at:
            self._mirror = Mirror(self._output / self.name, self._clock, was_deleted=True)
        facts = layout.parse_sections(start, header).get("facts")
        if facts != self.process.dump.sections.get("facts") or self.process.dump.torn.get("facts"):
            self.process = RecordedProcess.at(self.path)
        if not self.alive:
            # The kernel counts a kill well before a large victim has let go of its lock.
            recently = max(kills, oom_kills(self._oom_counter)) > self._oom_kills
            self.record(Ended(out_of_memory=recently))
            self.process = RecordedProcess.at(self.path)
            if not self._mirror and self.path.parent == self._output:
                self._file.close()
                write_snapshot(self.path, self.path, is_live=False)  # which shrinks it
        elif is_beating:  # so it has outlived the kills that we counted at the last poll
            self._oom_kills, self._kills_at_last_poll = self._kills_at_last_poll, kills

    def record(self, note: Note) -> None:
        self.observe(note.KIND, **note.content())

    def observe(self, kind: str, **data: object) -> None:
        with self.path.open("r+b", buffering=0) as file:
            write_observation(file, kind, data)
        if self._mirror:
            self._mirror.hurry()

    def freeze(self) -> None:
        """Says that whatever happens to it from now on is our doing."""
        rows = thread_rows(RecordedProcess.at(self.path).dump)
        self.record(Aborted(threads=tuple((thread, stack, since) for thread, stack, since in rows)))

    def mirror(self, *, trouble: bool, at_once: bool) -> None:
        if self._mirror is None:
            return
        if at_once:
            self._mirror.hurry()
        is_recording = not self.header.detached_at
        if self.alive:
            settled = self.idle >= IDLE_AFTER_S or trouble
            self._mirror.follow(
                self.path, self.active_at, settled=settled, is_recording=is_recording
            )
        elif self._mirror.complete(self.path, was_recording=is_recording):
            with contextlib.suppress(OSError):
                self.path.unlink()  # it lies in shared memory
            self._file.close()
            self.path, self._mirror = self._mirror.target, None


class LocalRanks:
    def __init__(self, output: Path, run_id: str | None, folder: Path, clock: Clock) -> None:
        """`folder` is where this host's ranks map their dumps."""
        self.output = output
        self.folder = folder
        self.all: list[LocalRank] = []
        self.mirror_problem: OSError | None = None
        """Why the last copy that failed did so."""
        self.run_id = run_id
        self._clock = clock
        self._seen: set[str] = set()

    @property
    def living(self) -> list[LocalRank]:
        return [rank for rank in self.all if rank.alive]

    def poll(self, *, trouble: bool = False, at_once: bool = False) -> None:
        self.all += self._new()
        for rank in self.living:
            with contextlib.suppress(OSError, InputError):
                rank.poll()
        for rank in self.all:
            try:
                rank.mirror(trouble=trouble, at_once=at_once)
            except OSError as error:
                self.mirror_problem = error
            except InputError:  # the copy is gone, or the dump was cut short
                continue

    def _new(self) -> Iterator[LocalRank]:
        try:
            names = set(os.listdir(self.folder)) - self._seen
        except OSError:
            return
        for name in sorted(name for name in names if name.endswith(DUMP_SUFFIX)):
            path = self.folder / name
            try:
                process = RecordedProcess.at(path)
            except InputError:
                continue  # it is still being created
            self._seen.add(name)
            if self._is_ours(process) and not path.is_symlink():
                with contextlib.suppress(OSError):
                    yield LocalRank(path, process, self.output, self._clock)

    def _is_ours(self, process: RecordedProcess) -> bool:
        if (
            process.get("run", str) != self.run_id
            or process.get("host", str) != socket.gethostname()
        ):
            return False
        unmirrored = process.dump.file.path.parent != self.output
        return process.is_alive() is not None and (unmirrored or not process.was_seen_to_end)
