"""Words for a rank's failure."""

import dataclasses
from collections.abc import Iterator

from rankscope.core.model.causes import Cause, Symptom, WorkerDeath, WorkerError
from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.process import Ending, Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.signals import FAULTS, SIGBUS, signal_name
from rankscope.core.model.span_kind import SpanKind
from rankscope.core.quoting import quote_stack
from rankscope.core.text import capitalized, name_ranks, shortened
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.explain import tables
from rankscope_flight_recorder.verdict.job_state import JobState
from rankscope_flight_recorder.verdict.roots import Crash, LostContact, UnplacedCrash
from rankscope_flight_recorder.verdict.standing.activity import main_stack
from rankscope_flight_recorder.verdict.standing.agents import Agent
from rankscope_flight_recorder.verdict.standing.causes import OWN_FAILURES

_LONGEST_MESSAGE = 160
_MOST_QUOTES = 12
_FATES_OF_VICTIMS = {Cause.TIMEOUT: "then timed out", Cause.LOST_PEER: "then cut off"}


def explain(state: JobState, crash: Crash) -> Finding:
    run, first = state.run, crash.ranks[0]
    numbers = [rank.number for rank in crash.ranks]
    ending = _first_error(run, first)
    failed = {rank.number for rank in run if rank.ending.has_failed}
    affected = failed | state.waiting_for(map(Agent, numbers))
    victims = {number for number in affected if state.causes[number] not in OWN_FAILURES}
    source, source_stack = _source(run, first, ending)
    stacks = {rank.number: _first_error(run, rank).stack for rank in crash.ranks}
    table = [
        *wording.fold(
            {
                rank.number: (_state(ending), *quote_stack(stacks[rank.number], rank))
                for rank in crash.ranks
            }
        ),
        *([(f"  {source}", "at", *quote_stack(source_stack, first))] if source_stack else []),
        *wording.fold({number: _victim_cells(state, number) for number in sorted(victims)}),
    ]
    who = "every rank" if len(numbers) == run.world_size != 1 else name_ranks(numbers)
    return Finding(
        Kind.CRASH,
        capitalized(f"{who} {what_happened(ending)}"),
        known_step(first.process.step),
        crash.blame.culprits,
        crash.blame.suspects,
        ranks_of(victims if crash.blame.blamed else numbers),
        locate({first.number: source_stack}, stacks, tables.wait_stacks(state, victims)),
        tables.evidence(table, *_details(run, crash, ending, bool(victims & failed))),
        _advice(ending),
        _focus=Focus(first.ending.time, first.number),
    )


def explain_unplaced(state: JobState, crash: UnplacedCrash) -> Finding:
    ending, frame = crash.ending, user_frame(crash.ending.stack)
    doubt = " The log does not say which rank it was." if len(state.run.ranks) > 1 else ""
    return Finding(
        Kind.CRASH,
        f"A process {what_happened(ending)}",
        locations=tuple(dataclasses.replace(at, ranks=()) for at in locate({0: ending.stack})),
        evidence=(*([f"at {frame}"] if frame else []), *map(str, ending.quotes[:_MOST_QUOTES])),
        advice=_advice(ending) + doubt,
    )


def explain_lost_contact(state: JobState, lost: LostContact) -> Finding:
    run, culprits = state.run, lost.blame.culprits
    first = run.ranks[(culprits or lost.ranks)[0]]
    victims = run.ranks.keys() - set(culprits) if culprits else set(lost.ranks)
    stacks = {number: main_stack(run.ranks[number]) for number in culprits or lost.ranks}
    table = [
        (f"rank {number}", "last seen", *quote_stack(stacks[number], first)) for number in culprits
    ]
    if culprits:
        summary = (
            f"rank {first.number} closed its connections while {name_ranks(victims)} waited for it"
        )
        advice = "It may have been cleaning up after an error. Log errors before cleaning up."
        sentences = []
    else:
        summary = (
            f"{name_ranks(victims)} lost contact with other ranks, and the files do not show why"
        )
        advice = "Look for a rank or a host that went away first, and then at the network."
        sentences = [f"Rank {first.number} {what_happened(first.ending)}"]
    cells = wording.fold({number: _victim_cells(state, number) for number in sorted(victims)})
    return Finding(
        Kind.CRASH,
        capitalized(summary),
        known_step(first.process.step),
        culprits,
        lost.blame.suspects,
        ranks_of(victims),
        locate(stacks, tables.wait_stacks(state, victims if culprits else ())),
        tables.evidence([*table, *cells], *sentences, *map(str, first.ending.quotes[:3])),
        advice,
        _focus=Focus(first.ending.time, first.number),
    )


def what_happened(ending: Ending) -> str:
    detail = ending.detail
    if isinstance(detail, WorkerDeath):
        return f"lost a DataLoader worker, which {'got killed' if detail.was_killed else 'died'}"
    in_worker = isinstance(detail, WorkerError)
    message = detail.message if isinstance(detail, WorkerError) else ending.message.strip()
    message = shortened(message.partition("\n")[0], _LONGEST_MESSAGE)
    said = f": {message}" if message else ""
    if ending.fate is Fate.EXCEPTION:
        where = " in a DataLoader worker" if in_worker else ""
        return f"raised {ending.error_type or 'an error'}{where}{said}"
    if ending.out_of_memory_kill:
        return "got killed for lack of memory"
    if ending.fate is Fate.VANISHED:
        return "got killed without a trace, as by SIGKILL"
    if ending.fate is Fate.SIGNAL:
        return f"died of {signal_name(ending.signal)}{said}"
    return f"exited with status {ending.exit_code}{said}"


