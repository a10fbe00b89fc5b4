"""Describes an exception and the one behind it, and holds neither: they keep tensors alive."""

import builtins
import contextlib
import sys
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

from rankscope.core.capture.interruptions import contained

_LONGEST_MESSAGE = 4000
_LONGEST_CHAIN = 50


class ErrorSummary(NamedTuple):
    type: str
    message: str
    frames: list[tuple[str, int, str]]
    """The outermost first."""


class ErrorChain(NamedTuple):
    outer: ErrorSummary
    inner: ErrorSummary | None = None
    inner_is_stated: bool = False
    inner_ranks: tuple[int, ...] = ()


def chain_of(error: BaseException) -> ErrorChain:
    outer = inner = _first_member(error)
    is_stated = True
    for _ in range(_LONGEST_CHAIN):  # a chain can be made into a loop
        if failures := _checkpoint_failures(inner):
            cause, stack = failures[min(failures)]
            frames = [(frame.filename, frame.lineno or 0, frame.name) for frame in stack]
            summary = ErrorSummary(type(cause).__name__, text_of(cause), frames)
            return ErrorChain(_summary(outer), summary, is_stated, _global_ranks(inner, failures))
        earlier = inner.__cause__ if inner.__suppress_context__ else inner.__context__
        # One that was never raised is only a carrier, such as for another process's traceback.
        if earlier is None or earlier.__traceback__ is None:
            break
        is_stated = is_stated and earlier is inner.__cause__
        inner = _first_member(earlier)
    if inner is outer:
        return ErrorChain(_summary(outer))
    return ErrorChain(_summary(outer), _summary(inner), is_stated)


def text_of(value: object) -> str:
    with contained():
        return str(value)[:_LONGEST_MESSAGE]
    return ""


def _summary(error: BaseException) -> ErrorSummary:
    frames = [
        (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return ErrorSummary(type(error).__name__, text_of(error), frames)


def _first_member(error: Any) -> BaseException:
    """A task group's own traceback ends in the library. Its first member failed first."""
    while issubclass(type(error), getattr(builtins, "BaseExceptionGroup", ())):
        error = error.exceptions[0]
    member: BaseException = error
    return member


def _checkpoint_failures(error: BaseException) -> dict[int, tuple[BaseException, Any]]:
    """torch's checkpointing gathers the ranks' errors, and raises them all on every rank."""
    api = sys.modules.get("torch.distributed.checkpoint.api")
    if api is None or not isinstance(error, api.CheckpointException):
        return {}
    return dict(error.failures)


def _global_ranks(error: BaseException, ranks_in_group: Iterable[int]) -> tuple[int, ...]:
    """The error counts in the checkpoint's group, which only the frame that raised it knows."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raiser = frames[-1].f_locals.get("self") if frames else None
    if not getattr(raiser, "use_dist", True):
        return ()
    group = getattr(raiser, "group", None)
    if group is None:
        return tuple(sorted(ranks_in_group))
    with contextlib.suppress(KeyError, IndexError, ValueError, RuntimeError):  # it is destroyed
        members = sys.modules["torch.distributed"].get_process_group_ranks(group)
        return tuple(sorted(members[rank] for rank in ranks_in_group))
    return ()
