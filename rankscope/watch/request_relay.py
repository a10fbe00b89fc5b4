"""Carries a request for kernels to ranks that must not touch the output folder's filesystem."""

import contextlib
import time
from pathlib import Path

from rankscope.core.capture.kernel_requests import REQUEST_FILE, KernelRequest, read_request
from rankscope.core.capture.stalls import unless_stalled
from rankscope.watch.shared_files import replace_text

_PERIOD_S = 2.0
_AWAITED_FOR_S = 300.0


class RequestRelay:
    def __init__(self, output: Path, host_folder: Path) -> None:
        self._output, self._host_folder = output, host_folder
        self._due = self._awaited_until = 0.0
        self._relayed: KernelRequest | None = None

    @property
    def is_answer_awaited(self) -> bool:
        """The dumps should then be copied often. A command that was killed leaves its request."""
        return self._relayed is not None and time.monotonic() < self._awaited_until

    def poll(self) -> None:
        if self._output == self._host_folder or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _PERIOD_S
        with contextlib.suppress(OSError):
            request = unless_stalled(self._output, lambda: read_request(self._output))
            if request == self._relayed:
                return
            if request:
                replace_text(self._host_folder / REQUEST_FILE, request.as_text())
            else:
                (self._host_folder / REQUEST_FILE).unlink(missing_ok=True)
            self._relayed, self._awaited_until = request, time.monotonic() + _AWAITED_FOR_S
