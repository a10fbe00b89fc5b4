"""Once memory has risen several times, finds the lines that grow and what keeps them alive."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from rankscope.core.capture.source import Source
from rankscope_sanitizer.memory.capture.allocations import Allocations
from rankscope_sanitizer.memory.capture.cuda_memory import CudaMemory
from rankscope_sanitizer.memory.capture.tracks import Amount
from rankscope_sanitizer.memory.capture.usage_log import UsageLog
from rankscope_sanitizer.memory.capture.workers import Workers
from rankscope_sanitizer.memory.notes import (
    GrowingLine,
    Keeper,
    Keepers,
    TracedGrowth,
    WorkerGrowth,
)

_FIRST_SEARCH_AT_RISES = 4
_RISES_BETWEEN_SEARCHES = 4
"""A factor: a search can take a second, so a run has only a few."""
_LEAST_TENSOR_BYTES = 256 << 10
_GROWTH_FOR_ANOTHER_NOTE = 1.5
"""Notes are kept for ever, and each epoch's workers would report the same again."""


class Leaks(Source):
    name = "leaks"
    description = "what keeps leaked tensors alive, and the lines of growth outside tensors"
    is_sanitizer = True

    def start(self) -> None:
        from rankscope_sanitizer.memory.capture.traced_lines import GrowthTracer
        from rankscope_sanitizer.memory.capture.worker_leaks import WorkerReports

        self._log = self.session.kept(UsageLog)
        self._search_at: dict[tuple[bool, int], int] = {}
        self._outside_searched_at = 0
        self._noted_bytes: dict[tuple[int, bool], int] = {}
        self._held_earlier: dict[str, tuple[int, int]] | None = None
        self._tracer, self._reports = GrowthTracer(), WorkerReports()
        self.on_stop(self._tracer.stop)
        self.on_stop(self._reports.close)
        worker = sys.modules["torch.utils.data._utils.worker"]
        self.patch(worker, "_worker_loop", self._reports.watched(worker._worker_loop))
        self.subscribe(self._log.sampled, self._after_sample)
        # A compile is all Python, so tracing makes it many times as long. A later sample resumes.
        self.subscribe(self.session.compile_begins, lambda _: self._tracer.stop())

    def _after_sample(self, _: None) -> None:
        if self._held_earlier is None and self._tracer.is_due(self._log.outside):
            from rankscope_sanitizer.memory.capture.keeper_search import KeeperSearch

            self._held_earlier = KeeperSearch(lambda _: False).holdings()
        if gains := self._tracer.see(self._log.outside):
            lines = self._lines(gains.stacks)
            self.session.record(TracedGrowth(lines=lines, process_bytes=gains.process_bytes))
        for report in self._reports.received():
            self._note_worker(report)
        self._search_if_due()

    def _note_worker(self, report: dict[str, Any]) -> None:
        workers = self.session.sources.get(Workers.name)
        for loader in list(workers.loaders.values()) if isinstance(workers, Workers) else ():
            gain, key = report["process_bytes"], (loader.stack, bool(report["keepers"]))
            is_news = gain > self._noted_bytes.get(key, 0) * _GROWTH_FOR_ANOTHER_NOTE
            if report["pid"] in loader.pids and is_news:
                self._noted_bytes[key] = gain
                note = WorkerGrowth(
                    loader_stack=loader.stack,
                    lines=self._lines(report["stacks"]),
                    process_bytes=gain,
                    keepers=[Keeper(*keeper) for keeper in report["keepers"]],
                )
                self.session.record(note)

    def _lines(self, stacks: Iterable[tuple[Any, int, int]]) -> list[GrowingLine]:
        intern = self.session.intern_frames
        return [GrowingLine(intern(frames), size, objects) for frames, size, objects in stacks]

    def _search_if_due(self) -> None:
        host, cuda = (self.session.sources.get(kind.name) for kind in (Allocations, CudaMemory))
        tensors = host.tensors if isinstance(host, Allocations) else None
        device = cuda.memory if isinstance(cuda, CudaMemory) else None
        on_host = _rising(tensors.tracks.amounts if tensors else {})
        on_device = _rising(device.stacks.amounts if device else {})
        rising = {(False, stack): amount for stack, amount in on_host.items()}
        rising |= {(True, stack): amount for stack, amount in on_device.items()}
        tensor_bytes = sum(amount.now for amount in rising.values())
        is_due = tensor_bytes >= _LEAST_TENSOR_BYTES and any(
            amount.rises >= self._search_at.get(key, 0) for key, amount in rising.items()
        )
        if not self._outside_is_due() and not is_due:
            return

        def is_growing(address: int) -> bool:
            if device and address in device.stack_at:
                return device.stack_at[address] in on_device
            block = tensors.ledger.look_up(address) if tensors else None
            return block is not None and block[0] in on_host

        for key, amount in rising.items():
            self._search_at[key] = amount.rises * _RISES_BETWEEN_SEARCHES
        from rankscope_sanitizer.memory.capture.keeper_search import KeeperSearch

        self._tracer.stop()  # it would slow the search many times over
        outside = self._log.outside
        keepers = KeeperSearch(is_growing).run(
            tensor_bytes if tensor_bytes >= _LEAST_TENSOR_BYTES else 0,
            outside.gain if outside.rises >= _FIRST_SEARCH_AT_RISES else 0,
            self._log.steps,
            self._held_earlier or {},
        )
        self.session.record(Keepers(found=keepers))

    def _outside_is_due(self) -> bool:
        rises = self._log.outside.rises
        if rises < max(_FIRST_SEARCH_AT_RISES, self._outside_searched_at * _RISES_BETWEEN_SEARCHES):
            self._outside_searched_at = min(self._outside_searched_at, rises)
            return False
        self._outside_searched_at = rises
        return True


def _rising(amounts: Mapping[int, Amount]) -> dict[int, Amount]:
    return {
        stack: amount
        for stack, amount in amounts.items()
        if stack and amount.rises >= _FIRST_SEARCH_AT_RISES and amount.now >= amount.highest / 2
    }
