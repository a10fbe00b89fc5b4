"""Keeps the failures that can be causes: not what was caught, repeated or only a follow-up."""

import bisect
import re
from collections import Counter
from collections.abc import Sequence

from rankscope_flight_recorder.readers.logs.evidence import Doubt, Evidence, Failure
from rankscope_flight_recorder.readers.logs.identities import Identities
from rankscope_flight_recorder.readers.logs.lines import Line

_GPU_ERRORS = (
    "CUDA error",
    "HIP error",
    "CUBLAS_STATUS",
    "CUDNN_STATUS",
    "Triton Error",
    "Cuda failure",
)
_REPEATS_OF_A_HANDLER = 3
_WHILE_STOPPING = re.compile(
    r"SignalException|SIGTERM|KeyboardInterrupt|SystemExit|DataLoader worker \(pid"
    r"|Pin memory thread|^(?:Connection\w+|BrokenPipe|EOF)Error|driver shutting down"
    r"|No such file or directory$"
)


def job_went_on(log: Evidence, line: Line, doubt: Doubt) -> bool:
    if doubt is Doubt.NONE:
        return False
    later = log.progress_lines.get(line.origin.stream, [])
    of_the_writer = len(later) - bisect.bisect_right(later, line.number)
    # Another process may be the one that prints the steps.
    return of_the_writer >= doubt or log.steps_after(line) > doubt


def fatal_failures(log: Evidence) -> list[Failure]:
    """One that the job survived still counts if it looks fatal and is the last before an exit."""
    if not log.failures:
        return []
    last = next((failure for failure in reversed(log.failures) if not failure.vague), None)
    exited = any(exit.code == 1 for exit in log.exits)
    caught = _caught(log)
    if last and exited and last.doubt is Doubt.LOOKS_FATAL:
        caught.discard(last)
    return [failure for failure in log.failures if failure not in caught]


def _caught(log: Evidence) -> set[Failure]:
    """A handler that has logged errors and gone on will have done so at the end of the log too."""
    caught = {failure for failure in log.failures if job_went_on(log, failure.line, failure.doubt)}
    doubtful = [failure for failure in log.failures if failure.doubt is Doubt.MAY_BE_CAUGHT]
    counts = Counter(failure.line.origin for failure in doubtful)
    for failure in doubtful:
        origin = failure.line.origin
        is_one_process = origin.pid is not None or origin.rank is not None
        if is_one_process and counts[origin] >= _REPEATS_OF_A_HANDLER and not log.exits:
            caught.add(failure)
    handlers = {failure.frames[-1] for failure in doubtful if failure in caught and failure.frames}
    if not log.exits:
        caught.update(
            failure for failure in doubtful if failure.frames and failure.frames[-1] in handlers
        )
    return caught


def follows_a_stop(failure: Failure) -> bool:
    """Whether it is what happens to a process whose peers and workers are being killed."""
    text = f"{failure.error_type}: {failure.message}"
    has_no_error = failure.signal is not None or failure.vague
    return has_no_error or failure.is_of_a_victim or _WHILE_STOPPING.search(text) is not None


def merge_kernel_errors(failures: Sequence[Failure], identities: Identities) -> list[Failure]:
    """A kernel's report has the cause and no rank. The CUDA error after it has the rank."""
    kernels = [failure for failure in failures if failure.in_kernel]
    first_of_writer: dict[int | None, Failure] = {}
    for kernel in kernels:
        first_of_writer.setdefault(identities.rank_of(kernel.line), kernel)
    explained = set()
    for failure in failures:
        if not failure.in_kernel and any(name in failure.message for name in _GPU_ERRORS):
            rank = identities.rank_of(failure.line)
            if cause := first_of_writer.get(rank) or first_of_writer.get(None):
                explained.add(cause)
                _explain(failure, cause)
    unexplained = set(first_of_writer.values()) - explained
    return [failure for failure in failures if not failure.in_kernel or failure in unexplained]


def _explain(failure: Failure, cause: Failure) -> None:
    what = failure.message.partition("\n")[0]
    failure.quotes = cause.all_quotes() + (failure.quotes or [failure.line.quote()])
    failure.message = f"{what.partition(':')[0] if 'assert' in what else what}: {cause.message}"
    failure.doubt = Doubt.NONE
    # compute-sanitizer knows the line of the launch. The traceback's is where it was noticed.
    if any(not frame.native for frame in cause.frames):
        failure.frames = cause.frames
    else:
        failure.frames = cause.frames + failure.frames
