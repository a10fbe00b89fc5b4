"""What a stack says about whether its thread is waiting for other ranks."""

import enum
import re

from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank
from rankscope.core.source_lines import source_file, source_line

_WAITS_FOR_RANKS = re.compile(
    r"torch/(distributed/(?!checkpoint/filesystem|elastic)|autograd/|nn/parallel/|_ops\.py|futures/|_tensor\.py$)|torchinductor_"
)
_NATIVE_COLLECTIVE = re.compile(r"c10d::|gloo::|\b[nr]ccl[A-Z]|ProcessGroup")
_NATIVE_DEVICE_SYNC = re.compile(
    r"\b(cuda|cu|hip)(Stream|Event|Device|Ctx)Synchronize|\b(cuda|hip)Memcpy"
)
_WAITS_FOR_THE_HOST = re.compile(
    r"torch/(utils/data/|serialization)|(/python3[\d.]*|<stdlib>)/(queue|threading|selectors|socket|ssl|subprocess|multiprocessing/\w+)\.py$"
)
_WAIT_IN_SOURCE = re.compile(r"wait|\.value\(|\.result\(")
_POLLS_A_CALL = re.compile(r"while .*\.(is_completed|done)\(")
_LINES_OF_A_POLLING_LOOP = 4
_STORE_IN_SOURCE = re.compile(r"store\w*(\(\))?\.(get|wait|multi_get)\(", re.IGNORECASE)
_POLLS_A_FILE = re.compile(r"while not .*(exists|is_?file|is_?dir)\(")
_LOCKS_A_FILE = re.compile(r"\b(flock|lockf)\(")
_FILE_LOCK_LIBRARY = re.compile(r"/(filelock|portalocker|fasteners)/|torch/utils/file_baton")
_WINDING_UP = ("destroy_process_group", "_exitfunc", "finish_at_exit")
_SYNC_IN_SOURCE = re.compile(r"\.(item|cpu|tolist|numpy|nonzero|synchronize)\(")
_COMPILING = re.compile(
    r"torch/(_dynamo/convert_frame|_inductor/(compile_fx|codecache|async_compile)|utils/cpp_extension)|triton/compiler"
)


class Doing(enum.Enum):
    UNKNOWN = "unknown"
    COMMUNICATING = "communicating"
    SYNCING = "syncing"
    """It waits for its device, which may in turn wait for anything."""
    HOST_WORK = "host work"
    """Plainly something else: a queue, a lock, a socket, a data loader."""
    OWN_CODE = "own code"


def doing(rank: Rank, stack: Stack) -> Doing:
    python = [frame for frame in stack if not frame.native]
    below_python = stack[: stack.index(python[0])] if python else stack
    natively = " ".join(frame.function for frame in below_python)
    if _NATIVE_COLLECTIVE.search(natively):
        return Doing.COMMUNICATING
    if _NATIVE_DEVICE_SYNC.search(natively):
        return Doing.SYNCING
    if not python:
        return Doing.UNKNOWN
    innermost, file = python[0], python[0].file.replace("\\", "/")
    if innermost.function == "synchronize":
        return Doing.SYNCING
    if _WAITS_FOR_RANKS.search(file):
        return Doing.COMMUNICATING
    if _WAITS_FOR_THE_HOST.search(file) or is_loading_data(stack):
        return Doing.HOST_WORK
    source = source_line(innermost, rank.process.last_seen)
    if rank.process.device is not None and _SYNC_IN_SOURCE.search(source):
        return Doing.SYNCING
    if _is_in_loop(rank, innermost, _POLLS_A_CALL):
        return Doing.COMMUNICATING
    return Doing.OWN_CODE if source and not _WAIT_IN_SOURCE.search(source) else Doing.UNKNOWN


def _is_in_loop(rank: Rank, frame: Frame, head: re.Pattern[str]) -> bool:
    lines = source_file(frame.file, rank.process.last_seen)[: frame.line]
    return any(map(head.search, lines[-_LINES_OF_A_POLLING_LOOP:]))


def waits_on_the_side(rank: Rank) -> bool:
    """At torch's store or for a file, so likely for another rank. Nothing records for which."""
    stack = main_stack(rank)
    if any(frame.native and re.search(r"c10d::\w*Store", frame.function) for frame in stack):
        return True
    python = [frame for frame in stack if not frame.native]
    if not python:
        return False
    source = source_line(python[0], rank.process.last_seen)
    return bool(
        _STORE_IN_SOURCE.search(source)
        or _LOCKS_A_FILE.search(source)
        or _FILE_LOCK_LIBRARY.search(python[0].file)
        or _is_in_loop(rank, user_frame(stack) or python[0], _POLLS_A_FILE)
    )


def is_winding_up(rank: Rank) -> bool:
    """It has come to the end of its script, or at least of its collectives."""
    if not rank.process.is_recorded:
        return False
    if main := rank.main_thread:
        return any(frame.function in _WINDING_UP for frame in main.stack)
    # The sampler finds no thread once the interpreter is being torn down.
    return not rank.threads and len(rank.samples) > 0


def is_loading_data(stack: Stack) -> bool:
    return any(frame.function.endswith("_next_data") for frame in stack)


def main_stack(rank: Rank) -> Stack:
    main = rank.main_thread
    # After an exception, the thread went on to unwind and exit.
    if rank.ending.stack and rank.ending.fate is Fate.EXCEPTION:
        return rank.ending.stack
    return main.stack if main and main.stack else rank.ending.stack


def warming_up(stack: Stack) -> str:
    """ "importing" or "compiling" if the stack is, since both take long and end by themselves."""
    if any(_COMPILING.search(frame.file) for frame in stack):
        return "compiling"
    return "importing" if any("importlib._bootstrap" in frame.file for frame in stack) else ""
