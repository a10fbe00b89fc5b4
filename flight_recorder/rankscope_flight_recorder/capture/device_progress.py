"""Follows how far the rank's device has come, with the marks of native/device/progress.h."""

from typing import Any

from rankscope.core.capture.source import Source
from rankscope.core.capture.step_signal import Pause
from rankscope.core.capture.torch_graphs import follow_captures, is_capturing
from rankscope.core.model.device_marks import MarkKind
from rankscope_flight_recorder.capture.guard_slots import guard_slots


class DeviceProgress(Source):
    name = "device"
    description = "which collectives and steps the device has reached and finished, from events"
    uses_torch_abi = True

    def start(self) -> None:
        import torch

        from rankscope._native import device

        self._torch = torch
        self._native = device
        self._device: Any = None
        self._has_collectives = False
        self._capturing: set[int] = set()
        self.on_stop(self.finish)
        self.on_stop(self._end_all_captures)
        self.subscribe(self.session.step_finished, self._mark_step)
        follow_captures(self, self._begin_capture, self._end_capture)

    def finish(self) -> None:
        self._native.stop()

    def follows(self, device: Any, *, may_switch: bool = True) -> bool:
        """For the device of a collective's tensors. The first of them is the rank's."""
        if may_switch and not self._has_collectives:
            self._has_collectives = True
            if device != self._device:
                self.guard(self._follow)(device)
        return self.running and bool(device == self._device)

    def follow_device_in_use(self) -> None:
        if self._device is None and (device := self._device_in_use()):
            self.guard(self._follow)(device)

    def _follow(self, device: Any) -> None:
        self._module = getattr(self._torch, device.type)
        device_type = self._module.current_stream(device).device_type
        self._native.start(self.recorder, device_type, device.index or 0, guard_slots())
        self._device = device
        self.session.step_finished.wake()

    def _mark_step(self, _: int) -> Pause | None:
        self.follow_device_in_use()
        if self._device is None:
            turn = self.session.step_finished.turn
            return Pause(steps=1 if turn < 8 else min(turn, 256))
        if not is_capturing(self._module):
            self._native.mark(MarkKind.STEP, 0)
        return None

    def _device_in_use(self) -> Any:
        """For a job without collectives. Asking must not initialise a device."""
        torch = self._torch
        accelerator = getattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))()
        module: Any = getattr(torch, accelerator.type, None)
        if accelerator.type == "cpu" or not getattr(module, "is_initialized", lambda: False)():
            return None
        index = module.current_device()
        # A job that never calls `set_device` may compute on another GPU than the current one.
        if accelerator.type == "cuda" and not torch._C._cuda_hasPrimaryContext(index):
            return None
        return torch.device(accelerator.type, index)

    def _begin_capture(self, graph: object) -> None:
        """An event would be captured into the graph, and a query would spoil the capture."""
        if id(graph) not in self._capturing:
            self._capturing.add(id(graph))
            self._native.pause()

    def _end_capture(self, graph: object) -> None:
        if id(graph) in self._capturing:
            self._capturing.remove(id(graph))
            self._native.resume()

    def _end_all_captures(self) -> None:
        while self._capturing:
            self._capturing.pop()
            self._native.resume()
