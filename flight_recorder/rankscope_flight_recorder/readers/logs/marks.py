"""The words that every line of interest, or the first line of its report, holds."""

from rankscope._native.words import WordFinder
from rankscope_flight_recorder.readers.logs.dialects import DIALECTS
from rankscope_flight_recorder.readers.logs.dialects.rules import Says
from rankscope_flight_recorder.readers.logs.launchers import RULES

_OF_SCANNERS = (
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
    " signal",
    "#0  ",
    "db -p",
    "Exception i",
    "Logging error",
    "orld size",
    "orld_size",
    "WORLD_SIZE",
    "MEMBER: ",
)

MARKS = WordFinder(
    [
        *_OF_SCANNERS,
        # Progress matters only near a failure, where every line is read.
        *(rule.mark for rule in RULES if rule.says is not Says.PROGRESS),
        *(title for dialect in DIALECTS for title in dialect.fatal_titles),
    ]
)
