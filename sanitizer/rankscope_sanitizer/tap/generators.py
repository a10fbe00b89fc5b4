"""Fingerprints of torch's default generators. Use them inside `unseen`."""

from typing import Any

import torch

from rankscope._native import values


def generator_hashes() -> tuple[int, int]:
    """Of the host's and of the current device's, or 0. Both states lie in host memory."""
    return _hash(torch.default_generator.get_state()), _device_generator_hash()


def _device_generator_hash() -> int:
    for name in ("cuda", "xpu"):
        module = getattr(torch, name, None)
        if module and module.is_initialized():
            # Reading the state would make the capture of a graph fail.
            if getattr(module, "is_current_stream_capturing", bool)():
                return 0
            return _hash(module.default_generators[module.current_device()].get_state())
    return 0


def _hash(state: Any) -> int:
    return values.checksum(state._cdata, False) or 0
