"""Tables that give each distinct value a small integer, so that event rows hold only numbers."""

import threading
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

_ADDING = threading.Lock()  # ranks are decoded on several threads


class Interner(Generic[T]):
    """Id 0 always stands for "unknown". Ids depend on load order, so never sort by them."""

    def __init__(self, unknown: T) -> None:
        self._values = [unknown]
        self._ids = {unknown: 0}

    def intern(self, value: T) -> int:
        known = self._ids.get(value)
        if known is not None:
            return known
        with _ADDING:
            if value not in self._ids:
                self._values.append(value)
                self._ids[value] = len(self._values) - 1
            return self._ids[value]

    def find(self, value: T) -> int | None:
        return self._ids.get(value)

    def __getitem__(self, index: int) -> T:
        return self._values[index]

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[T]:
        return iter(self._values)
