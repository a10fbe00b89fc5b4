"""A DataLoader raises its worker's error again, with the worker's traceback as the message."""

import re
from typing import NamedTuple

from rankscope.core.model.frames import Frame, Stack
from rankscope.core.model.process import Ending

_FRAME = re.compile(r'^ *File "(.+)", line (\d{1,9}), in (.+)$', re.MULTILINE)


class WorkerError(NamedTuple):
    message: str
    stack: Stack


def worker_error(ending: Ending) -> WorkerError | None:
    first, _, traceback = ending.message.strip().partition("\n")
    if "in DataLoader worker" not in first or not (frames := _FRAME.findall(traceback)):
        return None
    return WorkerError(
        traceback.rpartition("\n")[2].partition(": ")[2],
        tuple(Frame(file, int(line), name) for file, line, name in reversed(frames)),
    )
