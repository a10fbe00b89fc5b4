"""The words that every line of interest, or the first line of its report, holds."""

import heapq

MARKS = (
    "Traceback (",
    "Error: ",
    "ProcessGroupNCCL",
    "WorkNCCL(",
    "NCCL WARN",
    "terminate",
    "ssertion `",
    "GPU node-",
    "HSA_STATUS",
    "Sanitizer",
    "========= ",
    "ResourceWarning",
    "atal ",
    "Timeout (",
    "Thread ",
    "thread #",
    "recent call first",
    "Process ",
    "Attaching to",
    "forcefully",
    "exitcode",
    "return code",
    "srun: ",
    "slurmstepd",
    "illed",
    " signal",
    "core dumped",
    "Segmentation fault",
    "Bus error",
    "#0  ",
    "db -p",
    "Exception i",
    "Logging error",
    "orld size",
    "orld_size",
    "WORLD_SIZE",
    "MEMBER: ",
)


class Marks:
    """A search for each word is several times faster than one expression for them all."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._next = [(-1, mark) for mark in sorted(MARKS)]

    def next_from(self, position: int) -> int:
        """The length of the text if there is none. Positions must not decrease."""
        while self._next[0][0] < position:
            mark = self._next[0][1]
            found = self._text.find(mark, position)
            heapq.heapreplace(self._next, (found if found >= 0 else len(self._text), mark))
        return self._next[0][0]
