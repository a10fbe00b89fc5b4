"""What glibc's malloc holds free. Tensors that come and go fragment its heap, which is no leak."""

import ctypes
import time
from collections.abc import Callable
from typing import Any

_SLOW_S = 0.002
_SLOW_SHARE_OF_TIME = 0.01
_FREE_BYTES = 8  # `fordblks`, among the ten counters of `struct mallinfo`


class FreeHeap:
    def __init__(self) -> None:
        self._ask = _mallinfo()
        self._bytes = 0
        self._holds_until = 0.0

    def bytes(self) -> int:
        """0 without glibc. It visits every free chunk, so a slow answer is reused for a while."""
        if self._ask and time.monotonic() >= self._holds_until:
            began = time.thread_time()
            self._bytes = self._ask().counters[_FREE_BYTES]
            if (cost := time.thread_time() - began) > _SLOW_S:
                self._holds_until = time.monotonic() + cost / _SLOW_SHARE_OF_TIME
        return self._bytes


def _mallinfo() -> Callable[[], Any] | None:
    try:
        # By name, as a preloaded malloc counts differently. PyDLL keeps the GIL from other threads.
        glibc = ctypes.PyDLL("libc.so.6")
    except OSError:
        return None
    is_wide = hasattr(glibc, "mallinfo2")  # from glibc 2.33
    ask = glibc.mallinfo2 if is_wide else glibc.mallinfo

    class Counters(ctypes.Structure):
        _fields_ = (("counters", (ctypes.c_size_t if is_wide else ctypes.c_uint) * 10),)

    ask.restype = Counters
    return ask
