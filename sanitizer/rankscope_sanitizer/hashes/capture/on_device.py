"""Hashes the operands that lie on a device. Their rows are filled in when the hashes are back."""

import collections
import functools
import threading
from typing import Any

import torch

from rankscope._native import values
from rankscope_sanitizer.tap.device_hash import device_hash, folded
from rankscope_sanitizer.tap.tensors import Arrivals, Download, is_capturing

_BEING_WRITTEN = 64
"""The newest downloads may belong to operators that still run, and so have no rows yet."""


class DeviceHashes:
    """Use it inside `unseen`.

    Each hash leaves the device at once. While torch.compile warms a graph up, a tensor that
    outlives the warm-up is an error.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._arrivals = Arrivals()

    def measure(self, addresses: list[int], first_ticket: int) -> None:
        """Each address is that of a TensorImpl which is alive."""
        hashes: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
        for ticket, address in enumerate(addresses, first_ticket):
            tensor = torch._C._wrap_tensor_impl(values.capsule(address))
            # Our kernels would become a part of the job's graph.
            if not is_capturing(tensor.device) and not torch._C._get_tracing_state():
                hashes[tensor.device][ticket] = device_hash(tensor)
        with self._lock:
            for by_ticket in hashes.values():
                download = Download(by_ticket.values())
                deliver = functools.partial(_deliver, list(by_ticket), download)
                self._arrivals.add([download], deliver, hold_back=_BEING_WRITTEN)

    def advance(self, *, at_exit: bool = False) -> None:
        """Only between operators."""
        with self._lock:
            self._arrivals.advance(at_exit=at_exit)


def _deliver(tickets: list[int], download: Download) -> None:
    values.deliver_hashes(tickets, [folded(total) for total in download.numbers()])
