"""Knows who else uses CUPTI, which serves one profiler at a time."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from rankscope.core.capture.import_hook import when_imported
from rankscope.core.capture.source import Source
from rankscope.core.capture.wrappers import wrap

_KINETO = "torch.profiler"
_MONITOR = "torch's CUPTI monitor"

_OWNERS_BY_VARIABLE = {
    "CUDA_INJECTION64_PATH": "Nsight",
    "NSYS_PROFILING_SESSION_ID": "Nsight",
    # It starts a trace from a thread of its own at any time, past every hook of ours.
    "KINETO_USE_DAEMON": "torch.profiler's daemon (KINETO_USE_DAEMON)",
}
_OWNERS_BY_IMPORT = {
    "triton.profiler": "Triton's Proton",
    # From torch 2.14 on. It leaves CUPTI in a mode from which there is no way back.
    "torch.profiler._cupti": _MONITOR,
    "torch.profiler._cuspy": _MONITOR,
}
_OLD_MONITOR = "torch.profiler._cupti_monitor"


def owner_by_environment() -> str | None:
    return next((owner for name, owner in _OWNERS_BY_VARIABLE.items() if name in os.environ), None)


class OtherProfilers:
    kineto_has_run = False
    """In this process. It keeps its subscription afterwards, but no longer uses it."""

    def __init__(self, source: Source, changed: Callable[[], object]) -> None:
        """`changed` is called before another profiler touches CUPTI, and after it has ended."""
        import torch

        self._source, self._changed = source, changed
        self._owners: dict[str, None] = {}
        if owner := owner_by_environment():
            self._owners[owner] = None
        if torch.autograd._profiler_enabled():
            self._owners[_KINETO] = None
        self._follow(_KINETO, torch.autograd.profiler, "_prepare_profiler", "_disable_profiler")
        hooks: dict[str, Callable[[], None]] = {
            module: functools.partial(self._begins, owner)
            for module, owner in _OWNERS_BY_IMPORT.items()
        }
        for module, hook in {**hooks, _OLD_MONITOR: self._follow_old_monitor}.items():
            source.on_stop(when_imported(module, source.guard(hook)))

    @property
    def owner(self) -> str | None:
        return next(iter(self._owners), None)

    def _follow_old_monitor(self) -> None:
        """Every `record_function` imports this one, so its import means nothing."""
        module = sys.modules[_OLD_MONITOR]
        self._follow(_MONITOR, module.CuptiMonitor, "start", "stop")
        if module.get_monitor():
            self._begins(_MONITOR)

    def _follow(self, owner: str, holder: Any, start: str, stop: str) -> None:
        guard = self._source.guard
        wrap(self._source, holder, start, guard(lambda *_, **__: self._begins(owner)))
        wrap(self._source, holder, stop, lambda *_, **__: None, guard(lambda _: self._ends(owner)))

    def _begins(self, owner: str) -> None:
        self._owners[owner] = None
        self._changed()

    def _ends(self, owner: str) -> None:
        OtherProfilers.kineto_has_run |= owner == _KINETO
        self._owners.pop(owner, None)
        if os.environ.get("TEARDOWN_CUPTI") == "1":
            # It finalizes CUPTI on a thread of its own, under any call of ours.
            self._owners[f"{owner}, which shuts CUPTI down when it ends (TEARDOWN_CUPTI=1),"] = None
        self._changed()
