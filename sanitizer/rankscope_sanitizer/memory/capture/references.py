"""Finds the shortest chain of references from a variable to each object, running no user code."""

import collections
import contextlib
import gc
import inspect
import os
import re
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

from rankscope.core.capture.source import PACKAGES
from rankscope.core.model.frames import Frame

Root = tuple[str, str, object]
"""A variable's name, where it lives, and its value."""

_MOST_OBJECTS = 3_000_000
_LONGEST_PATH = 160
_MOST_NAMED_KEYS = 24
_SCALARS = frozenset((int, float, bool, type(None), types.CodeType))
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_MODULE_MEMBER = re.compile(r"\._(?:modules|buffers|parameters)(?:\['(\w+)'\]|(?=\[))")


class References:
    """It keeps alive all that it has seen, so it must be short-lived."""

    def __init__(self) -> None:
        self.seen: dict[int, object] = {}
        self._parents: dict[int, int] = {}
        self._paths: dict[int, tuple[str, str]] = {}
        self._user_modules = {name for name, module in _modules() if _is_users(module)}
        self._put_off: list[object] = []

    def from_user_code(self, *first: Root) -> Iterator[object]:
        return self._walk([*first, *self._roots(of_user=True)], everywhere=False)

    def from_libraries(self) -> Iterator[object]:
        return self._walk(self._roots(of_user=False), everywhere=True)

    def path(self, target: object) -> str:
        """Such as `history[*].logits (in main)`: the items of one container share their path."""
        chain = [id(target)]
        while chain[-1] not in self._paths:
            chain.append(self._parents[chain[-1]])
        path, where = self._paths[chain[-1]]
        for child in reversed(chain[:-1]):
            label = self._label(self._parents[child], self.seen[child])
            is_linked_list = label != "[*]" and path.endswith(label)
            path += "" if is_linked_list or len(path) > _LONGEST_PATH else label
            self._paths[child] = path, where
        path = _MODULE_MEMBER.sub(lambda found: f".{found[1]}" if found[1] else "", path)
        return f"`{path}` ({where})"

    def _walk(self, roots: Iterable[Root], *, everywhere: bool) -> Iterator[object]:
        queue = collections.deque(self._put_off if everywhere else ())
        for name, where, value in roots:
            if id(value) not in self.seen:
                self.seen[id(value)], self._paths[id(value)] = value, (name, where)
                queue.append(value)
        while queue and len(self.seen) < _MOST_OBJECTS:
            parent = queue.popleft()
            if not everywhere and self._is_library_class(parent):
                self._put_off.append(parent)
                continue
            yield parent
            for child in referents(parent):
                if type(child) not in _SCALARS and id(child) not in self.seen:
                    self.seen[id(child)], self._parents[id(child)] = child, id(parent)
                    queue.append(child)

    def _is_library_class(self, value: Any) -> bool:
        if not issubclass(type(value), type):
            return False
        module = type.__getattribute__(value, "__dict__").get("__module__")
        return type(module) is not str or module not in self._user_modules

    def _roots(self, *, of_user: bool) -> Iterator[Root]:
        for frame in _running_frames():
            code = frame.f_code
            is_ours = str(frame.f_globals.get("__name__")).partition(".")[0] in PACKAGES
            if not is_ours and Frame(code.co_filename, 0, "").is_user_code == of_user:
                where = f"a variable of {code.co_name} in {os.path.basename(code.co_filename)}"
                yield from ((name, where, value) for name, value in _variables(frame))
        for module, content in _modules():
            if (module in self._user_modules) == of_user and not module.startswith("rankscope"):
                file = os.path.basename(str(content.get("__file__"))) if of_user else module
                names = [item for item in list(content.items()) if item[0] != "__builtins__"]
                yield from ((str(name), f"a global of {file}", value) for name, value in names)

    def _label(self, parent_id: int, child: object) -> str:
        parent: Any = self.seen[parent_id]
        if issubclass(type(parent), dict):
            owner = self.seen.get(self._parents.get(parent_id, 0))
            if issubclass(type(owner), type) or _attributes(owner) is parent:
                return f".{_key_of(parent, child)}"
            key = _key_of(parent, child) if dict.__len__(parent) <= _MOST_NAMED_KEYS else None
            return f"[{key!r}]" if type(key) is str and not re.search(r"\d\d|\d$", key) else "[*]"
        if issubclass(type(parent), _SEQUENCES):
            return "[*]"
        if type(parent) is types.FunctionType and child is not parent.__dict__:
            cells = zip(parent.__code__.co_freevars, parent.__closure__ or (), strict=False)
            names = [name for name, cell in cells if cell is child]
            return f".<closure>.{names[0]}" if names else ".__defaults__"
        attributes = _attributes(parent)
        name = _key_of(attributes, child) if attributes else None
        return f".{name}" if name else _slot_of(parent, child)


def referents(parent: Any) -> list[object]:
    """Leaves out the globals of modules and functions, which have names of their own."""
    if issubclass(type(parent), types.ModuleType):
        return []
    if type(parent) is types.FunctionType:
        return [*(parent.__closure__ or ()), parent.__defaults__, parent.__dict__]
    return gc.get_referents(parent)


def _attributes(owner: object) -> dict[str, object] | None:
    for kind in type(owner).__mro__:
        described = vars(kind).get("__dict__")
        if isinstance(described, types.GetSetDescriptorType | types.MemberDescriptorType):
            found = described.__get__(owner)
            return found if type(found) is dict else None
    return None


def _key_of(mapping: dict[Any, object], child: object) -> object:
    return next((key for key, value in list(dict.items(mapping)) if value is child), None)


def _slot_of(parent: object, child: object) -> str:
    for kind in type(parent).__mro__:
        for name, described in list(vars(kind).items()):
            with contextlib.suppress(AttributeError):
                is_slot = type(described) is types.MemberDescriptorType and name != "__dict__"
                if is_slot and described.__get__(parent) is child:
                    return f".{name}"
    return ""


def _modules() -> Iterator[tuple[str, dict[str, object]]]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and (content := _attributes(module)):
            yield name, content


def _is_users(content: dict[str, object]) -> bool:
    file, name = content.get("__file__"), str(content.get("__name__"))
    is_own_file = type(file) is str and Frame(file, 0, "").is_user_code
    return name == "__main__" or (is_own_file and not name.startswith("rankscope"))


def _running_frames() -> Iterator[types.FrameType]:
    # A thread that is inside a tracing hook would write our changes back into its variables.
    is_traced = threading.gettrace() or threading.getprofile()
    # No variable may keep this frame: from 3.12 on, that cycle would keep its callers' too.
    frame: types.FrameType | None
    for frame in [sys._getframe()] if is_traced else sys._current_frames().values():
        while frame:
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not frame.f_trace:
                yield frame
            frame = frame.f_back


def _variables(frame: types.FrameType) -> list[tuple[str, object]]:
    variables = frame.f_locals
    items = list(variables.items())
    # Before Python 3.13 the frame keeps this copy, and with it each value as it is now.
    if type(variables) is dict and sys.getrefcount(variables) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return items
