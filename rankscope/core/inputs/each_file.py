"""Reads many files on all cores, with progress. A bad file does not stop the others."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rankscope.core.errors import InputError
from rankscope.core.inputs.reading import Advance, InputFile, ReadOptions

T = TypeVar("T")
Read = Callable[[InputFile, Advance], T]
"""It may report the bytes that it takes from the disk as it goes."""

_MOST_WORKERS = 16  # each may hold a whole file
_WORTH_PROCESSES_BYTES = 8 << 20


def in_threads(
    read: Read[T], files: Sequence[InputFile], what: str, options: ReadOptions
) -> tuple[list[T], list[InputError]]:
    """For a `read` that releases the GIL. Results and problems are in the order of the files."""
    return _on_all_cores(functools.partial(_attempt, read), _Progress(files, what, options))


def in_processes(
    read: Read[T], files: Sequence[InputFile], what: str, options: ReadOptions
) -> tuple[list[T], list[InputError]]:
    """The same for a `read` in Python, which must be a module's function."""
    progress = _Progress(files, what, options)
    beside_the_largest = progress.total - max(progress.sizes.values())
    if _workers(files) == 1 or beside_the_largest < _WORTH_PROCESSES_BYTES:
        return _sorted_out(progress.follow(functools.partial(_attempt, read), one) for one in files)
    from rankscope.core.inputs.worker_process import WorkerProcess

    workers: dict[int, WorkerProcess] = {}

    def read_elsewhere(file: InputFile, advance: Advance) -> T | InputError:
        thread = threading.get_ident()
        try:
            if thread not in workers:
                workers[thread] = WorkerProcess()
            return workers[thread].call(functools.partial(_attempt, read, file), advance)
        except OSError:  # it could not start, or was killed. A bug shows its traceback here.
            advance(0)
            return _attempt(read, file, lambda count: advance(0))

    def stop_workers() -> None:
        for worker in list(workers.values()):
            worker.stop()

    try:
        return _on_all_cores(read_elsewhere, progress, stop_workers)
    finally:
        for worker in workers.values():
            worker.close()


def _on_all_cores(
    read: Read[T | InputError], progress: "_Progress", stop: Callable[[], None] = lambda: None
) -> tuple[list[T], list[InputError]]:
    from concurrent.futures import ThreadPoolExecutor  # one short log needs none

    files = list(progress.sizes)
    with ThreadPoolExecutor(_workers(files)) as pool:
        try:
            return _sorted_out(pool.map(functools.partial(progress.follow, read), files))
        finally:
            progress.is_abandoned = True  # or Ctrl-C would wait for the largest file
            stop()


class _AbandonedError(Exception):
    """Ends a read whose result nobody waits for."""


class _Progress:
    def __init__(self, files: Sequence[InputFile], what: str, options: ReadOptions) -> None:
        self.sizes = {file: _size(file) for file in files}
        self.total = sum(self.sizes.values())
        self.is_abandoned = False
        self._what, self._options = what, options
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        if self.is_abandoned:
            raise _AbandonedError
        with self._lock:
            self._done += count
            self._options.progress(self._what, self._done, self.total)

    def follow(self, read: Read[T], file: InputFile) -> T:
        left = self.sizes[file]

        def advance(count: int) -> None:
            nonlocal left
            left -= count
            self.advance(count)

        advance(0)
        result = read(file, advance)
        advance(left)
        return result


def _attempt(read: Read[T], file: InputFile, advance: Advance) -> T | InputError:
    try:
        return read(file, advance)
    except InputError as error:
        return error


def _sorted_out(results: Iterable[T | InputError]) -> tuple[list[T], list[InputError]]:
    listed = list(results)
    problems = [one for one in listed if isinstance(one, InputError)]
    return [one for one in listed if not isinstance(one, InputError)], problems


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def _workers(files: Sequence[InputFile]) -> int:
    return max(1, min(usable_cores(), len(files), _MOST_WORKERS))


def _size(file: InputFile) -> int:
    try:
        return file.path.stat().st_size
    except OSError:  # reading it will say why
        return 0
