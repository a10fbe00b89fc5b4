from collections.abc import Callable
from types import CodeType
from typing import Any

def start() -> None: ...
def stack_of_node(sequence_nr: int, /) -> int:
    """The stack that made an autograd node on this thread in a detailed step, or 0."""

def record_shapes(on: bool, /) -> None: ...
def stop() -> None: ...
def mute_this_thread(muted: bool, /) -> None: ...
def set_module_namer(call: CodeType, name_of: Callable[[Any], int | None], /) -> None:
    """`name_of` gives a string's id, negated if the name depends on the module's caller."""

def forget_module(address: int, /) -> None: ...
def frame_owners() -> list[Any]:
    """The first argument of each of this thread's frames, innermost first."""
