"""What a host is doing, from the kernel's word and from frames of torch and the standard library.

The user's own frames only say where. Neither their names nor their source mean anything here.
"""

import enum
import re

from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.kernel_waits import Blocker
from rankscope.core.model.process import Capability, Fate, ThreadState
from rankscope.core.model.run import Rank

STILL_AFTER_NS = 2 * 10**9


class Activity(enum.Enum):
    UNKNOWN = "unknown"
    COMMUNICATING = "communicating"
    SYNCING = "syncing"
    """It waits for its device: in a sync, a copy or a full launch queue."""
    AT_STORE = "at torch's store"
    POLLING = "polling"
    """For anything: a collective, its device, or a file that another rank is to write."""
    AT_SOCKET = "at a socket, a pipe or a lock that other processes share"
    LOADING_DATA = "loading data"
    COMPUTING = "computing"
    """It runs and stays on one line, as a sync that spins does too."""
    OWN_WORK = "own work"
    """Plainly something that no other rank has a part in."""

    @property
    def may_await_calls(self) -> bool:
        return self.may_await_device and self is not Activity.COMPUTING

    @property
    def may_await_device(self) -> bool:
        return self not in _ELSEWHERE


_ELSEWHERE = (Activity.AT_STORE, Activity.AT_SOCKET, Activity.LOADING_DATA, Activity.OWN_WORK)

_IN_NATIVE_FRAMES = {
    Activity.AT_STORE: re.compile(r"c10d::\w*Store"),
    Activity.SYNCING: re.compile(
        r"\b(cuda|cu|hip)((Stream|Event|Device|Ctx)Synchronize|Memcpy|LaunchKernel|EventRecord)"
    ),
    Activity.COMMUNICATING: re.compile(r"c10d::|gloo::|\b[nr]ccl[A-Z]|ProcessGroup"),
}
_STANDARD_LIBRARY = r"(/python3[\d.]*t?|<stdlib>)/"
_IN_INNERMOST_FILE = {
    Activity.SYNCING: re.compile(r"torch/(cuda|xpu|accelerator)/(__init__|streams)\.py$"),
    Activity.COMMUNICATING: re.compile(
        r"torch/(distributed/(?!checkpoint/filesystem|elastic)|autograd/|nn/parallel/|_ops\.py|"
        r"futures/|_tensor\.py$)|torchinductor_"
    ),
    Activity.AT_SOCKET: re.compile(
        rf"{_STANDARD_LIBRARY}(selectors|socket|ssl|multiprocessing/\w+)\.py$|"
        r"/(filelock|portalocker|fasteners)/|torch/utils/file_baton"
    ),
    Activity.OWN_WORK: re.compile(
        rf"torch/serialization|{_STANDARD_LIBRARY}(queue|threading|subprocess)\.py$"
    ),
}
_OF_BLOCKER = {
    Blocker.NOTHING: Activity.COMPUTING,
    Blocker.SLEEP: Activity.OWN_WORK,
    Blocker.OTHER: Activity.OWN_WORK,
    Blocker.POLLING: Activity.POLLING,
    Blocker.STORE: Activity.AT_STORE,
    Blocker.SOCKET: Activity.AT_SOCKET,
    Blocker.PIPE: Activity.AT_SOCKET,
    Blocker.FILE_LOCK: Activity.AT_SOCKET,
    Blocker.SHARED_LOCK: Activity.AT_SOCKET,
}
_WINDING_UP = ("destroy_process_group", "_exitfunc", "_shutdown")
_JOIN = ("threading.py", "join")
_COMPILERS = re.compile(
    r"torch/(_dynamo/convert_frame|_inductor/(compile_fx|codecache|async_compile)|"
    r"utils/cpp_extension)|triton/compiler"
)


def host_activity(rank: Rank) -> Activity:
    main = rank.main_thread
    if main is None or main.stack != main_stack(rank):
        return activity_in(main_stack(rank))
    return thread_activity(rank, main)


