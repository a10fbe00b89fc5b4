"""Enters the resources of Python's standard library in the registry."""

import builtins
import io
import os
import socket
import sys
import tempfile
import threading
import weakref
from typing import Any

from rankscope.core.capture.import_hook import when_imported
from rankscope.core.capture.source import Source, forwarding
from rankscope_sanitizer.resources.capture.registry import Registry
from rankscope_sanitizer.resources.kinds import ResourceKind
from rankscope_sanitizer.tap.hooks import add_attribute, observe_function, observe_method


class PythonHooks:
    def __init__(self, source: Source, registry: Registry) -> None:
        self._source, self._registry = source, registry
        self._finalized = source.guard(registry.finalized)

    def install(self) -> None:
        source = self._source
        source.patch(builtins, "open", observe_function(source, io, "open", self._file))
        os_open = observe_function(source, os, "open", self._descriptor)
        os.supports_dir_fd.add(os_open)  # shutil looks there before it removes a tree safely
        source.on_stop(lambda: os.supports_dir_fd.discard(os_open))
        observe_function(source, os, "dup", self._duplicate)
        observe_function(source, os, "pipe", self._pipe)
        observe_method(source, socket.socket, "__init__", self._socket)
        on_finalize = source.guard(lambda dying: self._finalized(dying.fileno()))
        finalize = forwarding(socket.socket.__del__, on_finalize)  # type: ignore[attr-defined]
        add_attribute(source, socket.socket, "__del__", finalize)
        observe_function(source, tempfile, "mkdtemp", self._directory)
        clean_up = vars(tempfile.TemporaryDirectory)["_cleanup"].__func__
        on_clean_up = source.guard(lambda _, path, *__, **___: self._directory_finalized(path))
        replacement: Any = classmethod(forwarding(clean_up, on_clean_up))
        source.patch(tempfile.TemporaryDirectory, "_cleanup", replacement)
        observe_method(source, threading.Thread, "start", self._thread)
        watch_segments = source.guard(self._watch_segments)
        source.on_stop(when_imported("multiprocessing.shared_memory", watch_segments))

    def _file(self, file: Any, /, *_: object, **__: object) -> None:
        """The result is positional only, as the job may call `open(file=...)`."""
        raw = getattr(getattr(file, "buffer", file), "raw", file)
        if type(raw) is not io.FileIO or not raw.closefd:
            return
        descriptor = raw.fileno()
        if not isinstance(raw.name, int):
            self._registry.opened_descriptor(ResourceKind.FILE, descriptor, _text(raw.name))
        reference = weakref.ref(raw)

        def warn_unclosed(outer: object) -> None:
            self._finalized(descriptor)
            if alive := reference():
                vars(io.FileIO)["_dealloc_warn"](alive, outer)

        # A buffered file calls this only if it is its finalizer that closes it.
        vars(raw)["_dealloc_warn"] = warn_unclosed

    def _descriptor(self, descriptor: int, path: object, *_: object, **__: object) -> None:
        self._registry.opened_descriptor(ResourceKind.FILE, descriptor, _text(path))

    def _duplicate(self, descriptor: int, original: int) -> None:
        if original > 2:  # a copy of stdout is kept on purpose, to redirect it
            self._registry.opened_descriptor(ResourceKind.FILE, descriptor, "")

    def _pipe(self, ends: tuple[int, int]) -> None:
        for descriptor in ends:
            self._registry.opened_descriptor(ResourceKind.FILE, descriptor, "a pipe")

    def _socket(self, _: None, made: socket.socket, *__: object, **___: object) -> None:
        self._registry.opened_descriptor(ResourceKind.SOCKET, made.fileno(), "")

    def _directory(self, path: str, *_: object, **__: object) -> None:
        whole = os.path.abspath(path)
        kind = ResourceKind.TEMPORARY_DIRECTORY
        self._registry.opened(kind, path, lambda: os.path.isdir(whole), _text(whole))

    def _directory_finalized(self, path: str) -> None:
        if os.path.isdir(path):
            self._finalized(path)

    def _thread(self, _: None, thread: threading.Thread) -> None:
        reference = weakref.ref(thread)

        def is_running() -> bool:
            alive = reference()
            return alive is not None and alive.is_alive()

        self._registry.opened(ResourceKind.THREAD, object(), is_running, thread.name)

    def _watch_segments(self) -> None:
        segments = sys.modules["multiprocessing.shared_memory"].SharedMemory
        observe_method(self._source, segments, "__init__", self._segment)

    def _segment(
        self, _: None, made: Any, name: object = None, create: bool = False, *__: Any, **___: Any
    ) -> None:
        path = f"/dev/shm/{made.name}"
        if create:  # it outlives every process until it is unlinked
            self._registry.opened(
                ResourceKind.SHARED_MEMORY, path, lambda: os.path.exists(path), path
            )
        else:
            self._registry.opened_descriptor(ResourceKind.SHARED_MEMORY, made._fd, path)


def _text(path: object) -> str:
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
