"""The source text behind a frame, where this machine has the file."""

import functools
import os
import tokenize

from rankscope.core.model.frames import Frame

_LARGEST_SOURCE = 4 << 20


def source_file(path: str, recorded_at: int = 0) -> tuple[str, ...]:
    """No lines if the file changed after `recorded_at` (epoch ns): they would be the wrong ones."""
    # The path comes from an input, which must not make us read a pipe or show a secret.
    if not path.endswith(".py") or not os.path.isabs(path) or not os.path.isfile(path):
        return ()
    try:
        status = os.stat(path)
        if status.st_size > _LARGEST_SOURCE or 0 < recorded_at < status.st_mtime_ns:
            return ()
        return _read(path, status.st_mtime_ns)
    except (OSError, SyntaxError, ValueError):
        return ()


def source_line(frame: Frame, recorded_at: int = 0) -> str:
    lines = source_file(frame.file, recorded_at)
    return lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else ""


@functools.lru_cache(maxsize=64)
def _read(path: str, modified_at: int) -> tuple[str, ...]:
    with tokenize.open(path) as file:
        return tuple(line.rstrip("\n") for line in file)
