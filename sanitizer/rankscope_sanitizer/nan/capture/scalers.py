"""Notices whether a GradScaler is at work, since the overflows that it skips are no fault."""

import weakref
from typing import Any

import torch

from rankscope.core.capture.source import Source, forwarding

_MOST_SKIPS_IN_A_ROW = 30


class Scalers:
    def __init__(self, source: Source) -> None:
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._skips = 0
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        # The second is called in each step, and so finds the scalers that were there before us.
        for name in ("__init__", "_check_scale_growth_tracker"):
            source.patch(scaler, name, forwarding(vars(scaler)[name], source.guard(self._meet)))
        source.subscribe(source.session.step_finished, self._stepped)

    @property
    def in_use(self) -> bool:
        return any(getattr(scaler, "_enabled", False) for scaler in self._scalers)

    @property
    def are_stuck(self) -> bool:
        """No scale is small enough, so the overflow does not come from scaling."""
        return self._skips > _MOST_SKIPS_IN_A_ROW

    def _meet(self, scaler: Any, *args: object, **_: object) -> None:
        self._scalers.add(scaler)
        self._skips += args == ("update",)

    def _stepped(self, _: int) -> None:
        self._skips = 0
