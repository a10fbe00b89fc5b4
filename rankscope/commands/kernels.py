"""Trace the GPU kernels of a few steps, in a job that is being recorded.

examples:
  rankscope kernels dumps
  rankscope kernels dumps --steps 10 --ranks 0,8

NVIDIA's tracing library stays in a process once it has been used, and may slow it until it ends.

exit status: 0 every rank has traced its steps, 1 some have not, 2 no job is running there
"""

import argparse
import contextlib
import os
import time
from pathlib import Path

import numpy as np

import rankscope
from rankscope.core.capture.kernel_requests import (
    MOST_STEPS,
    REQUEST_FILE,
    KernelRequest,
    KernelRequestAnswer,
)
from rankscope.core.errors import InputError, UsageError
from rankscope.core.model.kernel_windows import KERNEL_WINDOWS
from rankscope.core.model.process import Capability, Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, DeviceKind
from rankscope.core.ranges import parse_numbers
from rankscope.core.text import counted, name_ranks, printable
from rankscope.watch.shared_files import replace_text

_PAUSE_S = 0.5
_MAY_BE_RUNNING = (Fate.RUNNING, Fate.UNKNOWN)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="the folder of the job's dumps")
    add("--steps", type=int, default=3, metavar="N", help="how many steps to trace (default: 3)")
    add("--ranks", metavar="LIST", help="only these ranks, such as 0-3,7 (default: all)")
    add("--wait", type=float, default=120, metavar="S", help="seconds to wait (default: 120)")


def execute(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder
    if not 1 <= arguments.steps <= MOST_STEPS:
        raise UsageError(f"--steps lies between 1 and {MOST_STEPS}, not {arguments.steps}")
    if not arguments.wait > 0:
        raise UsageError(f"--wait is a positive number of seconds, not {arguments.wait}")
    chosen = parse_numbers(arguments.ranks) if arguments.ranks else []
    numbers = _running_ranks(folder, chosen)
    request = KernelRequest(os.urandom(8).hex(), arguments.steps, chosen)
    try:
        replace_text(folder / REQUEST_FILE, request.as_text())
    except OSError as error:
        raise InputError(str(folder), f"cannot write the request: {error.strerror}") from error
    try:
        print(f"Asked {name_ranks(numbers)} to trace {counted(request.steps, 'step')}.", flush=True)
        run = _await_answers(folder, request, numbers, arguments.wait)
    finally:
        with contextlib.suppress(OSError):
            (folder / REQUEST_FILE).unlink()
    return _report(run, folder, request, numbers)


def _running_ranks(folder: Path, chosen: list[int]) -> list[int]:
    run = rankscope.load(folder)
    running = [
        rank.number
        for rank in run
        if Capability.HEARTBEAT in rank.capabilities and rank.ending.fate in _MAY_BE_RUNNING
    ]
    if not running or not folder.is_dir():
        raise InputError(str(folder), "no job is recording into this folder now")
    if absent := sorted(set(chosen) - set(running)):
        raise UsageError(f"not running: {name_ranks(absent)}. The job has {name_ranks(running)}")
    return sorted(set(chosen)) or running


def _await_answers(folder: Path, request: KernelRequest, numbers: list[int], wait_s: float) -> Run:
    deadline = time.monotonic() + wait_s
    while True:
        time.sleep(_PAUSE_S)
        run = rankscope.load(folder)
        is_settled = all(_is_settled(run.rank(number), request) for number in numbers)
        if is_settled or time.monotonic() >= deadline:
            return run


def _answer_of(rank: Rank, request: KernelRequest) -> KernelRequestAnswer | None:
    answers = rank.notes_of(KernelRequestAnswer)
    return next((answer for answer in answers if answer.request == request.id), None)


def _is_settled(rank: Rank, request: KernelRequest) -> bool:
    if rank.ending.fate not in _MAY_BE_RUNNING:
        return True
    windows = rank.table(KERNEL_WINDOWS)
    is_delivering = ((windows["closed"] != UNKNOWN) & (windows["ended"] == UNKNOWN)).any()
    return _answer_of(rank, request) is not None and not is_delivering


def _report(run: Run, folder: Path, request: KernelRequest, numbers: list[int]) -> int:
    ranks_with: dict[str, list[int]] = {}
    traced, first_steps, kernels = [], [], 0
    for rank in map(run.rank, numbers):
        answer = _answer_of(rank, request)
        if answer is None:
            problem = "no answer. The rank has ended, hangs, is slow, or has no NVIDIA GPU"
        elif answer.problem:
            problem = answer.problem
        elif count := _count_kernels(rank, answer.first_step):
            traced.append(rank.number)
            first_steps.append(answer.first_step)
            kernels += count
            continue
        else:
            problem = "no kernel ran in that time"
        ranks_with.setdefault(problem, []).append(rank.number)
    for problem, ranks in ranks_with.items():
        print(printable(f"{name_ranks(ranks)}: {problem}"))
    if traced:
        steps = f"{min(first_steps)}-{max(first_steps) + request.steps - 1}"
        print(f"Traced {counted(kernels, 'kernel')} on {name_ranks(traced)}.")
        print(printable(f"Next: rankscope summary {folder} --steps {steps}"))
    return int(bool(ranks_with))


def _count_kernels(rank: Rank, first_step: int) -> int:
    events = rank.device_events
    is_kernel = events["kind"] == DeviceKind.KERNEL
    return int(np.count_nonzero(is_kernel & (events["step"] >= first_step)))