def _first_error(run: Run, rank: Rank) -> Ending:
    """torch raises one rank's checkpoint error on all, and its own copy may come too late."""
    for witness in (rank, *run) if not _is_plain(rank) else ():
        inner = witness.ending.inner_error
        if inner and rank.number in inner.ranks:
            error = Ending(Fate.EXCEPTION, rank.ending.time, inner.stack or witness.ending.stack)
            return dataclasses.replace(error, error_type=inner.error_type, message=inner.message)
    return rank.ending


def _is_plain(rank: Rank) -> bool:
    return rank.ending.inner_error is None and rank.ending.cause in OWN_FAILURES


def _source(run: Run, rank: Rank, ending: Ending) -> tuple[str, Stack]:
    """Where the error came from, if that is not the line on which it was raised."""
    if isinstance(ending.detail, WorkerError):
        return "its worker", ending.detail.stack
    if isinstance(ending.detail, WorkerDeath):
        loads = rank.spans["stack"][rank.spans["kind"] == SpanKind.DATA_LOADER]
        return "its DataLoader", run.stacks[loads[-1]] if len(loads) else ()
    inner = ending.inner_error
    if inner and inner.is_stated:
        return f"caused by {inner.error_type}", inner.stack
    return "", ()


def _state(ending: Ending) -> str:
    if ending.fate is Fate.EXCEPTION:
        return f"raised {ending.error_type or 'an error'}"
    if ending.cause is Cause.KILLED:
        return "last seen" if ending.stack else "killed"
    return what_happened(ending).partition(":")[0]


def _victim_cells(state: JobState, number: int) -> tuple[str, ...]:
    rank = state.run.ranks[number]
    fate = _FATES_OF_VICTIMS.get(state.causes[number])
    fate = fate or ("then stopped" if rank.ending.has_failed else "waiting")
    if number not in state.waits:
        return fate, "", ""  # where the launcher happened to stop a rank says nothing
    wait = state.main_wait(number)
    return f"{fate} in {tables.what(state.run, wait)}", *quote_stack(wait.stack, rank)


def _details(run: Run, crash: Crash, ending: Ending, others_failed: bool) -> Iterator[str]:
    is_from_worker = isinstance(ending.detail, WorkerError | WorkerDeath)
    inner = tables.below_user_code(ending.stack)
    is_sampled = ending.cause is Cause.KILLED or ending.cause.is_request
    if ending.detail is Symptom.DEVICE_FAULT and ending.stack:
        yield "A device reports errors late, so the kernel that failed was queued before that line."
    elif is_sampled and ending.stack and not ending.quotes:
        yield "That line is from its last stack sample, up to 60 ms before the end."
    elif ending.fate is not Fate.EXITED and not is_from_worker and inner:
        yield f"Below that line, it was in {inner}."
    if not ending.quotes and ending.fate is Fate.EXCEPTION and not is_from_worker:
        later_lines = ending.message.strip().splitlines()[1:]
        yield from (line[: _LONGEST_MESSAGE * 2] for line in later_lines[-6:])
    if inner_error := ending.inner_error:
        link = "Its cause was" if inner_error.is_stated else "It was handling"
        message = shortened(inner_error.message.partition("\n")[0], _LONGEST_MESSAGE)
        yield f"{link} {inner_error.error_type}: {message}"
    if ending.out_of_memory_kill and not ending.quotes:
        yield "Its cgroup counted an out-of-memory kill at that moment."
    hosts = {rank.process.host for rank in crash.ranks}
    neighbours = [rank for rank in run if rank.process.host in hosts]
    is_whole_host = len(hosts) == 1 and 1 < len(crash.ranks) == len(neighbours) < len(run.ranks)
    if ending.cause is Cause.KILLED and is_whole_host:
        yield f"That is every rank on {hosts.pop()}, so the host itself probably went down."
    if crash.blame.suspects:
        yield "The hosts' clocks could not be aligned, so it is not known which rank ended first."
    yield from map(str, ending.quotes[:_MOST_QUOTES])
    if others_failed:
        yield "The other ranks' errors follow from this, whichever of them the launcher names."


def _advice(ending: Ending) -> str:
    worker_was_killed = isinstance(ending.detail, WorkerDeath) and ending.detail.was_killed
    if ending.out_of_memory_kill:
        return "Give the job more host memory, or use fewer DataLoader workers."
    if ending.cause is Cause.KILLED or worker_was_killed:
        return "The usual cause is the out-of-memory killer or a scheduler: see dmesg on that host."
    if ending.detail is Symptom.REDUCTION_UNFINISHED:
        return (
            "In its last step it skipped backward, or left parameters unused. Use the same ones on "
            "every rank, or pass find_unused_parameters=True."
        )
    if ending.signal == SIGBUS:
        return "A bus error often means that /dev/shm is too small for the DataLoader's workers."
    if ending.fate is Fate.SIGNAL and ending.signal in FAULTS and not ending.message:
        return "Native code failed. `ulimit -c unlimited` gives a core dump with its frames."
    return ""
