"""Reads many files on all cores, with progress. A bad file does not stop the others."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, ThreadPoolExecutor, as_completed
from typing import TypeVar

from rankscope.core.capture.identity import RUN_ID
from rankscope.core.content import Advance
from rankscope.core.errors import InputError
from rankscope.core.reading import InputFile, ReadOptions

T = TypeVar("T")
Read = Callable[[InputFile, Advance], T]
"""It may report the bytes that it takes from the disk as it goes."""

_MOST_WORKERS = 16  # each may hold a whole file
_WORTH_PROCESSES_BYTES = 8 << 20


def in_threads(
    read: Read[T], files: Sequence[InputFile], what: str, options: ReadOptions
) -> tuple[list[T], list[InputError]]:
    """For a `read` that releases the GIL. Results and problems are in the order of the files."""
    progress = _Progress(files, what, options)
    with ThreadPoolExecutor(_workers(files)) as pool:
        try:
            return _sorted_out(pool.map(lambda file: progress.follow(read, file), files))
        finally:
            progress.is_abandoned = True  # or Ctrl-C would wait for the largest file


def in_processes(
    read: Read[T], files: Sequence[InputFile], what: str, options: ReadOptions
) -> tuple[list[T], list[InputError]]:
    """The same for a `read` in Python, which must be a module's function."""
    progress = _Progress(files, what, options)
    results: dict[InputFile, T | InputError] = {}
    beside_the_largest = progress.total - max(progress.sizes.values())
    if _workers(files) > 1 and beside_the_largest >= _WORTH_PROCESSES_BYTES:
        # Where processes cannot start, or one is killed, what is left is read here.
        with contextlib.suppress(BrokenExecutor, ImportError, NotImplementedError, OSError):
            _fill_from_workers(results, read, progress)
    return _sorted_out(
        results[file] if file in results else progress.follow(read, file) for file in files
    )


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
            raise CancelledError
        with self._lock:
            self._done += count
            self._options.progress(self._what, self._done, self.total)

    def follow(self, read: Read[T], file: InputFile) -> T | InputError:
        left = self.sizes[file]

        def advance(count: int) -> None:
            nonlocal left
            left -= count
            self.advance(count)

        advance(0)
        result = _attempt(read, file, advance)
        advance(left)
        return result


def _fill_from_workers(
    results: dict[InputFile, T | InputError], read: Read[T], progress: _Progress
) -> None:
    # Not multiprocessing, which would fork our threads or run the caller's script again.
    from loky import ProcessPoolExecutor

    largest_first = sorted(progress.sizes, key=lambda file: -progress.sizes[file])
    pool = ProcessPoolExecutor(_workers(largest_first), env={RUN_ID: ""})
    try:
        progress.advance(0)
        file_of = {pool.submit(_attempt, read, file): file for file in largest_first}
        for future in as_completed(file_of):
            results[file_of[future]] = future.result()
            progress.advance(progress.sizes[file_of[future]])
    finally:
        pool.shutdown(kill_workers=len(results) < len(largest_first))


def _attempt(
    read: Read[T], file: InputFile, advance: Advance = lambda count: None
) -> T | InputError:
    try:
        return read(file, advance)
    except InputError as error:
        return error


def _sorted_out(results: Iterable[T | InputError]) -> tuple[list[T], list[InputError]]:
    listed = list(results)
    problems = [one for one in listed if isinstance(one, InputError)]
    return [one for one in listed if not isinstance(one, InputError)], problems


def _workers(files: Sequence[InputFile]) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, len(files), _MOST_WORKERS))


def _size(file: InputFile) -> int:
    try:
        return file.path.stat().st_size
    except OSError:  # reading it will say why
        return 0
