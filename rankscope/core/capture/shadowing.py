"""Keeps our imports of the standard library apart from a job's own modules of the same names.

We import before the job does, so its `import platform` would find ours in `sys.modules`. What we
brought in is therefore set aside, and handed back only to an import that leads to the same file.
There is never a second copy of `threading` or `enum`.
"""

import _thread
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rankscope.core.capture.import_hook import remove_finder

_LIBRARY = os.path.dirname(os.__file__)


@contextlib.contextmanager
def standard_library_first() -> Iterator[None]:
    """For our own imports once the job has begun, and has its folders on the path."""
    if _thread._count():  # another thread's import would see what we do to the path and modules
        yield
        return
    path = sys.path
    job_modules = _take([name for name in _library_names(sys.modules) if not _is_standard(name)])
    before = set(sys.modules)
    sys.path = [_LIBRARY, os.path.join(_LIBRARY, "lib-dynload"), *path]
    try:
        yield
    finally:
        sys.path = path
        imported = _library_names(sys.modules.keys() - before)
        set_aside(name for name in imported if name in job_modules or _is_shadowed(name))
        sys.modules.update(job_modules)


def set_aside(names: Iterable[str]) -> None:
    """Of these modules, those of the standard library that a file on the path could replace."""
    _FINDER.modules.update(_take([name for name in _library_names(names) if _is_standard(name)]))
    if _FINDER.modules and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _SetAside:
    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        self._handed_back: dict[str, ModuleType] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Whoever only asks for the spec, such as `python -m`, must get the real one.
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if name not in self.modules or path is not None or not is_import or _is_shadowed(name):
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        """An import returns whatever is in `sys.modules` afterwards."""
        name = placeholder.__name__
        self._hand_back(name)
        sys.modules[name] = self._handed_back[name]  # another thread may have come first
        if not self.modules:
            remove_finder(self)

    def _hand_back(self, name: str) -> None:
        """With what it has imported, as its first import would have done."""
        family = _family(name, self.modules)
        for member in family:
            module = self.modules.pop(member, None) or self._handed_back[member]
            sys.modules[member] = self._handed_back[member] = module
        for member in family:
            for value in list(vars(sys.modules[member]).values()):
                used = _package_of(value)
                if used in self.modules and used not in sys.modules and not _is_shadowed(used):
                    self._hand_back(used)


_FINDER = _SetAside()


def _library_names(names: Iterable[str]) -> list[str]:
    """Built-in and frozen modules are found before any file, so nothing can shadow them."""
    return [
        name
        for name in sys.stdlib_module_names.intersection(names)
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "has_location", False)
    ]


def _is_standard(name: str) -> bool:
    return _is_in_library(sys.modules[name].__spec__)


def _is_shadowed(name: str) -> bool:
    spec = PathFinder.find_spec(name)
    return spec is not None and not _is_in_library(spec)


def _is_in_library(spec: Any) -> bool:
    origin = spec.origin or ""
    is_extension = os.path.basename(os.path.dirname(origin)) == "lib-dynload"
    return is_extension or (origin.startswith(_LIBRARY + os.sep) and "-packages" not in origin)


def _family(package: str, names: Iterable[str]) -> list[str]:
    return [name for name in list(names) if name.partition(".")[0] == package]


def _take(packages: list[str]) -> dict[str, ModuleType]:
    wanted = set(packages)
    names = [name for name in list(sys.modules) if name.partition(".")[0] in wanted]
    return {name: sys.modules.pop(name) for name in names}


def _package_of(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    is_definition = isinstance(value, type | type(_package_of))
    return str(value.__module__).partition(".")[0] if is_definition else ""
