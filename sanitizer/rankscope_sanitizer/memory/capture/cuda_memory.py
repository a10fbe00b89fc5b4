"""Follows allocated bytes on CUDA devices, and asks for their stacks once they keep growing."""

import sys
from typing import Any

from rankscope.core.capture.source import Source, Unavailable, forwarding
from rankscope.core.capture.step_signal import Pause
from rankscope_sanitizer.memory.capture.device_memory import DeviceMemory
from rankscope_sanitizer.memory.capture.history_schedule import HistorySchedule
from rankscope_sanitizer.memory.capture.pace import Pace
from rankscope_sanitizer.memory.capture.usage_log import UsageLog


class CudaMemory(Source):
    name = "cuda_memory"
    description = "allocated GPU memory, the lines that make it grow, and running out of it"

    def start(self) -> None:
        self._torch: Any = sys.modules["torch"]
        cuda = self._torch.cuda
        if not hasattr(self._torch._C, "_cuda_attach_out_of_memory_observer"):
            raise Unavailable("this torch was built without CUDA", expected=True)
        self.memory: DeviceMemory | None = None
        self._log = self.session.kept(UsageLog)
        self._level_pace, self._search_pace, self._stack_pace = Pace(2e-3), Pace(2e-4), Pace(2e-3)
        self._schedule = HistorySchedule()
        self._samples = self._sampled_step = 0
        self._owns_history = self._job_has_history = False
        self._set_history = cuda.memory._record_memory_history
        watched = forwarding(self._set_history, self.guard(self._job_sets_history))
        self.patch(cuda.memory, "_record_memory_history", watched)
        self.on_stop(self._stop_history)
        # Never before the job does: CUDA cannot be used in a process forked after that.
        cuda._lazy_call(self.guard(self._cuda_started))

    def _cuda_started(self) -> None:
        if (backend := self._torch.cuda.get_allocator_backend()) != "native":
            raise Unavailable(f"the {backend} allocator has no snapshots")
        memory = self.memory = self.session.kept(DeviceMemory)
        self.subscribe(memory.ran_out, lambda failure: memory.note_failure(*failure))
        self.subscribe(self.session.step_finished, lambda _: self._log_step(memory))
        self.subscribe(self._log.sampling, lambda turn: self._sample(memory, turn))

    def _log_step(self, memory: DeviceMemory) -> Pause:
        turn = self.session.step_finished.turn
        sampled = self._sampled_step == self.recorder.step
        if not sampled and self._level_pace.is_due(turn):
            memory.log_levels()
            self._level_pace.taken(turn)
        return self._level_pace.pause(turn)

    def _sample(self, memory: DeviceMemory, turn: int) -> None:
        self._samples += 1
        self._sampled_step = self.recorder.step
        if self._search_pace.is_due(self._samples):
            memory.find_devices_in_use()
            self._search_pace.taken(self._samples)
        levels = memory.log_levels()
        memory.totals.record_levels(turn, levels)
        is_scheduled = self._schedule.is_on_after(sum(levels.values()))
        if is_scheduled or "leaks" in self.session.sources:
            self._start_history()
            if self._stack_pace.is_due(self._samples):
                memory.sample_stacks(turn)
                self._stack_pace.taken(self._samples)
        else:
            self._stop_history()

    def _start_history(self) -> None:
        is_on = getattr(self._torch._C, "_cuda_isHistoryEnabled", lambda: False)
        if not (self._owns_history or self._job_has_history or is_on()):
            # Only the stacks of live blocks. Without `max_entries` the trace itself would leak.
            self._set_history("state", context="state", stacks="python", max_entries=1)
            self._owns_history = True

    def _stop_history(self) -> None:
        if self._owns_history:
            self._owns_history = False
            self._set_history(None)

    def _job_sets_history(self, enabled: object = "all", *_: object, **__: object) -> None:
        self._owns_history, self._job_has_history = False, bool(enabled)
