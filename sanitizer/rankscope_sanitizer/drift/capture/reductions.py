"""A gradient that is all-reduced as it lies declares its parameter to be replicated."""

from dataclasses import dataclass, field
from typing import Any

from rankscope.core.capture.events import CollectiveCall
from rankscope_sanitizer.tap.extent import Extent
from rankscope_sanitizer.tap.tensors import extent_of, pin_identity

_MOST_STORAGES = 8192


@dataclass(frozen=True)
class _Reduction:
    extent: Extent
    group_size: int
    lowest_rank: int
    pin: Any = field(compare=False)


class Reductions:
    """The all_reduces before the first optimizer step."""

    def __init__(self) -> None:
        self._of_storage: dict[int, set[_Reduction]] = {}
        self._is_closed = False

    def add(self, call: CollectiveCall) -> None:
        if self._is_closed or len(self._of_storage) >= _MOST_STORAGES:
            return
        for tensor in call.inputs:
            if extent := extent_of(tensor):
                one = _Reduction(extent, len(call.members), min(call.members), pin_identity(tensor))
                self._of_storage.setdefault(extent.storage, set()).add(one)

    def lowest_rank(self, gradient: Any) -> int | None:
        """Of the largest group over which it was all-reduced, if it was."""
        if not (extent := extent_of(gradient)):
            return None
        found = self._of_storage.get(extent.storage, ())
        groups = [(one.group_size, one.lowest_rank) for one in found if one.extent.covers(extent)]
        return max(groups)[1] if groups else None

    def close(self) -> None:
        self._is_closed = True
        self._of_storage.clear()
