"""The part of the leaks sanitizer that runs inside DataLoader workers, and its way home."""

import functools
import json
import multiprocessing
import os
import select
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from rankscope.core.capture.interruptions import contained
from rankscope.core.capture.source import forwarding
from rankscope_sanitizer.memory.capture.keeper_search import Holdings, KeeperSearch
from rankscope_sanitizer.memory.capture.pace import Pace
from rankscope_sanitizer.memory.capture.process_usage import read_sizes
from rankscope_sanitizer.memory.capture.rising import Rising
from rankscope_sanitizer.memory.capture.traced_lines import Gains, GrowthTracer
from rankscope_sanitizer.memory.notes import Keeper, Keeping

_RISE_BYTES = 1 << 20
_SHARE_OF_TIME = 0.01
_LONGEST_MESSAGE = select.PIPE_BUF - 4  # with its length, it is written whole or not at all
_FRAMES_SENT = 12
_LEAST_SHARE = 0.2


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
        self._tracer = GrowthTracer()
        self._held_before: Holdings = {}
        self._batches = 0

    def before_batch(self, *_: object) -> None:
        self._batches += 1
        if self._pace.is_due(self._batches):
            with contained():
                self._sample()

    def _sample(self) -> None:
        sizes = read_sizes()
        self._pace.taken(self._batches)
        self._memory.see(sizes.private + max(sizes.shared, 0))
        # Both searches lie outside the trace, which would slow them many times over.
        if self._tracer.is_due(self._memory):
            self._held_before = _holdings()
        if gains := self._tracer.see(self._memory):
            self._report(gains, [] if self._tracer.is_tracing else self._keepers(gains))

    def _keepers(self, gains: Gains) -> list[Keeper]:
        keepers = []
        for path, (size, objects) in _holdings().items():
            gain = size - self._held_before.get(path, (0, 0))[0]
            if gain >= _LEAST_SHARE * gains.process_bytes:
                keepers.append(Keeper(Keeping.DATA, path, size, objects))
        return keepers

    def _report(self, gains: Gains, keepers: list[Keeper]) -> None:
        stacks = [gain._replace(frames=gain.frames[-_FRAMES_SENT:]) for gain in gains.stacks]
        report = {"pid": os.getpid(), "process_bytes": gains.process_bytes, "keepers": keepers}
        while len(message := json.dumps({**report, "stacks": stacks}).encode()) > _LONGEST_MESSAGE:
            stacks.pop()
        self._reports.send_bytes(message)


def _holdings() -> Holdings:
    dataset = sys.modules["torch.utils.data"].get_worker_info().dataset
    return KeeperSearch(lambda _: True).holdings(("dataset", "in each worker", dataset))
