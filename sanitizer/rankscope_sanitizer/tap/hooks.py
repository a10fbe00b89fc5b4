"""Ways to hear of a call without changing what it does."""

import functools
from collections.abc import Callable
from typing import Any

from rankscope.core.capture.source import Source, shield


def observed(source: Source, original: Any, after: Callable[..., object]) -> Any:
    """`original`, whose result and arguments then go to `after`. It binds like a function."""
    guarded = source.guard(after)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        guarded(result, *args, **kwargs)
        return result

    return functools.update_wrapper(shield(call), original)


def observe_method(source: Source, owner: type, name: str, after: Callable[..., object]) -> None:
    add_attribute(source, owner, name, observed(source, getattr(owner, name), after))


def observe_function(source: Source, module: Any, name: str, after: Callable[..., object]) -> Any:
    original = getattr(module, name)

    class Function:
        """Like a built-in, it does not bind when a class stores it, and it pickles by name."""

        __call__ = staticmethod(observed(source, original, after))

        def __reduce__(self) -> str:
            return name

    replacement = functools.update_wrapper(Function(), original)
    replacement.__module__ = module.__name__
    source.patch(module, name, replacement)
    return replacement


def add_attribute(source: Source, owner: type, name: str, value: object) -> None:
    """`Source.patch`, also for an attribute that the class only inherits."""
    if name in vars(owner):
        source.patch(owner, name, value)
        return

    def remove() -> None:
        if vars(owner).get(name) is value:
            delattr(owner, name)

    setattr(owner, name, value)
    source.on_stop(remove)
