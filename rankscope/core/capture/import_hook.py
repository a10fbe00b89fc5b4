"""Calls back once a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[], object]) -> Callable[[], None]:
    """The callback must not raise. Returns a function that cancels it."""
    finder = _Finder(name, callback)
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, finder)
    return finder.cancel


def remove_finder(finder: object) -> None:
    # A new list, because another thread may be in the middle of the old one.
    if finder in sys.meta_path:
        sys.meta_path = [other for other in sys.meta_path if other is not finder]


def hide_this_frame(error: BaseException) -> None:
    """Before a bare `raise` in a wrapper, so that the job's traceback is as it would have been."""
    if error.__traceback__:
        error.__traceback__ = error.__traceback__.tb_next


class _Finder:
    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def cancel(self) -> None:
        remove_finder(self)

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
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _AnnouncingLoader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self) -> None:
        if self in sys.meta_path:
            self.cancel()
            self._callback()


class _AnnouncingLoader:
    """Stands in for a loader until the module runs. The module only ever sees the real one."""

    def __init__(self, loader: Any, announce: Callable[[], None]) -> None:
        self._loader = loader
        self._announce = announce

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (ModuleSpec("", self._loader), "loader")

    def exec_module(self, module: ModuleType) -> None:
        for holder, attribute in ((module.__spec__, "loader"), (module, "__loader__")):
            if getattr(holder, attribute, None) is self:
                setattr(holder, attribute, self._loader)
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            hide_this_frame(error)
            raise
        self._announce()
