"""Say which sources work here, and what to do about the others.

examples:
  rankscope doctor
  rankscope doctor -o /shared/dumps

exit status: 0 if recording works, even with some sources off; 1 if it does not
"""

import argparse
import importlib
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import rankscope
from rankscope import catalog, sessions
from rankscope.core.capture import placement
from rankscope.core.capture.self_tests import run_self_test
from rankscope.core.capture.settings import Settings
from rankscope.core.capture.source import Source, Unavailable
from rankscope.core.text import columns, printable
from rankscope_flight_recorder.capture.nccl_counters import NcclCounters, why_no_counters
from rankscope_flight_recorder.readers.py_spy import PySpyError, dump_threads
from rankscope_profiler.capture.cupti import Cupti
from rankscope_profiler.capture.other_profilers import owner_by_environment

_ON_HARDWARE = """\
A source that is ok is on by default, unless its line says how to turn it on.
No GPU code of this version has been tested on a real GPU yet; `make test-gpu` does that."""


class _Check(NamedTuple):
    state: str
    name: str
    detail: str
    advice: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", help="also check this folder for dumps")


def execute(arguments: argparse.Namespace) -> int:
    print(
        f"rankscope {rankscope.__version__} on Python {platform.python_version()}, "
        f"{platform.platform()}\n"
    )
    checks = [_Check("ok", "analysis", "reads dumps, traces and logs; needs no torch")]
    if sys.platform == "linux":
        settings = Settings.from_environment()
        torch = _torch()
        checks += [torch, *_sources(settings, has_torch=torch.state == "ok"), _clock(), _py_spy()]
        checks.append(_folder(Path(arguments.output or settings.output)))
    else:
        checks.append(_Check("FAIL", "recording", "needs Linux"))
    for check, line in zip(checks, columns(check[:3] for check in checks), strict=True):
        print(printable(line))
        if check.advice:
            print(f"      {printable(check.advice)}")
    print(f"\n{_ON_HARDWARE}")
    return int(any(check.state == "FAIL" for check in checks))


def _torch() -> _Check:
    try:
        torch = importlib.import_module("torch")
    except Exception as error:
        advice = "To record, install rankscope in the environment that your job runs in."
        return _Check("FAIL", "torch", f"cannot be imported: {error}", advice)
    return _Check("ok", "torch", str(torch.__version__))


def _sources(settings: Settings, *, has_torch: bool) -> Iterator[_Check]:
    """Really starts each of them."""
    with tempfile.TemporaryDirectory() as scratch:
        session = sessions.begin(
            Settings(scratch, sanitize=("all",), disable=(*settings.disable, "watcher"))
        )
        sessions.end()
    if session is None:
        yield _Check("FAIL", "recording", "no dump could be made")
        return
    for source in catalog.sources():
        problem = session.problems.get(source.name)
        if has_torch and not problem and source.name not in settings.disable:
            problem = _problem_on_a_gpu(source.name)
        if source.name in settings.disable:
            yield _Check("off", source.name, "turned off by RANKSCOPE_DISABLE")
        elif source.needs_torch and not has_torch:
            yield _Check("off", source.name, "needs torch")
        elif problem:
            yield _Check("off", source.name, str(problem), problem.advice)
        else:
            yield _Check("ok", source.name, source.description + _how_to_turn_on(source))


def _problem_on_a_gpu(source: str) -> Unavailable | None:
    """These sources start at once, and meet their obstacles only when a job uses the GPU."""
    if source == NcclCounters.name:
        return why_no_counters(str(sys.modules["torch"].__version__))
    if source != Cupti.name:
        return None
    if owner := owner_by_environment():
        return Unavailable(f"{owner} is in use", "CUPTI serves one profiler at a time.")
    if problem := run_self_test("rankscope.gpu_self_test"):
        return Unavailable(problem, "Add --disable cupti wherever you use --detail or profile().")
    return None


def _how_to_turn_on(source: type[Source]) -> str:
    if source.is_sanitizer:
        return f" (with --sanitize {source.name})"
    if source is Cupti:
        return " (only with --detail, rankscope.profile or `rankscope kernels`)"
    return ""


def _clock() -> _Check:
    from rankscope._native import capture

    return _Check(
        "ok", "clock", "the processor's counter" if capture.TICKS_ARE_TSC else "CLOCK_MONOTONIC"
    )


def _py_spy() -> _Check:
    # A sibling of py-spy and not its child, as a rank is: the kernel may allow only the latter.
    program = "import sys; print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout
        child.stdout.readline()
        try:
            dump_threads(child.pid, native=True)
        except PySpyError as error:
            return _Check(
                "off", "py-spy", "stalls get no native frames and no workers' stacks", str(error)
            )
    return _Check("ok", "py-spy", "native frames and DataLoader workers' stacks at a stall")


def _folder(output: Path) -> _Check:
    existing = next(
        folder for folder in (output.absolute(), *output.absolute().parents) if folder.exists()
    )
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return _Check(
            "FAIL", "output", f"{output}: {error.strerror}", "Choose another folder with -o."
        )
    how = (
        "kept on this host and mirrored there"
        if placement.needs_mirror(existing)
        else "mapped there"
    )
    return _Check(
        "ok", "output", f"{output} is on {placement.filesystem_of(existing)}; dumps are {how}"
    )
