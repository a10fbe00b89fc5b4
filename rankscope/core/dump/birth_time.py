"""When a file was made. With its inode number, which is reused, this names one file for good."""

import ctypes
import os
import struct
from pathlib import Path

_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX = struct.Struct("=I76xqI164x")


def birth_time(path: Path) -> int | None:
    """In nanoseconds. None where the filesystem keeps none, or before glibc 2.28."""
    statx = getattr(ctypes.CDLL(None), "statx", None)
    status = ctypes.create_string_buffer(_STATX.size)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, status) != 0:
        return None
    known, seconds, nanoseconds = _STATX.unpack(status.raw)
    return int(seconds * 10**9 + nanoseconds) if known & _STATX_BTIME else None
