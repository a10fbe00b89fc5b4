"""Hashes the operands that lie on a device. Their rows are filled in when the hashes are back."""

import functools
import threading
from typing import Any

import torch

from rankscope._native import values
from rankscope_sanitizer.tap.device_hash import device_hash, folded
from rankscope_sanitizer.tap.tensors import Arrivals, Download, current_stream, is_capturing

_BATCH = 1024


class DeviceHashes:
    """Use it inside `unseen`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._hashed: dict[tuple[Any, Any], list[tuple[int, Any]]] = {}
        self._arrivals = Arrivals()

    def measure(self, addresses: list[int], first_ticket: int) -> None:
        """Each address is that of a TensorImpl which is alive."""
        for ticket, address in enumerate(addresses, first_ticket):
            tensor = torch._C._wrap_tensor_impl(values.capsule(address))
            # Our kernels would become a part of the job's graph.
            if is_capturing(tensor.device) or torch._C._get_tracing_state():
                continue
            lane = tensor.device, current_stream(tensor.device)
            with self._lock:
                hashed = self._hashed.setdefault(lane, [])
                hashed.append((ticket, device_hash(tensor)))
                if len(hashed) >= _BATCH:
                    self._download(lane)

    def advance(self, *, at_exit: bool = False) -> None:
        """Only between operators, since a row must be written before it gets its hash."""
        with self._lock:
            if any(is_capturing(device) for device, _ in self._hashed):
                return
            for device, stream in list(self._hashed):
                with torch.get_device_module(device).stream(stream):
                    self._download((device, stream))
            self._arrivals.advance(at_exit=at_exit)

    def _download(self, lane: tuple[Any, Any]) -> None:
        tickets, totals = zip(*self._hashed.pop(lane), strict=True)
        download = Download(totals)
        self._arrivals.queue([download], functools.partial(_deliver, list(tickets), download))


def _deliver(tickets: list[int], download: Download) -> None:
    values.deliver_hashes(tickets, [folded(total) for total in download.numbers()])
