"""A rank that the others wait for, and that is not itself waiting for anybody."""

from collections.abc import Iterator, Sequence

from rankscope.core.model.finding import Finding, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.run import Rank
from rankscope.core.text import capitalized, columns, duration, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.waiting import evidence
from rankscope_flight_recorder.verdict.waiting.blocking import (
    Doing,
    doing,
    is_loading_data,
    is_winding_up,
    main_stack,
    warming_up,
)
from rankscope_flight_recorder.verdict.waiting.situation import Situation
from rankscope_flight_recorder.verdict.waiting.waits import Wait, end_of

_STILL_AFTER_NS = 2 * 10**9


def stall(
    situation: Situation, numbers: Sequence[int], *, proven: bool, held_up: Sequence[int] = ()
) -> Finding:
    """`numbers` stand in the same place, and are suspects unless `proven`.

    The `held_up` wait at torch's store or for a file, presumably for them.
    """
    run = situation.run
    rank = run.ranks[numbers[0]]
    victims = situation.graph.waiting_for(numbers)
    wait = _wait_for(situation, rank.number, victims)
    stacks = {number: main_stack(run.ranks[number]) for number in numbers}
    helpers = list(_busy_helpers(rank))
    state = _state(situation, rank, wait)
    table = [
        (name_ranks(numbers), state, *wording.place(rank, stacks[rank.number])),
        *((f"  {name}", "at", *wording.place(rank, stack)) for name, stack in helpers),
        *evidence.wait_rows(situation, victims, numbers),
        *wording.fold(
            {
                one: ("waiting at", *wording.place(run.ranks[one], main_stack(run.ranks[one])))
                for one in held_up
            }
        ),
    ]
    lines = [
        *columns(table),
        "",
        *_details(situation, rank, wait),
        *evidence.caveats(situation, [*numbers, *victims]),
    ]
    return Finding(
        Kind.STALL,
        capitalized(_summary(situation, numbers, victims, wait)),
        known_step(rank.process.step if rank.process.step >= 0 else wait.step),
        ranks_of(numbers if proven else ()),
        ranks_of(() if proven else numbers),
        ranks_of((*victims, *held_up)),
        locate(
            stacks,
            *({rank.number: stack} for _, stack in helpers[:1]),
            evidence.wait_stacks(situation, victims),
            {rank.number: _callers(stacks[rank.number])},
        ),
        tuple(lines if lines[-1] else lines[:-1]),
        _advice(situation, rank, wait),
        _focus=evidence.focus_on(wait),
    )


def _callers(stack: Stack) -> Stack:
    """The user's frames above the innermost, where the loop around a helper is."""
    return tuple(frame for frame in stack if frame.is_user_code)[1:]


def _wait_for(situation: Situation, number: int, victims: set[int]) -> Wait:
    waits = [wait for victim in sorted(victims) for wait in situation.waits[victim]]
    waits.sort(key=lambda wait: evidence.relevance(situation, wait))
    waits.sort(key=lambda wait: wait.seq is not None and wait.seq < 0)  # numbered ones prove more
    return next(
        wait
        for wait in waits
        if number in wait.attendance.absent or number in wait.attendance.queued
    )


def _summary(situation: Situation, numbers: Sequence[int], victims: set[int], wait: Wait) -> str:
    rank = situation.run.ranks[numbers[0]]
    frame = user_frame(main_stack(rank))
    waiting = f"{name_ranks(victims)} waited{evidence.for_how_long(situation, victims)}"
    if rank.number in situation.frozen:
        where = f" at {frame}" if frame else ""
        return f"{wording.verb(numbers, 'is', 'are')} frozen{where}, while {waiting} in {wait.what}"
    if rank.number in wait.attendance.queued - situation.overtaken.keys():
        return (
            f"{name_ranks(numbers)} issued {wait.what}, but the GPU never got there, while "
            f"{waiting}"
        )
    if own := situation.overtaken.get(rank.number):
        return (
            f"the GPU of {name_ranks(numbers)} stopped in {own.what}, which its peers finished, "
            f"and {waiting}"
        )
    if situation.is_stale(rank):
        return f"{name_ranks(numbers)} fell silent while {waiting} in {wait.what}"
    if wait.row is None:
        where = f" and stayed at {frame}" if frame else ""
        return f"{name_ranks(numbers)} never reached {wait.what}{where}, while {waiting}"
    if frame is None and is_winding_up(rank):
        return f"{wording.verb(numbers, 'is', 'are')} exiting, while {waiting} in {wait.what}"
    if frame is None:
        return f"{name_ranks(numbers)} never issued {_counterpart(wait)} for which {waiting}"
    state = warming_up(main_stack(rank))
    state = f"still {state}" if state else "stuck" if _has_stood_still(rank) else "busy"
    return (
        f"{wording.verb(numbers, 'is', 'are')} {state} at {frame}, while {waiting} in {wait.what}"
    )


