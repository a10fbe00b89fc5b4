"""Records exceptions that the job catches, with the hook of native/python/caught_errors.h."""

import builtins
import os

from rankscope.core.capture.source import Source

# Python uses these to steer, and MemoryError is not freed like the others.
_NOT_WATCHED = (
    StopIteration, StopAsyncIteration, AttributeError, ImportError, NameError, SyntaxError,
    Warning, MemoryError, getattr(builtins, "BaseExceptionGroup", Warning),
)  # fmt: skip


class CaughtErrors(Source):
    name = "caught_errors"
    description = "the first few exceptions that each line of the job catches"

    def start(self) -> None:
        import torch

        from rankscope._native import capture

        types = [
            kind
            for kind in vars(builtins).values()
            if isinstance(kind, type) and issubclass(kind, Exception)
            if kind.__module__ == "builtins" and not issubclass(kind, _NOT_WATCHED)
        ]
        standard_library = os.path.dirname(os.__file__)
        # Installed packages may lie inside it, and a trainer that skips a batch is one of them.
        libraries = [
            entry.path + (os.sep if entry.is_dir() else "")
            for entry in os.scandir(standard_library)
            if not entry.name.endswith("-packages")
        ]
        ignored = [*libraries, os.path.dirname(torch.__file__) + os.sep, "<frozen "]
        self.on_stop(capture.unwatch_caught_errors)
        capture.watch_caught_errors(
            [*types, KeyboardInterrupt], [os.fsencode(folder) for folder in ignored]
        )