def thread_activity(rank: Rank, thread: ThreadState) -> Activity:
    activity = activity_in(thread.stack)
    if activity is not Activity.UNKNOWN:
        return activity
    if thread.kernel_wait and thread.kernel_wait.blocker in _OF_BLOCKER:
        return _OF_BLOCKER[thread.kernel_wait.blocker]
    is_unwound = bool(thread.stack) and thread.stack[0].native  # and shows nothing of torch's
    has_moved = thread.since > 0 and end_of(rank) - thread.since < STILL_AFTER_NS
    return Activity.OWN_WORK if is_unwound or has_moved else Activity.UNKNOWN


def activity_in(stack: Stack) -> Activity:
    python = [frame for frame in stack if not frame.native]
    below_python = stack[: stack.index(python[0])] if python else stack
    native_names = " ".join(frame.function for frame in below_python)
    innermost_file = python[0].file.replace("\\", "/") if python else ""
    is_in_torchs_calls = _IN_INNERMOST_FILE[Activity.COMMUNICATING].search(innermost_file)
    for activity, names in _IN_NATIVE_FRAMES.items():
        # A backend itself waits at the store, while it connects.
        is_connecting = activity is Activity.AT_STORE and is_in_torchs_calls
        if names.search(native_names) and not is_connecting:
            return activity
    if not python or python[0].is_user_code:
        return Activity.UNKNOWN
    if is_loading_data(stack):
        return Activity.LOADING_DATA
    for activity, files in _IN_INNERMOST_FILE.items():
        if files.search(innermost_file):
            return activity
    return Activity.UNKNOWN


def stands_still(rank: Rank) -> bool:
    main = rank.main_thread
    return main is not None and main.since > 0 and end_of(rank) - main.since >= STILL_AFTER_NS


def awaits_a_thread(stack: Stack) -> bool:
    library = [frame for frame in stack if frame.is_framework and not frame.native][:3]
    return any(
        "concurrent/futures/" in frame.file or (frame.file_name, frame.function) == _JOIN
        for frame in library
    )


def is_loading_data(stack: Stack) -> bool:
    return any("torch/utils/data/" in frame.file for frame in stack)


def is_winding_up(rank: Rank) -> bool:
    """It has come to the end of its script, or at least of its collectives."""
    if Capability.HEARTBEAT not in rank.capabilities:
        return False
    if main := rank.main_thread:
        return any(frame.is_framework and frame.function in _WINDING_UP for frame in main.stack)
    # The sampler finds no thread once the interpreter is being torn down.
    return not rank.threads and len(rank.samples) > 0


class WarmUp(enum.Enum):
    """Work that takes long and ends by itself."""

    IMPORTING = "importing"
    COMPILING = "compiling"


def warm_up_in(stack: Stack) -> WarmUp | None:
    if any(_COMPILERS.search(frame.file) for frame in stack):
        return WarmUp.COMPILING
    is_importing = any("importlib._bootstrap" in frame.file for frame in stack)
    return WarmUp.IMPORTING if is_importing else None


def main_stack(rank: Rank) -> Stack:
    main = rank.main_thread
    # After an exception, the thread went on to unwind and exit.
    if rank.ending.stack and rank.ending.fate is Fate.EXCEPTION:
        return rank.ending.stack
    return main.stack if main and main.stack else rank.ending.stack


def helpers_in_user_code(rank: Rank) -> list[ThreadState]:
    """The rank's workers, and then its other threads, that have the user's code on their stack."""
    helpers = []
    for thread in sorted(rank.threads, key=lambda thread: thread.worker_pid is None):
        # A forked worker's stack continues with the frames from which its parent started it.
        starts = [at for at, frame in enumerate(thread.stack) if frame.function == "_bootstrap"]
        frame = user_frame(thread.stack[: min(starts, default=None)])
        if thread is not rank.main_thread and frame and frame.is_user_code:
            helpers.append(thread)
    return helpers


def end_of(rank: Rank) -> int:
    """The time up to which the rank's state is known."""
    has_failed = rank.ending.has_failed and rank.ending.time > 0
    return rank.ending.time if has_failed else rank.process.last_seen
