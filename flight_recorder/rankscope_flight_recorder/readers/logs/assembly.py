"""Reads all logs, and adds what those of one run say to the `Run`."""

import dataclasses
from collections.abc import Sequence

from rankscope.core.errors import InputError
from rankscope.core.inputs.attempt_choice import choose_attempt
from rankscope.core.inputs.each_file import in_processes
from rankscope.core.inputs.reading import InputFile, ReadOptions
from rankscope.core.inputs.world_size import is_believable
from rankscope.core.model.collectives import Op
from rankscope.core.model.outcome import EarlierFailure
from rankscope.core.model.process import Capability, Ending, Fate
from rankscope.core.model.run import Gap, Rank, Run
from rankscope.core.model.tables import UNKNOWN
from rankscope.core.text import counted
from rankscope_flight_recorder.readers.logs.attempts import LoggedPart, scan_parts, split_runs
from rankscope_flight_recorder.readers.logs.collectives import add_collectives
from rankscope_flight_recorder.readers.logs.consequences import without_consequences
from rankscope_flight_recorder.readers.logs.endings import Endings
from rankscope_flight_recorder.readers.logs.evidence import Counters, Evidence, Work
from rankscope_flight_recorder.readers.logs.facts import LogReport
from rankscope_flight_recorder.readers.logs.groups import Sighting, find_groups
from rankscope_flight_recorder.readers.logs.identities import Identities
from rankscope_flight_recorder.readers.logs.lines import WHOLE_FILE
from rankscope_flight_recorder.readers.logs.outcomes import add_outcome
from rankscope_flight_recorder.readers.logs.threads import add_threads

_MOST_RUNS_NAMED = 5


def read_logs(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    oldest_first = sorted(files, key=lambda file: (file.path.stat().st_mtime, file.name))
    scanned, problems = in_processes(scan_parts, oldest_first, "Reading logs", options)
    usable = []
    for parts in scanned:
        if _contradicts(parts[-1].read(), run):
            problems.append(InputError(parts[-1].file.name, "it is of another run than the dumps"))
        else:
            usable.append(parts)
    if not usable:
        raise problems[0]
    attempts = [[part] for parts in usable for part in parts[:-1]]
    attempts += split_runs([parts[-1] for parts in usable])
    # Beside other files, `--attempt` is about those.
    chosen = _choose(attempts, None if run.formats else options.attempt, run)
    for problem in problems:
        run.leave_out(problem.name, problem.cause)
    _add([part.read() for part in chosen], run)


def _contradicts(log: Evidence, run: Run) -> bool:
    """Whether the launcher knew the ranks by other process ids than their dumps do."""
    agreements = [
        run.ranks[rank].process.pid == pid
        for rank, pid in ((origin.rank, origin.pid) for origin in log.origins)
        if rank in run.ranks and pid and run.ranks[rank].process.pid
    ]
    return bool(agreements) and not any(agreements)


def _choose(attempts: list[list[LoggedPart]], wanted: str | None, run: Run) -> list[LoggedPart]:
    chosen, others = choose_attempt(attempts, wanted)
    if unnamed := max(len(others) - _MOST_RUNS_NAMED, 0):
        run.gaps.append(Gap(f"left out {counted(unnamed, 'older run')}; --attempt selects one"))
    for number, attempt in list(others.items())[unnamed:]:
        advice = "" if run.formats else f"Read it with --attempt {number}."
        text, has_crashed = _extent(attempt), any(part.error for part in attempt)
        run.gaps.append(Gap(f"left out another run: {text}", None, advice, number, has_crashed))
    if wanted is None and any(part.error for attempt in others.values() for part in attempt):
        run.facts.add(EarlierFailure())
    return chosen


def _extent(attempt: list[LoggedPart]) -> str:
    file, part, *_ = attempt[0]
    more = f" and {counted(len(attempt) - 1, 'more file')}" if len(attempt) > 1 else ""
    ends = f" up to line {part.last}" if part.last < WHOLE_FILE.last else ""
    errors = [logged.error.text for logged in attempt if logged.error]
    return f"{file.name}{more}{ends}" + (f", which failed: {errors[0]}" if errors else "")


def _add(logs: list[Evidence], run: Run) -> None:
    identities = Identities(logs, run)
    logs, end = without_consequences(logs)
    sightings = _sightings(logs, identities)
    timeouts: dict[int, Work] = {}
    for number, seen in sightings:
        if isinstance(seen, Work) and seen.op is not Op.MONITORED_BARRIER:
            timeouts.setdefault(number, seen)
    endings = Endings(logs, identities, timeouts)
    of_ranks, unplaced = endings.of_ranks(), endings.unplaced()
    if not any(rank.ending.fate in (Fate.EXCEPTION, Fate.SIGNAL) for rank in run):
        run.unplaced_endings += unplaced
    for number, ending in of_ranks.items():
        _add_ending(run.rank(number), ending)
    for number, exit in endings.exits.items():
        process = run.rank(number).process
        process.host, process.pid = process.host or exit.host, process.pid or exit.line.origin.pid
    has_stacks = add_threads(logs, identities, run)
    for number in identities.ranks | {number for number, _ in sightings}:
        run.rank(number)
    stated = run.world_size or max(log.world_size for log in logs)
    world_size = max(stated, max(run.ranks, default=-1) + 1)
    if not is_believable(world_size, len(run.ranks)):
        world_size = 0
    add_collectives(find_groups(sightings, world_size, stated == world_size), run)
    waited = any(ending.cause.is_cut_off for ending in (*of_ranks.values(), *unplaced))
    dumped = any(Capability.AFTER_FAILURE in rank.capabilities for rank in run)
    if run.ranks and (sightings or waited or has_stacks or dumped):
        run.world_size = world_size or run.world_size
        for waiting in run:
            waiting.capabilities |= Capability.AFTER_FAILURE
    for report in (report for log in logs for report in log.reports):
        writer, stack = identities.rank_of(report.line), tuple(report.frames)
        quote = report.line.quote()
        run.facts.add(
            LogReport(
                report.kind, report.subject, writer, stack, report.size, report.repeats, quote
            )
        )
    add_outcome(logs, end, [*of_ranks.values(), *unplaced], identities, run)


def _sightings(logs: list[Evidence], identities: Identities) -> list[Sighting]:
    sightings: list[Sighting] = []
    for log in logs:
        logged: list[Work | Counters] = [*log.works, *log.counters]
        for seen in logged:
            rank = identities.rank_of(seen.line)
            # The rank within a group is the global one only in the default group.
            if rank is None and (seen.group is None or seen.group.is_default):
                rank = seen.group_rank
            sightings += [] if rank is None else [(rank, seen)]
    # That a rank waited somewhere is news only if no line says where.
    placed = {rank for rank, seen in sightings if isinstance(seen, Work) and seen.seq != UNKNOWN}
    return [
        (rank, seen)
        for rank, seen in sightings
        if not (isinstance(seen, Work) and seen.seq == UNKNOWN and rank in placed)
    ]


def _add_ending(rank: Rank, ending: Ending) -> None:
    known = rank.ending
    if known.fate in (Fate.UNKNOWN, Fate.RUNNING, Fate.DETACHED, Fate.VANISHED):
        rank.ending = dataclasses.replace(
            ending, time=known.time, stack=ending.stack or known.stack
        )
    elif not known.quotes and known.fate is ending.fate:
        rank.ending = dataclasses.replace(known, quotes=ending.quotes)
