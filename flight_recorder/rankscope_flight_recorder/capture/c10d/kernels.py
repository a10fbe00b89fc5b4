"""Puts a kernel in front of every c10d operator, at the dispatcher's BackendSelect key.

Where native kernels stand there, the Python ones get only the calls that those pass on.
"""

import threading
from collections.abc import Callable
from typing import Any

from rankscope.core.capture.source import shield
from rankscope_flight_recorder.capture.c10d.native_kernels import (
    PYTHON_KEY,
    register_native_kernels,
)
from rankscope_flight_recorder.capture.c10d.operators import Operator, find_operators

Finish = Callable[[Any, bool], object]
"""Called with the operator's result, and whether it raised."""
Observer = Callable[[Operator, tuple[Any, ...]], Finish | None]

_REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, MemoryError)
"""What an operator raises. A Ctrl-C is raised as it returns, when the backend has the call."""


class Kernels:
    """There is one set for each namespace, because the dispatcher holds one kernel for each key."""

    def __init__(
        self, namespace: str, find: Callable[[], tuple[list[Operator], list[str]]]
    ) -> None:
        self._namespace, self._find = namespace, find
        self.observer: Observer | None = None
        self._library: Any = None
        self._native_library: Any = None
        self._calls_in_progress: list[None] = []

    @property
    def are_native(self) -> bool:
        return self._native_library is not None

    def install(self, observer: Observer, *, native: bool = False) -> list[str]:
        """Returns the collectives whose arguments we cannot read."""
        import torch

        operators, unknown = self._find()
        if self._library is None:
            self._library = torch.library.Library(self._namespace, "IMPL")
            key = PYTHON_KEY if native else "BackendSelect"
            for operator in operators:
                kernel = shield(self._kernel_for(operator))
                self._library.impl(operator.name, kernel, key, with_keyset=True)
            if native:
                self._native_library = register_native_kernels(self._namespace, operators)
        self.observer = observer
        return unknown

    def remove(self) -> None:
        from rankscope._native import collectives

        self.observer = None
        # Another thread may have looked a kernel up and be waiting for the GIL, and removing the
        # kernel would free it there. So beside other threads the kernels stay, and only forward.
        is_in_use = self._calls_in_progress or collectives.has_calls_in_progress()
        if threading.active_count() == 1 and not is_in_use:
            for library in filter(None, (self._native_library, self._library)):
                library._destroy()
            self._library = self._native_library = None

    def _kernel_for(self, operator: Operator) -> Callable[..., Any]:
        import torch

        keys = torch._C.DispatchKey
        below_us = torch._C._dispatch_keyset_full_after(keys.BackendSelect)
        redispatch, in_progress = operator.redispatch, self._calls_in_progress
        identify = getattr(type(below_us), "raw_repr", repr)
        routes: dict[object, tuple[Any, bool]] = {}

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            bits = identify(keyset)
            if bits not in routes:
                # Tracing with fake tensors makes phantom calls, which no peer ever sees.
                routes[bits] = keyset & below_us, not keyset.has(keys.Meta)
            onward, is_real = routes[bits]
            observer = self.observer
            finish = result = None
            raised = False
            in_progress.append(None)
            try:
                if observer and is_real:
                    finish = observer(operator, args)
                result = redispatch(onward, *args, **kwargs)
                return result
            except _REFUSALS:
                raised = True
                raise
            finally:
                in_progress.pop()
                if finish:
                    finish(result, raised)

        return kernel


KERNELS = Kernels("c10d", find_operators)
