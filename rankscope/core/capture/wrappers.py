"""Wrappers for torch's Python functions, which compiled code may call as well.

They are plain functions under the original's name, so they bind and pickle as it does, and Dynamo
traces through them to the original.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from rankscope.core.capture.import_hook import hide_this_frame, when_imported
from rankscope.core.capture.source import Source


def wrap(
    source: Source,
    owner: Any,
    name: str,
    before: Callable[..., Any],
    after: Callable[[Any], object] | None = None,
    *,
    if_raised: Callable[[Any], object] | None = None,
) -> None:
    """`before` gets the call's arguments, and the other two its result. None may raise.

    Does nothing if this version of torch lacks the function.
    """
    from torch.compiler import is_dynamo_compiling

    original = vars(owner).get(name)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        state = before(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            if if_raised:
                if_raised(state)
            hide_this_frame(error)
            raise
        finally:
            if after:
                after(state)

    never_compile(source, wrapper)
    source.patch(owner, name, wrapper)


def never_compile(source: Source, function: Any) -> None:
    """As a frame of its own, that is. Dynamo may still trace it as a part of another."""

    def skip() -> None:
        sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)

    source.on_stop(when_imported("torch._dynamo", source.guard(skip)))
