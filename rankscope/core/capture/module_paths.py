"""Names `nn.Module`s as their owners do: "Net.layers.0.attention"."""

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from rankscope.core.capture.events import Signal
from rankscope.core.capture.source import shield

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARALLEL_WRAPPERS = ("DistributedDataParallel", "DataParallel")
_CONTAINERS = ("ModuleList", "ModuleDict")
"""They are never called, so their children's caller is the module above them."""


class _Entry(NamedTuple):
    path: str
    is_root: bool
    is_shared: bool
    """Several modules may call it, so `path` is only the first of its names."""
    reference: "weakref.ref[Any]"


class ModulePaths:
    """Get it with `session.kept(ModulePaths)`. It hooks nothing and keeps no module alive.

    A path starts with the class of the outermost module. Wrappers such as DDP are left out.
    """

    def __init__(self, session: "Session | None" = None) -> None:
        self._entries: dict[int, _Entry] = {}
        self._root_paths: set[str] = set()
        self.outdated: Signal[int] = Signal()
        """With the `id` of a module that has died, or has got another path."""

    def path_of(self, module: Any) -> str:
        """Best asked while the module runs: its owners are then found among its callers."""
        if id(module) not in self._entries:
            self._find(module)
        if self.is_shared(module):
            return self._path_below_callers(module)
        return self._entries[id(module)].path

    def is_shared(self, module: Any) -> bool:
        entry = self._entries.get(id(module))
        return entry is not None and entry.is_shared

    def modules(self) -> list[Any]:
        """Those that have been named and are alive."""
        modules = (entry.reference() for entry in list(self._entries.values()))
        return [module for module in modules if module is not None]

    def add(self, root: Any) -> None:
        """Names a model's modules ahead of their first call."""
        if id(root) not in self._entries:
            inner = _unwrapped(root)
            known = self._entries.get(id(inner))
            path = known.path if known else self._unused(type(inner).__name__)
            self._name_tree(root, path, is_root=not known or known.is_root)

    def _find(self, module: Any) -> None:
        owner: _Entry | None = None
        for caller in [*_running_modules(), module]:
            # In `def train(net): DDP(net)(x)`, the net only seems to call its own wrapper.
            if owner is None or id(_unwrapped(caller)) in self._entries:
                self.add(caller)
            elif id(caller) not in self._entries:
                self._name_children(owner.reference(), owner.path)  # it may have gained some
                if id(caller) not in self._entries:
                    # No module owns it, so any other may call it next.
                    path = f"{owner.path}.{type(caller).__name__}"
                    self._name_tree(caller, path, is_shared=True)
            owner = self._entries[id(caller)]

    def _path_below_callers(self, module: Any) -> str:
        path, owner = "", None
        for caller in _running_modules():
            entry = self._entries.get(id(caller))
            if entry is None or caller is owner:
                continue
            if entry.is_shared and owner is not None:
                suffix = _suffix_within(owner, caller)
                path += "." + entry.path.rpartition(".")[2] if suffix is None else suffix
            else:
                path = entry.path
            if caller is module:
                return path
            owner = caller
        return self._entries[id(module)].path

    def _name_tree(
        self, module: Any, path: str, *, is_root: bool = False, is_shared: bool = False
    ) -> None:
        key = id(module)
        earlier = self._entries.get(key)
        self._forget(key)
        is_shared = is_shared or (earlier is not None and earlier.is_shared)
        reference = weakref.ref(module, self._on_death(key))
        self._entries[key] = _Entry(path, is_root, is_shared, reference)
        if is_root:
            self._root_paths.add(path)
        self._name_children(module, path, earlier and earlier.path)

    def _name_children(self, module: Any, path: str, earlier_path: str | None = None) -> None:
        """A child with another path is shared, unless it was only known as a model of its own."""
        parent = self._entries[id(module)]
        for name, child in _children(module):
            known = self._entries.get(id(child))
            suffix = "" if _wraps(module, name) else f".{name}"
            adopted = known and known.is_root and not path.startswith(known.path + ".")
            moved = known and earlier_path and known.path == earlier_path + suffix
            if not known or ((adopted or moved) and known.path != path + suffix):
                is_root = not suffix and parent.is_root
                self._name_tree(child, path + suffix, is_root=is_root, is_shared=parent.is_shared)
            elif not known.is_shared and (parent.is_shared or known.path != path + suffix):
                self._name_tree(child, known.path, is_root=known.is_root, is_shared=True)
            elif known.path == path + suffix and type(child).__name__ in _CONTAINERS:
                self._name_children(child, known.path)

    def _unused(self, name: str) -> str:
        names = (name if number == 1 else f"{name}#{number}" for number in itertools.count(1))
        return next(name for name in names if name not in self._root_paths)

    def _on_death(self, key: int) -> Callable[[object], None]:
        return shield(lambda _: self._forget(key))

    def _forget(self, key: int) -> None:
        if entry := self._entries.pop(key, None):
            if entry.is_root:
                self._root_paths.discard(entry.path)
            self.outdated.emit(key)


def _running_modules() -> list[Any]:
    """Outermost first, once for each frame of their methods."""
    from rankscope._native import operators

    base = sys.modules["torch"].nn.Module
    return [owner for owner in reversed(operators.frame_owners()) if issubclass(type(owner), base)]


def _suffix_within(owner: Any, module: Any) -> str | None:
    """`.layers.0`, if the module is a child of the owner or of one of its containers."""
    for name, child in _children(owner):
        suffix = "" if _wraps(owner, name) else f".{name}"
        if child is module:
            return suffix
        if type(child).__name__ in _CONTAINERS and (rest := _suffix_within(child, module)):
            return suffix + rest
    return None


def _children(module: Any) -> list[tuple[str, Any]]:
    # Not `named_children`, which the job may have overridden.
    return [item for item in vars(module).get("_modules", {}).items() if item[1] is not None]


def _wraps(module: Any, child_name: str) -> bool:
    return child_name in _WRAPPED or (
        child_name == "module"
        and any(kind.__name__ in _PARALLEL_WRAPPERS for kind in type(module).__mro__)
    )


def _unwrapped(module: Any) -> Any:
    inner = [child for name, child in _children(module) if _wraps(module, name)]
    return _unwrapped(inner[0]) if inner else module
