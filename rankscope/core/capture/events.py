"""What one source can learn from another, without either importing the other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rankscope.core.model.collectives import Op

T = TypeVar("T")


class Signal(Generic[T]):
    def __init__(self) -> None:
        # A tuple that is replaced whole, because other threads may be emitting.
        self.listeners: tuple[Callable[[T], object], ...] = ()
        self.on_change: Callable[[], None] = lambda: None

    def connect(self, listener: Callable[[T], object]) -> None:
        self.listeners += (listener,)
        self.on_change()

    def disconnect(self, listener: Callable[[T], object]) -> None:
        self.listeners = tuple(other for other in self.listeners if other is not listener)
        self.on_change()

    def emit(self, value: T) -> None:
        for listener in self.listeners:
            listener(value)


@dataclass
class CollectiveCall:
    """A c10d call in progress. Keeping it, its tensors or its `work` would keep them alive."""

    id: int
    """Its id in the `CollectiveLog`."""
    op: Op
    process_group: Any
    group: int
    """The group's id in the dump."""
    members: Sequence[int]
    peer: int
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    """The tensors that it writes. An in-place collective has them among `inputs` too."""
    is_async: bool | None
    """None where the operator does not say: sends, receives, and everything on an older torch."""
    work: Any = None
    """Once it is issued: the boxed `Work`, which may hold a null pointer."""
    stays_in_python: bool = False
    """Set by a listener that must also see the next call like this one."""
