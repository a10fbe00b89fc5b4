"""The part of the leaks sanitizer that runs inside DataLoader workers, and its way home."""

import collections
import functools
import json
import multiprocessing
import os
import select
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from rankscope.core.capture.interruptions import contained
from rankscope.core.capture.source import forwarding
from rankscope_sanitizer.memory.capture.pace import Pace
from rankscope_sanitizer.memory.capture.process_usage import read_sizes
from rankscope_sanitizer.memory.capture.references import References
from rankscope_sanitizer.memory.capture.rising import Rising
from rankscope_sanitizer.memory.capture.storages import Storage, is_plain_tensor, storages_in
from rankscope_sanitizer.memory.capture.traced_lines import Amounts, Gains, GrowthTracer
from rankscope_sanitizer.memory.notes import Keeper, Keeping

_RISE_BYTES = 1 << 20
_SHARE_OF_TIME = 0.01
_LONGEST_MESSAGE = select.PIPE_BUF - 4  # with its length, it is written whole or not at all
_FRAMES_SENT = 8


class WorkerReports:
    """One pipe for all of a rank's workers. No worker ever waits for it."""

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)
        os.set_blocking(self._writer.fileno(), False)

    def watched(self, worker_loop: Callable[..., None]) -> Callable[..., None]:
        """What a worker runs in place of torch's loop. A spawned one gets it as a pickle."""
        return _WatchedLoop(self._writer, worker_loop)

    def received(self) -> Iterator[dict[str, Any]]:
        while self._reader.poll():
            yield json.loads(self._reader.recv_bytes())

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class _WatchedLoop:
    def __init__(self, reports: Connection, loop: Callable[..., None] | None = None) -> None:
        self._reports, self._loop = reports, loop
        if loop:
            functools.update_wrapper(self, loop)

    def __reduce__(self) -> tuple[object, ...]:
        # Under its name the loop cannot be pickled, since we have that name now.
        return _WatchedLoop, (self._reports,)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        from torch.utils.data._utils import fetch, worker

        with contained():
            watch = _Watch(self._reports)
            for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
                fetcher.fetch = forwarding(fetcher.fetch, watch.before_batch)
        (self._loop or worker._worker_loop)(*args, **kwargs)


class _Watch:
    def __init__(self, reports: Connection) -> None:
        self._reports = reports
        self._memory, self._pace = Rising(_RISE_BYTES), Pace(_SHARE_OF_TIME)
        self._tracer = GrowthTracer(_traced_tensors)
        self._batches = 0

    def before_batch(self, *_: object) -> None:
        self._batches += 1
        if self._pace.is_due(self._batches):
            with contained():
                sizes = read_sizes()
                self._pace.taken(self._batches)
                self._memory.see(sizes.private + max(sizes.shared, 0))
                self._tracer.see(self._memory, self._report)

    def _report(self, gains: Gains) -> None:
        lines = [(frames[-_FRAMES_SENT:], size) for frames, size in gains.lines()]
        keepers = _keepers(gains.by_stack)
        report = {"pid": os.getpid(), "process_bytes": gains.process_bytes, "keepers": keepers}
        while len(message := json.dumps({**report, "lines": lines}).encode()) > _LONGEST_MESSAGE:
            lines.pop()
        self._reports.send_bytes(message)


def _reachable(references: References) -> Iterator[object]:
    dataset = sys.modules["torch.utils.data"].get_worker_info().dataset
    return references.from_user_code(("dataset", "in each worker", dataset))


def _traced_tensors() -> Amounts:
    """tracemalloc sees a tensor's object, but not the storage behind it."""
    amounts, counted = Amounts(), set[Storage]()
    with sys.modules["torch"]._C.DisableTorchFunction():
        for tensor in filter(is_plain_tensor, _reachable(References())):
            if stack := tracemalloc.get_object_traceback(tensor):
                storages = set(storages_in(tensor)) - counted
                counted |= storages
                amounts[stack] += sum(storage.bytes for storage in storages)
    return amounts


def _keepers(growing: Amounts) -> list[Keeper]:
    """The variable that leads to most objects of the stack that grows fastest."""
    references, paths = References(), collections.Counter[str]()
    for stack, size in growing.most_common(1):
        for value in _reachable(references):
            if tracemalloc.get_object_traceback(value) == stack:
                paths[references.path(value)] += 1
        return [Keeper(Keeping.DATA, path, size, count) for path, count in paths.most_common(1)]
    return []