def _counterpart(wait: Wait) -> str:
    return (
        "the send"
        if wait.what.startswith("recv")
        else "the recv"
        if wait.what.startswith("send")
        else wording.the(wait.what)
    )


def _has_stood_still(rank: Rank) -> bool:
    main = rank.main_thread
    if not main or main.since < 0 or end_of(rank) - main.since >= _STILL_AFTER_NS:
        return True
    return doing(rank, main.stack) is Doing.HOST_WORK  # such waits poll, so the stack flickers


def _state(situation: Situation, rank: Rank, wait: Wait) -> str:
    main = rank.main_thread
    if rank.number in situation.frozen:
        return "has no heartbeat"
    if rank.number in wait.attendance.queued - situation.overtaken.keys():
        return "issued it; its GPU never got there"
    if own := situation.overtaken.get(rank.number):
        return f"never finished {evidence.described(own)}"
    if situation.is_stale(rank):
        return "last seen at"
    if main and main.since > 0 and end_of(rank) - main.since >= _STILL_AFTER_NS:
        return f"has not moved for {duration(end_of(rank) - main.since)}"
    return "never issued it" if wait.row is not None else "never called it"


def _busy_helpers(rank: Rank) -> Iterator[tuple[str, Stack]]:
    """Its workers and threads that are in the user's code: what it may in turn be waiting for."""
    if doing(rank, main_stack(rank)) is Doing.OWN_CODE:
        return
    seen = {user_frame(main_stack(rank))}
    for thread in sorted(rank.threads, key=lambda one: one.worker_pid is None):
        frame = user_frame(thread.stack)
        # A forked worker's stack continues with the frames from which its parent started it.
        own = thread.stack[
            : next(
                (at for at, one in enumerate(thread.stack) if one.function == "_bootstrap"), None
            )
        ]
        if frame and frame.is_user_code and frame in own and frame not in seen and len(seen) < 4:
            seen.add(frame)
            yield (
                f"worker {thread.worker_pid}"
                if thread.worker_pid
                else f"thread {thread.name or thread.id}",
                thread.stack,
            )


def _details(situation: Situation, rank: Rank, wait: Wait) -> Iterator[str]:
    if inner := evidence.below_user_code(main_stack(rank)):
        yield f"Below that line, rank {rank.number} is in {inner}."
    if (
        wait.group in rank.progress
        and rank.number not in situation.overtaken
        and wait.seq
        and wait.seq > (last := rank.progress[wait.group].issued)
        and "collective" in wait.where
    ):
        yield f"The last collective that rank {rank.number} issued in that group is number {last}."
    if 0 <= rank.process.step < wait.step:
        yield (
            capitalized(wording.ran_fewer_steps([rank.number], rank.process.step, wait.step)) + "."
        )
    if situation.is_stale(rank):
        yield (
            "Its record stops early, and nothing says that it ended: its host may be down or cut "
            "off."
        )
    for note in rank.notes:
        if note.kind == "stacks" and note.data.get("problem"):
            yield str(note.data["problem"])
            break


def _advice(situation: Situation, rank: Rank, wait: Wait) -> str:
    stack = main_stack(rank)
    if rank.number in situation.frozen:
        return "None of its threads runs. Look for SIGSTOP, a debugger, or a host that is swapping."
    if rank.number in wait.attendance.queued or rank.number in situation.overtaken:
        return (
            f"Earlier work on rank {rank.number}'s stream never ended: check its kernels and its "
            "GPU."
        )
    if state := warming_up(stack):
        return f"It may only need more time for {state}. If so, raise --hang-after."
    if is_loading_data(stack):
        return "It is waiting for its DataLoader. Look at the workers, or try num_workers=0."
    if is_winding_up(rank):
        return wording.SAME_CALLS
    if not stack:
        return (
            f"Look at rank {rank.number}'s log and host. Under `rankscope run`, this names its "
            "line."
        )
    return (
        f"Find out what keeps rank {rank.number} on that line. If it is only slow, raise "
        "--hang-after."
    )
