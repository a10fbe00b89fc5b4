"""Puts a kernel in front of every c10d operator, at the dispatcher's BackendSelect key."""

from collections.abc import Callable
from typing import Any

from rankscope.core.capture.source import shield
from rankscope.flight_recorder.c10d.operators import Operator, find_operators

Finish = Callable[[Any, bool], object]
"""Called with the operator's result, and whether it raised."""
Observer = Callable[[Operator, tuple[Any, ...]], Finish | None]


class Kernels:
    """There is one set for the process, because the dispatcher holds one kernel for each key."""

    def __init__(self) -> None:
        self.observer: Observer | None = None
        self._library: Any = None
        self._calls_in_progress: list[None] = []

    def install(self, observer: Observer) -> list[str]:
        """The observer must not raise. Returns the collectives whose arguments we cannot read."""
        import torch

        operators, unknown = find_operators()
        if self._library is None:
            self._library = torch.library.Library("c10d", "IMPL")
            for operator in operators:
                kernel = shield(self._kernel_for(operator))
                self._library.impl(operator.name, kernel, "BackendSelect", with_keyset=True)
        self.observer = observer
        return unknown

    def remove(self) -> None:
        self.observer = None
        # Removing a kernel under a thread that is inside it would free it there. It forwards on.
        if self._library is not None and not self._calls_in_progress:
            self._library._destroy()
            self._library = None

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
            finish = observer(operator, args) if observer and is_real else None
            result, raised = None, True
            in_progress.append(None)
            try:
                result, raised = redispatch(onward, *args, **kwargs), False
                return result
            finally:
                in_progress.pop()
                if finish:
                    finish(result, raised)

        return kernel


KERNELS = Kernels()
