"""Calls back once a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def when_imported(name: str, callback: Callable[[], object]) -> Callable[[], None]:
    """The callback must not raise. Returns a function that cancels it."""
    finder = _Finder(name, callback)
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, finder)
    return finder.cancel


class _Finder:
    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def cancel(self) -> None:
        # A new list, because another thread may be in the middle of the old one.
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    self.cancel()
                    self._callback()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
