"""Puts a rank's failure into words."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import user_frame
from rankscope.core.model.process import Ending, Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.signals import FAULTS, SIGBUS, signal_name
from rankscope.core.text import capitalized, columns, name_ranks, shortened
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.crashes.symptoms import (
    has_failed,
    lost_its_peers,
    was_asked_to_stop,
    was_killed,
)
from rankscope_flight_recorder.verdict.crashes.worker_errors import worker_error
from rankscope_flight_recorder.verdict.waiting import evidence
from rankscope_flight_recorder.verdict.waiting.blocking import main_stack
from rankscope_flight_recorder.verdict.waiting.situation import Situation

_LONGEST_MESSAGE = 160
_MOST_QUOTES = 12


def what_happened(ending: Ending) -> str:
    worker = worker_error(ending)
    message = worker.message if worker else ending.message.strip().partition("\n")[0]
    message = shortened(message, _LONGEST_MESSAGE)
    if ending.fate is Fate.EXCEPTION:
        raised = (
            f"raised {ending.error_type or 'an error'}{' in a DataLoader worker' * bool(worker)}"
        )
        return raised + (f": {message}" if message else "")
    if ending.out_of_memory_kill:
        return "got killed for lack of memory"
    if ending.fate is Fate.VANISHED:
        return "got killed without a trace, as by SIGKILL"
    if ending.fate is Fate.SIGNAL:
        return f"died of {signal_name(ending.signal)}" + (f": {message}" if message else "")
    return f"exited with status {ending.exit_code}" if ending.exit_code else "exited early"


def crash(situation: Situation, ranks: Sequence[Rank], blameless: set[int]) -> Finding:
    """`ranks` failed alike. `blameless` are all those that did not fail by themselves."""
    run, first = situation.run, ranks[0]
    numbers = [rank.number for rank in ranks]
    victims = {one for one in blameless if has_failed(run.ranks[one].ending)} | (
        situation.graph.waiting_for(numbers) & blameless
    )
    # When a whole job is killed at one stroke, none of its ranks is to blame.
    from_outside = (
        len(ranks) == run.world_size != 1
        and was_killed(first.ending)
        and not first.ending.out_of_memory_kill
    )
    worker = worker_error(first.ending)
    table = [
        *wording.fold(
            {
                rank.number: (_state(rank.ending), *wording.place(rank, rank.ending.stack))
                for rank in ranks
            }
        ),
        *([("  its worker", "at", *wording.place(first, worker.stack))] if worker else []),
        *wording.fold(
            {number: _victim_cells(situation, run.ranks[number]) for number in sorted(victims)}
        ),
    ]
    lines = [*columns(table), "", *_details(situation, ranks, victims)]
    who = "every rank" if len(ranks) == run.world_size != 1 else name_ranks(numbers)
    return Finding(
        Kind.CRASH,
        capitalized(
            f"{who} {what_happened(first.ending)}{_steps_story(situation, ranks, victims)}"
        ),
        known_step(first.process.step),
        ranks_of(() if from_outside else numbers),
        (),
        ranks_of(numbers if from_outside else victims),
        locate(
            {first.number: worker.stack} if worker else {},
            {rank.number: rank.ending.stack for rank in ranks},
            evidence.wait_stacks(situation, victims),
        ),
        tuple(lines if lines[-1] else lines[:-1]),
        _advice(first.ending),
        _focus=Focus(first.ending.time, first.number),
    )


def unplaced_crash(run: Run, ending: Ending) -> Finding:
    """For a log that does not say whose failure it is."""
    frame = user_frame(ending.stack)
    return Finding(
        Kind.CRASH,
        f"A process {what_happened(ending)}",
        locations=tuple(replace(one, ranks=()) for one in locate({0: ending.stack})),
        evidence=(*([f"at {frame}"] if frame else []), *map(str, ending.quotes[:_MOST_QUOTES])),
        advice=_advice(ending)
        + (" The log does not say which rank it was." if len(run.ranks) > 1 else ""),
    )


def lost_contact(situation: Situation, ranks: Sequence[Rank]) -> Finding:
    """For ranks that lost their peers, where the input shows no rank that failed first."""
    run = situation.run
    numbers = {rank.number for rank in ranks}
    silent = [
        *run.missing_ranks,
        *(
            rank.number
            for rank in run
            if rank.process.is_recorded and rank.ending.fate is Fate.UNKNOWN
        ),
    ]
    table = wording.fold({rank.number: _victim_cells(situation, rank) for rank in ranks})
    return Finding(
        Kind.CRASH,
        capitalized(
            f"{name_ranks(numbers)} lost contact with other ranks, and the input does not show why"
        ),
        known_step(ranks[0].process.step),
        suspects=ranks_of(silent or _absent(situation, numbers)),
        victims=ranks_of(numbers),
        locations=locate({rank.number: rank.ending.stack for rank in ranks}),
        evidence=(
            *columns(table),
            f"Rank {ranks[0].number} {what_happened(ranks[0].ending)}",
            *map(str, ranks[0].ending.quotes[:3]),
        ),
        advice="Look for a rank or a host that went away first, and then at the network.",
    )


def hung_up(situation: Situation, rank: Rank) -> Finding:
    """For a rank that closed its connections, and was stopped before it could say why."""
    victims = situation.run.ranks.keys() - {rank.number}
    stack = main_stack(rank)
    table = [
        (f"rank {rank.number}", "last seen", *wording.place(rank, stack)),
        *wording.fold(
            {one: _victim_cells(situation, situation.run.ranks[one]) for one in sorted(victims)}
        ),
    ]
    return Finding(
        Kind.CRASH,
        f"Rank {rank.number} closed its connections while {name_ranks(victims)} waited for it",
        known_step(rank.process.step),
        (rank.number,),
        victims=ranks_of(victims),
        locations=locate({rank.number: stack}, evidence.wait_stacks(situation, victims)),
        evidence=tuple(columns(table)),
        advice="It may have been cleaning up after an error. Log errors before cleaning up.",
        _focus=Focus(rank.ending.time, rank.number),
    )


def _absent(situation: Situation, numbers: set[int]) -> set[int]:
    awaited = {one for number in numbers for one in situation.graph.awaited_by(number)}
    return awaited - situation.waits.keys() - numbers


def _state(ending: Ending) -> str:
    if ending.fate is Fate.EXCEPTION:
        return f"raised {ending.error_type or 'an error'}"
    if was_killed(ending):
        return "last seen" if ending.stack else "killed"
    return what_happened(ending).partition(":")[0]


def _victim_cells(situation: Situation, rank: Rank) -> tuple[str, ...]:
    wait = evidence.main_wait(situation, rank.number) if rank.number in situation.waits else None
    if lost_its_peers(rank.ending):
        state = "then timed out" if "time" in rank.ending.message.lower()[:300] else "then cut off"
    elif rank.number in situation.cut_off:
        state = "then gave up"
    else:
        state = "then stopped" if has_failed(rank.ending) else "waiting"
    # Where the launcher happened to stop a rank says nothing.
    return (
        (f"{state} in {wait.what}", *wording.place(rank, wait.stack)) if wait else (state, "", "")
    )


def _steps_story(situation: Situation, ranks: Sequence[Rank], victims: set[int]) -> str:
    steps = [evidence.main_wait(situation, one).step for one in victims if one in situation.waits]
    own = ranks[0].process.step
    if has_failed(ranks[0].ending) or not steps or not 0 < own <= max(steps):
        return ""
    return ": " + wording.ran_fewer_steps([rank.number for rank in ranks], own, max(steps))


def _details(situation: Situation, ranks: Sequence[Rank], victims: set[int]) -> Iterator[str]:
    ending = ranks[0].ending
    in_worker = bool(worker_error(ending))
    if (was_killed(ending) or was_asked_to_stop(ending)) and ending.stack and not ending.quotes:
        yield "That line is from its last stack sample, up to 60 ms before the end."
    elif (
        ending.fate is not Fate.EXITED
        and not in_worker
        and (inner := evidence.below_user_code(ending.stack))
    ):
        yield f"Below that line, it was in {inner}."
    if not ending.quotes and ending.fate is Fate.EXCEPTION and not in_worker:
        yield from [
            line[: _LONGEST_MESSAGE * 2] for line in ending.message.strip().splitlines()[1:][-6:]
        ]
    if ending.out_of_memory_kill and not ending.quotes:
        yield "Its cgroup counted an out-of-memory kill at that moment."
    hosts = {rank.process.host for rank in ranks}
    on_those_hosts = [rank for rank in situation.run if rank.process.host in hosts]
    if (
        was_killed(ending)
        and len(hosts) == 1
        and 1 < len(ranks) == len(on_those_hosts) < len(situation.run.ranks)
    ):
        yield (
            f"That is every rank on {ranks[0].process.host}, so the host itself probably went down."
        )
    yield from map(str, ending.quotes[:_MOST_QUOTES])
    if any(has_failed(situation.run.ranks[one].ending) for one in victims):
        yield "The other ranks' errors follow from this, whichever of them the launcher names."


def _advice(ending: Ending) -> str:
    if ending.out_of_memory_kill:
        return "Give the job more host memory, or use fewer DataLoader workers."
    if was_killed(ending):
        return "The usual cause is the out-of-memory killer or a scheduler: see dmesg on that host."
    if ending.fate is Fate.EXITED and not ending.exit_code:
        return wording.SAME_CALLS
    if "Expected to have finished reduction" in ending.message:
        return (
            "In its last step it skipped backward, or left parameters unused. Use the same ones on "
            "every rank, or pass find_unused_parameters=True."
        )
    if ending.signal == SIGBUS:
        return "A bus error often means that /dev/shm is too small for the DataLoader's workers."
    if ending.fate is Fate.SIGNAL and ending.signal in FAULTS:
        return "Native code failed. `ulimit -c unlimited` gives a core dump with its frames."
    return ""
