"""Findings for what tools reported in a log: leaks, unclosed resources, stacks with no rank."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from rankscope.core.model.finding import Finding, Kind, Location, ranks_of
from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.run import Run
from rankscope.core.text import byte_size, columns, counted, name_ranks
from rankscope_flight_recorder.readers.logs import job_findings
from rankscope_flight_recorder.readers.logs.facts import LogReport, UnrankedProcess

_MOST_SHOWN = 5
_NOT_THE_USERS = (
    "sanitizer",
    "libasan",
    "/site-packages/",
    "/dist-packages/",
    "/bin/python",
    "/usr/",
)
_PYTHON_SOURCES = ("Objects/", "Python/", "Modules/", "Include/", "libpython", "<unknown")


def analyze(run: Run) -> Iterator[Finding]:
    reports_of: dict[str, list[LogReport]] = defaultdict(list)
    for report in run.facts.of(LogReport):
        reports_of[report.kind].append(report)
    for kind, findings in _FINDINGS.items():
        if reports_of[kind]:
            yield from findings(reports_of[kind])
    yield from job_findings.analyze(run)
    processes = run.facts.of(UnrankedProcess)
    if processes and not _shows_a_failure(run):
        yield _unranked_stacks(processes)


def explain(run: Run, finding: Finding) -> Iterator[str]:
    """Adds the warnings of NCCL and of its watchdog to any error."""
    warnings = [report for report in run.facts.of(LogReport) if not report.kind]
    if finding.severity == "error":
        for same in _grouped(warnings, lambda report: report.subject)[:_MOST_SHOWN]:
            yield f"{_where(same).strip().capitalize() or 'In the log'}: {_quoted(same)}"


def _leaks(reports: list[LogReport]) -> Iterator[Finding]:
    """What a direct leak points to leaks indirectly, so only the direct ones name a line."""
    direct = [report for report in reports if report.subject != "indirect"] or reports
    of_the_user = [
        report for report in direct if report.subject == "device" or _own_frame(report.stack)
    ]
    tool = "compute-sanitizer" if reports[0].subject == "device" else "LeakSanitizer"
    if not of_the_user:
        yield Finding(
            Kind.HINT,
            f"{tool} found leaks at exit{_where(reports)}, all of them inside libraries",
            evidence=(str(direct[0].quote),),
            advice="Importing torch alone reports such leaks.",
        )
        return
    sites = _grouped(of_the_user, lambda report: _own_frame(report.stack))
    sites.sort(key=_largest_size, reverse=True)
    frame = _own_frame(sites[0][0].stack)
    more = f", and at {counted(len(sites) - 1, 'other place')}" if len(sites) > 1 else ""
    yield Finding(
        Kind.LEAK,
        f"{tool} found {byte_size(_largest_size(sites[0]))} never freed{_where(sites[0])}"
        + (f", allocated at {frame}{more}" if frame else ""),
        locations=_locations((same, _own_frame(same[0].stack)) for same in sites),
        evidence=tuple(str(same[0].quote) for same in sites[:_MOST_SHOWN]),
        advice="Free this memory. If the amount is the same after a longer run, it is harmless.",
    )


def _unclosed(reports: list[LogReport]) -> Iterator[Finding]:
    sites = _grouped(reports, lambda report: (report.subject, user_frame(report.stack)))
    kinds = sorted({report.subject for report in reports})
    frames = [user_frame(same[0].stack) for same in sites]
    opened = next((frame for frame in frames if frame and frame.is_user_code), None)
    yield Finding(
        Kind.RESOURCE_LEAK,
        f"Python warned of an unclosed {' and '.join(kinds[:3])}{_where(reports)}"
        + (f", at {opened.file_name}:{opened.line}" if opened else ""),
        locations=_locations(zip(sites, frames, strict=True)),
        evidence=tuple(_quoted(same) for same in sites[:_MOST_SHOWN]),
        advice="Open it in a `with` block. PYTHONTRACEMALLOC=5 shows the line that opened it.",
    )


def _groups_left_open(reports: list[LogReport]) -> Iterator[Finding]:
    yield Finding(
        Kind.HINT,
        f"The process group was still open at exit{_where(reports)}",
        advice="Call torch.distributed.destroy_process_group() at the end of the script.",
    )


def _races(reports: list[LogReport]) -> Iterator[Finding]:
    yield Finding(
        Kind.RACE,
        f"compute-sanitizer found a race on shared memory inside a kernel{_where(reports)}",
        evidence=(_quoted(reports),),
        advice="Put a __syncthreads() between the two accesses that the report names.",
    )


_FINDINGS: dict[str, Callable[[list[LogReport]], Iterator[Finding]]] = {
    "leak": _leaks,
    "resource_leak": _unclosed,
    "hint": _groups_left_open,
    "race": _races,
}


def _shows_a_failure(run: Run) -> bool:
    """Then another analyzer has more to say of it."""
    return bool(run.unplaced_endings) or any(
        rank.threads or rank.progress or rank.ending.quotes for rank in run
    )


def _unranked_stacks(processes: list[UnrankedProcess]) -> Finding:
    at: dict[Frame | None, list[UnrankedProcess]] = defaultdict(list)
    for process in processes:
        at[user_frame(process.main.stack)].append(process)
    places = sorted(at.items(), key=lambda item: len(item[1]))
    rows = [
        (_name_processes(same), str(frame), f"innermost: {same[0].main.stack[0]}")
        for frame, same in places[:_MOST_SHOWN]
    ]
    if len(places) == 1:
        summary = f"{_name_processes(processes).capitalize()} stood at {places[0][0]}"
    else:
        summary = (
            f"The processes stood at {len(places)} different lines, the fewest at {places[0][0]}"
        )
    return Finding(
        Kind.HANG,
        summary,
        locations=_locations(([], frame) for frame, _ in places),
        evidence=(*columns(rows), str(places[0][1][0].quote)),
        advice="The stacks do not name ranks. A line such as `rank 3` above each one would.",
    )


def _name_processes(processes: list[UnrankedProcess]) -> str:
    pids = [str(process.pid) for process in processes if process.pid]
    if len(pids) == len(processes) <= _MOST_SHOWN:
        return f"process{'es' if len(pids) > 1 else ''} {', '.join(pids)}"
    return "a process" if len(processes) == 1 else f"{len(processes):,} processes"


def _grouped(reports: list[LogReport], key: Callable[[LogReport], object]) -> list[list[LogReport]]:
    groups: dict[object, list[LogReport]] = defaultdict(list)
    for report in reports:
        groups[key(report)].append(report)
    return list(groups.values())


def _ranks(reports: list[LogReport]) -> tuple[int, ...]:
    return ranks_of(report.rank for report in reports if report.rank is not None)


def _where(reports: list[LogReport]) -> str:
    return f" on {name_ranks(_ranks(reports))}" if _ranks(reports) else ""


def _quoted(reports: list[LogReport]) -> str:
    count = sum(report.repeats for report in reports)
    return f"{reports[0].quote}" + (f" [{count:,} times]" if count > 1 else "")


def _largest_size(reports: list[LogReport]) -> int:
    """Of one process."""
    of_ranks = _grouped(reports, lambda report: report.rank)
    return max(sum(report.size for report in same) for same in of_ranks)


def _own_frame(stack: Stack) -> Frame | None:
    """The innermost frame that is neither the allocator's, Python's nor an installed package's."""
    foreign = _NOT_THE_USERS + _PYTHON_SOURCES
    return next((frame for frame in stack if not any(part in frame.file for part in foreign)), None)


def _locations(sites: Iterable[tuple[list[LogReport], Frame | None]]) -> tuple[Location, ...]:
    locations = [Location(_ranks(same), *frame[:3]) for same, frame in sites if frame]
    return tuple(locations[:_MOST_SHOWN])
