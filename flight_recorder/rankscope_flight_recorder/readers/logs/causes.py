"""Keeps the failures that can be causes: not what was caught, repeated or only a follow-up."""

import bisect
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


def job_went_on(log: Evidence, line: Line, doubt: Doubt) -> bool:
    if doubt is Doubt.NONE:
        return False
    later = log.progress_lines.get(line.origin.stream, [])
    return len(later) - bisect.bisect_right(later, line.number) >= doubt


def fatal_failures(log: Evidence) -> list[Failure]:
    """One that the job survived still counts if it looks fatal and is the last before an exit."""
    last = next((one for one in reversed(log.failures) if not one.vague), None)
    exited = any(exit.code == 1 for exit in log.exits)
    return [
        failure
        for failure in log.failures
        if not job_went_on(log, failure.line, failure.doubt)
        or (failure is last and exited and failure.doubt is Doubt.LOOKS_FATAL)
    ]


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
    return [one for one in failures if not one.in_kernel or one in unexplained]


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
