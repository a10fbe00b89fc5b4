"""Traces kernels, copies and their launches through CUPTI, on request.

CUPTI may slow a process for as long as that lives, so nothing here touches it until `profile`, an
explicit `--detail` or `rankscope kernels` asks for kernels.
"""

import time
from typing import Any, NamedTuple

from rankscope.core.capture.kernel_requests import KernelRequest, KernelRequestAnswer, read_request
from rankscope.core.capture.source import Source, Unavailable
from rankscope.core.capture.step_signal import Pause
from rankscope.core.capture.torch_support import has_nvidia_driver
from rankscope.core.capture.wrappers import wrap
from rankscope_profiler.capture.other_profilers import OtherProfilers

_WINDOW_NS = 60 * 10**9
_DRAIN_NS = 3 * 10**9
_PATIENCE_NS = 10 * 10**9
_POLL_S = 1.0
_STEPLESS_REQUEST_S = 30.0
_FIRST_CUDA_SAFE_WITH_GRAPHS = (12, 6)

_THE_REST_WORKS = "Everything but GPU kernels is still recorded."
_IMPORT_A_TRACE = "rankscope reads the traces of torch.profiler and Nsight Systems too."
_ONE_AT_A_TIME = f"CUPTI serves one profiler at a time. {_IMPORT_A_TRACE}"


class _Order(NamedTuple):
    """A request that is being served."""

    request: KernelRequest
    first_step: int
    began: float


class Cupti(Source):
    name = "cupti"
    description = "GPU kernels, copies and launches"

    def start(self) -> None:
        import torch

        from rankscope._native import cupti

        _require_nvidia(torch)
        self._torch, self._native = torch, cupti
        self._may_attach = self._is_following = False
        self._problem: Unavailable | None = None
        """Why this process can trace no more."""
        self._order: _Order | None = None
        self._seen_request = read_request(self.session.place.folder)
        self._next_poll = 0.0
        self.on_stop(cupti.detach)
        self._others = OtherProfilers(self, self._update)
        if _cuda_version(torch) < _FIRST_CUDA_SAFE_WITH_GRAPHS:
            for method in ("capture_begin", "replay"):
                wrap(self, torch.cuda.CUDAGraph, method, self.guard(self._before_unsafe_graph))
        self.subscribe(self.session.settings_applied, lambda _: self._update())
        self.subscribe(self.session.step_finished, self._poll_at_step)
        self.subscribe(self.session.collectives_counted, self._poll)
        # Initialising CUDA ourselves would break a job that is yet to fork.
        if torch.cuda.is_initialized():
            self._on_cuda_ready()
        else:
            torch.cuda._lazy_call(self.guard(self._on_cuda_ready))

    def finish(self) -> None:
        self._may_attach = False
        self._native.detach()
        if self._order:
            self._answer()

    def _on_cuda_ready(self) -> None:
        self._may_attach = True
        self._update()

    def _before_unsafe_graph(self, *_: object, **__: object) -> None:
        if not self._problem:
            reason = "before CUDA 12.6, tracing can hang a job that uses CUDA graphs"
            self._problem = Unavailable(reason, "Use a torch that is built for a newer CUDA.")
            self._update()

    def _update(self) -> None:
        """Attaches to CUPTI, rests or lets go of it, as things now stand."""
        if not self._may_attach:
            return
        settings = self.session.settings
        is_wanted = bool(self._order) or (settings.traces_kernels and settings.detail != "off")
        if self._obstacle():
            self._let_go()
        elif is_wanted and not self._is_following:
            self._attach()
        elif self._is_following and not is_wanted:
            self._native.rest()
            self._is_following = False
        if is_wanted and (obstacle := self._obstacle()):
            self.session.gap(f"GPU kernels were not recorded: {obstacle}", obstacle.advice)

    def _obstacle(self) -> Unavailable | None:
        if owner := self._others.owner:
            return Unavailable(f"{owner} was in use", _ONE_AT_A_TIME)
        return self._problem

    def _attach(self) -> None:
        # Half, so that the records are in the dump by the time that the hang is reported.
        stall_ns = int(min(self.session.settings.hang_after, 1e6) * 1e9 / 2)
        limits = stall_ns, _WINDOW_NS, _DRAIN_NS, _PATIENCE_NS
        try:
            if self._native.attach(*limits, OtherProfilers.kineto_has_run):
                self._is_following = True
            else:
                self._problem = Unavailable("another profiler was in use", _ONE_AT_A_TIME)
        except (RuntimeError, ValueError) as error:
            self._problem = Unavailable(str(error), _THE_REST_WORKS)

    def _let_go(self) -> None:
        # Also if it was an earlier recording that attached: its thread may still be at work.
        self._is_following = False
        if not self._native.detach():
            self._native.abandon()

    def _poll_at_step(self, step: int) -> Pause | None:
        self._poll(step)
        if self._order or not self._may_attach:
            return None
        return Pause(seconds=self._next_poll - time.monotonic())

    def _poll(self, _: int) -> None:
        if self._order and self._is_served(self._order):
            self._answer()
            self._update()
        if time.monotonic() < self._next_poll or self._order or not self._may_attach:
            return
        self._next_poll = time.monotonic() + _POLL_S
        request = read_request(self.session.place.folder)
        if request is None or request == self._seen_request:
            return
        if self._torch.cuda.is_current_stream_capturing():
            return
        self._seen_request = request
        if not request.ranks or (self.session.process.get("rank") or 0) in request.ranks:
            self._serve(request)

    def _serve(self, request: KernelRequest) -> None:
        step = self.recorder.step
        # The step that has begun would be traced only in part. Without steps, all is step 0.
        self._order = _Order(request, step + 1 if step else 0, time.monotonic())
        self.session.step_finished.wake()
        self._update()
        if self._obstacle():
            self._answer()
        else:
            self._native.request_detailed_steps(request.steps)

    def _is_served(self, order: _Order) -> bool:
        if self.recorder.step == 0:
            return time.monotonic() - order.began >= _STEPLESS_REQUEST_S
        return self.recorder.step >= max(order.first_step, 1) + order.request.steps

    def _answer(self) -> None:
        assert self._order
        request, first_step, _ = self._order
        self._order = None
        problem = str(self._obstacle() or "")
        self.session.record(
            KernelRequestAnswer(request=request.id, first_step=first_step, problem=problem)
        )


def _cuda_version(torch: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in torch.version.cuda.split(".")[:2])


def _require_nvidia(torch: Any) -> None:
    for attribute, name in (("hip", "ROCm"), ("xpu", "XPU")):
        if getattr(torch.version, attribute, None):
            reason = f"this torch is built for {name}, and only NVIDIA's GPUs are traced"
            raise Unavailable(reason, f"{_THE_REST_WORKS} {_IMPORT_A_TRACE}", expected=True)
    if not torch.version.cuda:
        raise Unavailable("this torch is built without CUDA", expected=True)
    if not has_nvidia_driver():
        advice = "In a container, pass the GPUs in (docker run --gpus all)."
        raise Unavailable("there is no NVIDIA GPU or driver here", advice, expected=True)
