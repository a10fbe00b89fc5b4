"""Follows some steps through their passes: when memory peaks, and how much each pass allocates."""

import sys
from collections.abc import Sequence
from typing import Any

from rankscope.core.capture.source import Source
from rankscope.core.capture.step_signal import Pause
from rankscope.core.capture.steps import OptimizerCalls
from rankscope.core.capture.wrappers import wrap
from rankscope.core.model.memory_roles import StepPart
from rankscope_sanitizer.memory.capture.allocations import Allocations
from rankscope_sanitizer.memory.capture.census import Census
from rankscope_sanitizer.memory.capture.device_peaks import Contents, DeviceLevels, DevicePeaks
from rankscope_sanitizer.memory.capture.pace import Pace
from rankscope_sanitizer.memory.capture.storages import storages_in
from rankscope_sanitizer.memory.capture.usage_log import UsageLog

_CENSUS_SHARE_OF_TIME = 0.002
_READING_SHARE_OF_TIME = 0.0005  # of one reading; a measured step has four
_GROWTH_FOR_ANOTHER_WALK = 1.02


class PeakMemory(Source):
    name = "peak_memory"
    description = "the peak of a device's memory, and the weights, gradients and state at any peak"

    def start(self) -> None:
        from rankscope._native import capture

        self._torch: Any = sys.modules["torch"]
        self._is_detailed = capture.detailed
        allocations = self.session.sources.get(Allocations.name)
        self._ledger = allocations.tensors.ledger if isinstance(allocations, Allocations) else None
        self._log = self.session.kept(UsageLog)
        self._census, self._devices = self.session.kept(Census), self.session.kept(DevicePeaks)
        self._census_pace = Pace(_CENSUS_SHARE_OF_TIME)
        self._reading_pace = Pace(_READING_SHARE_OF_TIME)
        self._step_finished = self.session.step_finished
        self._first_turn = self._step_finished.turn
        self._stepless_samples = self._walked_at_bytes = 0
        self._counted_peaks: object = None
        self._has_counted = self._has_passes = self._was_sampled = False
        self._is_measured = True
        """In other steps, the hooks on the passes return at once."""
        self._turnover_at_start, self._backward_turnover = self._turnover(), 0
        self._device_types: set[str] = set()
        self._hook_backward()
        self._hook_optimizer()
        self.subscribe(self.session.step_finished, self._after_step)
        self.subscribe(self._log.sampling, self._at_sample)

    def finish(self) -> None:
        if self._counted_peaks is None:
            self._take_census()
        self._read(StepPart.UNKNOWN)

    @property
    def _steps(self) -> int:
        return self._step_finished.turn - self._first_turn + self._stepless_samples

    def _hook_optimizer(self) -> None:
        guarded, signal = (
            self.guard(self._after_optimizer),
            self.session.kept(OptimizerCalls).finished,
        )

        def after(optimizer: Any) -> None:
            if self._is_measured or self._peaks() != self._counted_peaks:
                guarded(optimizer)

        signal.connect(after)
        self.on_stop(lambda: signal.disconnect(after))

    def _hook_backward(self) -> None:
        before, after = self.guard(self._before_backward), self.guard(self._after_backward)

        def begin(roots: Any = (), *_: object, **__: object) -> int | None:
            return before(roots) if self._is_measured else None

        def end(turnover: int | None) -> None:
            if turnover is not None:
                after(turnover)

        wrap(self, self._torch.autograd, "_engine_run_backward", begin, end)

    def _before_backward(self, roots: Sequence[Any]) -> int | None:
        if self._torch._C._current_graph_task_id() >= 0:  # inside another, as with checkpointing
            return None
        self._has_passes = True
        roots = [root for root in roots if isinstance(root, self._torch.Tensor)]
        if not self._steps:
            with self._torch._C.DisableTorchFunction():
                self._follow({storage.device for storage in storages_in(roots)})
        self._read(StepPart.FORWARD)
        allocated = sum(reading.allocated for reading in self._devices.latest.values())
        if allocated > self._walked_at_bytes * _GROWTH_FOR_ANOTHER_WALK and self._is_detailed():
            self._walked_at_bytes = allocated
            self._census.count_saved(roots)
        return self._turnover()

    def _after_backward(self, turnover_before: int) -> None:
        self._read(StepPart.BACKWARD)
        self._backward_turnover += self._turnover() - turnover_before

    def _after_optimizer(self, optimizer: Any) -> None:
        if not self._is_measured:
            self._step_finished.wake()
        if id(optimizer) not in self._census.optimizers:
            self._census.optimizers[id(optimizer)] = optimizer
            self._counted_peaks = None
        # Once in a step, which may have an optimizer for each parameter.
        if not self._has_counted and self._torch._C._current_graph_task_id() < 0:
            self._has_counted = True
            if self._is_measured:
                self._read(StepPart.OPTIMIZER)
            self._count_new_peak()

    def _after_step(self, _: int) -> Pause | None:
        """A new peak of host memory ends its pause, and so does a detailed step."""
        if self._is_measured:
            self._read_at_end_of_step()
            self._log.step_turnover = self._turnover() - self._turnover_at_start
            self._log.backward_turnover = self._backward_turnover if self._has_passes else -1
        self._count_new_peak()
        self._has_counted = self._is_measured = False
        if self._devices.latest and self._reading_pace.is_due(self._steps):
            self._measure_next_step()
            self._reading_pace.taken(self._steps)
        elif self._was_sampled or (self._devices.latest and self._is_detailed()):
            self._measure_next_step()
        if self._is_measured:
            return None
        return self._reading_pace.pause(self._steps) if self._devices.latest else Pause()

    def _at_sample(self, turn: int) -> None:
        if turn < 0:  # a job without steps
            self._stepless_samples += 1
            self._count_new_peak()
        self._was_sampled = True
        self._step_finished.wake()
        self._read_at_end_of_step()
        readings = self._devices.latest
        blocks = [reading.blocks for reading in readings.values()]
        self._log.device_blocks = sum(blocks) if blocks and min(blocks) >= 0 else -1
        if readings and "cuda" not in self._device_types:
            self.session.kept(DeviceLevels).record(turn, readings)

    def _measure_next_step(self) -> None:
        self._read(StepPart.UNKNOWN)
        self._is_measured, self._has_passes, self._was_sampled = True, False, False
        self._turnover_at_start, self._backward_turnover = self._turnover(), 0

    def _count_new_peak(self) -> None:
        """In the peak's own step or not at all: a later one has other gradients."""
        peaks = self._peaks()
        if peaks == self._counted_peaks:
            return
        if self._census_pace.is_due(self._steps) or self._counted_peaks is None:
            self._take_census()
            self._census_pace.taken(self._steps - 1)  # a second one in this step is due as well
        self._counted_peaks = peaks

    def _peaks(self) -> tuple[int, int]:
        """It changes with each new peak."""
        return self._ledger.peak_number if self._ledger else 0, self._devices.rises

    def _take_census(self) -> None:
        allocated = {device: reading.allocated for device, reading in self._devices.latest.items()}
        self._follow(self._census.count_state(self._ledger, allocated))

    def _follow(self, devices: set[Any]) -> None:
        for device in devices:
            self._devices.follow(device)
            if device.type != "cpu" and device.type not in self._device_types:
                self._device_types.add(device.type)
                self._read_before_resets(device.type)

    def _read_before_resets(self, device_type: str) -> None:
        """A job that resets its counters would otherwise take the peak of unread steps with it."""
        read = self.guard(self._before_reset)
        for name in (device_type, "accelerator"):
            if module := getattr(self._torch, name, None):
                wrap(self, module, "reset_peak_memory_stats", read)

    def _before_reset(self, *_: object, **__: object) -> None:
        rises = self._devices.rises
        self._read(StepPart.UNKNOWN)
        if self._devices.rises != rises:
            self._step_finished.wake()

    def _read_at_end_of_step(self) -> None:
        """Unless the job counts its own steps, only further optimizers can follow the first."""
        is_known = self._is_measured and self._has_counted and not self.session.counts_own_steps
        self._read(StepPart.OPTIMIZER if is_known else StepPart.UNKNOWN)

    def _read(self, part: StepPart) -> None:
        if self._devices.latest:
            has_state = bool(self._census.optimizers)
            # Until an optimizer has stepped, its weights are not known.
            has_gradients = self._census.has_gradients() if has_state else part is StepPart.BACKWARD
            self._devices.read(part, Contents(has_gradients, has_state))

    def _turnover(self) -> int:
        on_devices = sum(reading.turnover for reading in self._devices.latest.values())
        return on_devices + (self._ledger.turnover if self._ledger else 0)
