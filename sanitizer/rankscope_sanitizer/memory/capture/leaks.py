"""Once memory has risen several times, searches the heap for what keeps it alive."""

from collections.abc import Mapping

from rankscope.core.capture.source import Source
from rankscope_sanitizer.memory import keeper_notes
from rankscope_sanitizer.memory.capture.allocations import Allocations
from rankscope_sanitizer.memory.capture.cuda_memory import CudaMemory
from rankscope_sanitizer.memory.capture.tracks import Amount
from rankscope_sanitizer.memory.capture.usage_log import UsageLog

_FIRST_SEARCH_AT_RISES = 4
_RISES_BETWEEN_SEARCHES = 4
"""A factor: a search can take a second, so a run has only a few."""
_LEAST_TENSOR_BYTES = 256 << 10


class Leaks(Source):
    name = "leaks"
    description = "what keeps leaked tensors alive"
    is_sanitizer = True

    def start(self) -> None:
        self._log = self.session.kept(UsageLog)
        self._search_at: dict[tuple[bool, int], int] = {}
        self._outside_searched_at = 0
        self.subscribe(self._log.sampled, self._after_sample)

    def _after_sample(self, _: None) -> None:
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
            return bool(
                tensors and (stack := tensors.ledger.stack_of(address)) and stack in on_host
            )

        for key, amount in rising.items():
            self._search_at[key] = amount.rises * _RISES_BETWEEN_SEARCHES
        from rankscope_sanitizer.memory.capture.keeper_search import KeeperSearch

        outside = self._log.outside
        found = KeeperSearch(is_growing).run(
            tensor_bytes if tensor_bytes >= _LEAST_TENSOR_BYTES else 0,
            outside.gain if outside.rises >= _FIRST_SEARCH_AT_RISES else 0,
            self._log.steps,
        )
        self.session.note(keeper_notes.NOTE, keep=True, found=[one[:4] for one in found])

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
