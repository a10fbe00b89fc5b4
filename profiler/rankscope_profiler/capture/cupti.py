"""Traces kernels, copies and their launches through CUPTI, whenever no other profiler wants it."""

import functools
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankscope.core.capture.import_hook import when_imported
from rankscope.core.capture.self_tests import cached_self_test
from rankscope.core.capture.source import Source, Unavailable, forwarding
from rankscope.core.capture.torch_support import has_nvidia_driver

_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_NSIGHT_VARIABLES = ("CUDA_INJECTION64_PATH", "NSYS_PROFILING_SESSION_ID")
_THE_REST_WORKS = "Everything but GPU kernels is still recorded."
_IMPORT_A_TRACE = "rankscope reads the traces of torch.profiler and Nsight Systems too."
_ONE_AT_A_TIME = f"CUPTI serves one profiler at a time. {_IMPORT_A_TRACE}"


class Cupti(Source):
    name = "cupti"
    description = "GPU kernels, copies and launches"

    def start(self) -> None:
        import torch

        from rankscope._native import cupti

        _require_nvidia(torch)
        if self.session.settings.detail == "off":
            raise Unavailable('detail is "off"', expected=True)
        self._torch, self._native = torch, cupti
        self._cuda_is_ready = False
        self._owners: set[str] = set()
        self.on_stop(cupti.detach)
        self._share_with_other_profilers()
        if torch.cuda.is_initialized():
            self._on_cuda_ready()
        else:
            # Initialising CUDA ourselves would break a job that is yet to fork.
            torch.cuda._lazy_call(self.guard(self._on_cuda_ready))

    def finish(self) -> None:
        self._cuda_is_ready = False
        self._native.detach()

    def _on_cuda_ready(self) -> None:
        if any(name in os.environ for name in _NSIGHT_VARIABLES):
            raise Unavailable("the job runs under Nsight", _ONE_AT_A_TIME)
        if problem := cached_self_test("rankscope.gpu_self_test", _installation(self._torch)):
            raise Unavailable(
                problem, f"{_THE_REST_WORKS} To try again, delete ~/.cache/rankscope."
            )
        self._cuda_is_ready = True
        self._attach()

    def _attach(self) -> None:
        if self._owners or not self._cuda_is_ready:
            return
        # Half, so that the records are in the dump by the time that the hang is reported.
        stall_ns = int(min(self.session.settings.hang_after, 1e6) * 1e9 / 2)
        try:
            attached = self._native.attach(stall_ns)
        except (RuntimeError, ValueError) as error:
            raise Unavailable(str(error), _THE_REST_WORKS) from error
        if not attached:
            self._report("another profiler")

    def _share_with_other_profilers(self) -> None:
        kineto = self._torch.autograd.profiler
        self._share("torch.profiler", kineto, "_prepare_profiler", "_disable_profiler")
        if self._torch.autograd._profiler_enabled():
            self._yield_to("torch.profiler")
        for module, hook in (
            ("torch.profiler._cupti_monitor", self._share_with_monitor),
            ("triton.profiler", functools.partial(self._yield_to, "Triton's Proton")),
        ):
            self.on_stop(when_imported(module, self.guard(hook)))

    def _share_with_monitor(self) -> None:
        module = sys.modules["torch.profiler._cupti_monitor"]
        self._share("torch's CUPTI monitor", module.CuptiMonitor, "start", "stop")
        if module.get_monitor():
            self._yield_to("torch's CUPTI monitor")

    def _share(self, owner: str, holder: Any, begins: str, ends: str) -> None:
        give_way = self.guard(lambda *_, **__: self._yield_to(owner))
        resume = self.guard(lambda: self._resume_after(owner))
        self.patch(holder, begins, forwarding(getattr(holder, begins), give_way))
        self.patch(holder, ends, _followed_by(getattr(holder, ends), resume))

    def _yield_to(self, owner: str) -> None:
        self._owners.add(owner)
        self._native.detach()
        self._report(owner)

    def _resume_after(self, owner: str) -> None:
        # torch.profiler then finalizes CUPTI on a thread of its own, under any call of ours.
        if os.environ.get("TEARDOWN_CUPTI") == "1":
            raise Unavailable(f"{owner} shuts CUPTI down when it ends", "Unset TEARDOWN_CUPTI.")
        self._owners.discard(owner)
        self._attach()

    def _report(self, owner: str) -> None:
        self.session.gap(f"GPU kernels were not recorded while {owner} ran", _ONE_AT_A_TIME)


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


def _installation(torch: Any) -> str:
    try:
        driver = _DRIVER_VERSION.read_text(errors="replace")
    except OSError:
        driver = ""
    return f"{platform.node()} {driver} {torch.__version__} {torch.__file__}"


def _followed_by(original: Callable[..., Any], after: Callable[[], object]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            after()

    return functools.wraps(original)(forward)
