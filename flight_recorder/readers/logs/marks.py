"""The words that every line of interest, or the first line of its report, holds."""

import re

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
    "hread ",
    "rocess ",
    "exitcode",
    "return code",
    "srun: ",
    "slurmstepd",
    "illed",
    " signal ",
    "core dumped",
    "Segmentation fault",
    "#0  ",
    "Exception ignored",
    "Logging error",
    "orld",
    "MEMBER: ",
)

PROGRESS = re.compile(r"(?i)\b(?:step|epoch|iter(?:ation)?|batch|loss)s?\W{1,8}\d")


def first_mark(text: str, start: int) -> int | None:
    """A search for each word is several times faster than one expression for them all."""
    first = None
    for mark in MARKS:
        end = len(text) if first is None else first + len(mark)
        if (found := text.find(mark, start, end)) >= 0:
            first = found if first is None else min(first, found)
    return first
