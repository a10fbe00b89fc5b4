"""Marks the backward pass on the device, which splits a step's device time into its phases."""

import sys
from typing import Any

from rankscope.core.capture.source import Source
from rankscope.core.capture.step_signal import Pause
from rankscope.core.capture.wrappers import wrap
from rankscope.core.model.device_marks import BACKWARD_LABEL, MarkKind


class DevicePhases(Source):
    name = "device_phases"
    description = "the device's time in each step's forward pass, backward pass and update"

    def start(self) -> None:
        from rankscope._native import device

        self._native = device
        self._torch: Any = sys.modules["torch"]
        self._is_hooked = False
        self.subscribe(self.session.step_finished, self._hook_if_on_a_device)

    def _hook_if_on_a_device(self, _: int) -> Pause:
        """Pauses end when a device is first followed."""
        if not self._is_hooked and self._native.is_marking():
            self._is_hooked = True
            before, after = self.guard(self._begin), self.guard(self._end)
            wrap(self, self._torch.autograd, "_engine_run_backward", before, after)
        return Pause(steps=self.session.step_finished.turn)

    def _begin(self, *_: object, **__: object) -> bool:
        """A pass inside another, as of a checkpoint, belongs to the outer one."""
        is_outermost: bool = self._torch._C._current_graph_task_id() < 0
        if is_outermost:
            self._native.mark(MarkKind.BEGIN, BACKWARD_LABEL)
        return is_outermost

    def _end(self, is_outermost: bool | None) -> None:
        if is_outermost:
            self._native.mark(MarkKind.END, BACKWARD_LABEL)
