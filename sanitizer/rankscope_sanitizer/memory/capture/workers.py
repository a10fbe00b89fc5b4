"""Follows a rank's DataLoader workers from outside: their stacks, and their memory."""

import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankscope.core.capture.rings import RecordRing
from rankscope.core.capture.source import Source, forwarding
from rankscope.core.cgroups import read_kernel_file
from rankscope_sanitizer.memory.capture.process_usage import read_sizes
from rankscope_sanitizer.memory.capture.thinning import Thinning
from rankscope_sanitizer.memory.capture.usage_log import UsageLog

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_COLUMNS = "resident:i8,mapped:i8,turn:i4,stack:stack,workers:i4,batches_ahead:i4"
_ROWS_OF_A_LOADER = 128
_MOST_LOADERS = 16
_USUAL_PREFETCH = 2
_WORKER_NAME = b"pt_data_worker"


@dataclass(frozen=True)
class Loader:
    pids: tuple[int, ...]
    stack: int
    batches_ahead: int


class WorkerUsage:
    """One for each dump. A loader is known by its stack, so its history spans the epochs."""

    def __init__(self, session: "Session") -> None:
        rows = _MOST_LOADERS * _ROWS_OF_A_LOADER
        self._ring = RecordRing(session.recorder, "worker_usage", _COLUMNS, rows, kept=True)
        self._histories: dict[tuple[int, bool], tuple[int, Thinning]] = {}

    def sample(self, turn: int, stack: int, loaders: list[Loader]) -> None:
        sizes = [read_sizes(pid) for loader in loaders for pid in loader.pids]
        history = self._history((stack, turn > 0))
        # Without all of them the sum would fall, as if memory had been given back.
        if history and all(worker.private >= 0 for worker in sizes):
            first_row, thinning = history
            self._ring.replace(
                first_row + thinning.place(turn),
                sum(worker.private + max(worker.shared, 0) for worker in sizes),
                sum(worker.mapped for worker in sizes),
                *(turn, stack, len(sizes), max(loader.batches_ahead for loader in loaders)),
            )

    def _history(self, key: tuple[int, bool]) -> tuple[int, Thinning] | None:
        has_room = (len(self._histories) + 1) * _ROWS_OF_A_LOADER <= self._ring.capacity
        if key not in self._histories and has_room:
            rows = [self._ring.push(0, 0, 0, 0, 0, 0) for _ in range(_ROWS_OF_A_LOADER)]
            self._histories[key] = rows[0], Thinning(_ROWS_OF_A_LOADER)
        return self._histories.get(key)


class Workers(Source):
    name = "workers"
    description = "the Python stacks and the memory of DataLoader workers"

    def start(self) -> None:
        from rankscope._native import workers

        self._sample_stacks = workers.sample_workers
        self.loaders: dict[int, Loader] = {}
        """By the id of their iterator."""
        self.on_stop(lambda: workers.sample_workers([]))
        self.subscribe(self.session.kept(UsageLog).sampling, self._sample_memory)
        # Each iterator tells torch's SIGCHLD handler about its workers, however they were started.
        signals = sys.modules["torch.utils.data._utils.signal_handling"]
        for name, hook in (("_set_worker_pids", self._began), ("_remove_worker_pids", self._ended)):
            self.patch(signals, name, forwarding(getattr(signals, name), self.guard(hook)))
        if pids := _running_workers():
            self._add(0, Loader(pids, 0, _USUAL_PREFETCH * len(pids)))

    def _began(self, iterator_id: int, pids: tuple[int, ...]) -> None:
        from rankscope._native import operators

        iterators = [owner for owner in operators.frame_owners() if id(owner) == iterator_id]
        prefetch = getattr(iterators[0], "_prefetch_factor", None) if iterators else None
        batches_ahead = (prefetch or _USUAL_PREFETCH) * len(pids)
        self._add(iterator_id, Loader(tuple(pids), self.recorder.stack(), batches_ahead))

    def _ended(self, iterator_id: int) -> None:
        self.loaders.pop(iterator_id, None)
        if 0 in self.loaders and not _running_workers():
            del self.loaders[0]
        self._sample_stacks(self._pids())

    def _add(self, iterator_id: int, loader: Loader) -> None:
        self.loaders[iterator_id] = loader
        if not self._sample_stacks(self._pids()) or not _may_read(loader.pids[0]):
            self.session.gap(
                "the stacks of DataLoader workers cannot be read",
                "A process must be allowed to read its children: kernel.yama.ptrace_scope 0 or 1.",
            )

    def _pids(self) -> list[int]:
        return [pid for loader in list(self.loaders.values()) for pid in loader.pids]

    def _sample_memory(self, turn: int) -> None:
        by_stack: dict[int, list[Loader]] = {}
        for loader in list(self.loaders.values()):
            by_stack.setdefault(loader.stack, []).append(loader)
        for stack, loaders in by_stack.items():
            self.session.kept(WorkerUsage).sample(turn, stack, loaders)


def _running_workers() -> tuple[int, ...]:
    """Those that began before the recording. Not `active_children`, which reaps the others."""
    children: Any = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
    return tuple(child.pid for child in list(children) if _name_of(child.pid) == _WORKER_NAME)


def _name_of(pid: int) -> bytes:
    return read_kernel_file(f"/proc/{pid}/comm").strip()


def _may_read(pid: int) -> bool:
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except PermissionError:
        return read_sizes(pid).resident < 0  # one that has already ended refuses too
    except OSError:
        pass
    return True
