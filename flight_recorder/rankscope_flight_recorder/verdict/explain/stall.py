"""Words for a host or a device that the others wait for, and that waits for nobody."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.run import Rank
from rankscope.core.quoting import quote_stack
from rankscope.core.text import capitalized, duration, name_ranks
from rankscope_flight_recorder.notes import StacksRefused
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.explain import tables
from rankscope_flight_recorder.verdict.job_state import JobState
from rankscope_flight_recorder.verdict.stalls import Stall
from rankscope_flight_recorder.verdict.standing.activity import (
    STILL_AFTER_NS,
    Activity,
    end_of,
    helpers_in_user_code,
    is_winding_up,
    main_stack,
    warm_up_in,
)
from rankscope_flight_recorder.verdict.standing.agents import Part, Status
from rankscope_flight_recorder.verdict.standing.positions import Position
from rankscope_flight_recorder.verdict.standing.waits import Wait, WaitKind

_MOST_HELPERS = 3
_CHECK_THE_DEVICE = (
    "Look for a kernel that never ends, and check the GPU: nvidia-smi, and Xid in dmesg."
)


@dataclass
class _Account:
    """What is said of the first of the stalled ranks."""

    headline: str
    state: str
    advice: str
    stack: Stack
    step: int
    more_stacks: list[tuple[str, Stack]] = field(default_factory=list)
    details: list[str] = field(default_factory=list)


def explain(state: JobState, stall: Stall) -> Finding:
    run, agent = state.run, stall.agents[0]
    numbers = [agent.rank for agent in stall.agents]
    position, rank = state.positions[agent.rank], run.ranks[agent.rank]
    blamed = {*numbers, *stall.other_suspects}
    bystanders = [
        number for number in (*stall.other_suspects, *stall.at_store) if number in run.ranks
    ]
    parts = [each for each in state.standings if each.rank in {*numbers, *bystanders}]
    victims = state.waiting_for(parts) - blamed
    wait = _wait_for(state, agent.rank, victims)
    focus = tables.focus_on(run, wait) if wait else Focus(end_of(rank), rank.number)
    if agent.part is Part.DEVICE:
        account = _of_device(state, numbers, state.standings[agent].status)
    elif agent.part is Part.HELPERS:
        account = _of_helpers(rank)
    else:
        account = _of_host(state, numbers, wait)
    stacks = {
        number: main_stack(run.ranks[number]) for number in numbers if agent.part is Part.HOST
    }
    table = [
        (name_ranks(numbers), account.state, *quote_stack(account.stack, rank)),
        *((f"  {name}", "at", *quote_stack(stack, rank)) for name, stack in account.more_stacks),
        *wording.fold({number: _bystander(state.positions[number]) for number in bystanders}),
        *tables.wait_rows(state, victims, numbers),
    ]
    waiting = f", while {tables.waited(state, victims)}" if wait else ""
    if wait and wait.kind is not WaitKind.CONNECTION:
        waiting += f" in {tables.what(run, wait)}"
    step = account.step if account.step > 0 or wait is None else max(account.step, wait.step)
    return Finding(
        Kind.STALL,
        capitalized(account.headline + waiting),
        known_step(step),
        ranks_of(numbers if stall.is_proven else ()),
        ranks_of(stall.other_suspects if stall.is_proven else blamed),
        ranks_of((*victims, *stall.at_store)),
        locate(
            stacks | {rank.number: account.stack},
            *({rank.number: stack} for _, stack in account.more_stacks[:1]),
            {number: main_stack(run.ranks[number]) for number in bystanders},
            tables.wait_stacks(state, victims),
            # The loop around a helper function is often the place to look.
            {rank.number: tuple(frame for frame in account.stack if frame.is_user_code)[1:]},
        ),
        tables.evidence(
            table,
            *account.details,
            *_doubts(stall, position),
            *tables.caveats(state, [*numbers, *victims]),
        ),
        account.advice,
        _focus=focus,
    )


def _wait_for(state: JobState, number: int, victims: set[int]) -> Wait | None:
    """The wait that best shows what the rank is missed in."""
    waiting = sorted(victims & state.waits.keys())
    waits = [state.main_wait(victim) for victim in waiting]
    waits += [wait for victim in waiting for wait in state.waits[victim]]
    return min(waits, key=lambda wait: number not in wait.meeting.awaited, default=None)


def _of_device(state: JobState, numbers: list[int], status: Status) -> _Account:
    position = state.positions[numbers[0]]
    subject = f"the device of {name_ranks(numbers)}"
    if status is Status.HALTED:
        call = position.device_waits[0]
        headline = f"{subject} stopped in {tables.what(state.run, call)}, which its peers finished"
        state_cell = f"never finished {tables.described(state.run, call)}"
        return _Account(headline, state_cell, _CHECK_THE_DEVICE, call.stack, call.step)
    device, host = position.device, main_stack(position.rank)
    if device is None:
        headline = f"{subject} never got to the call that its host issued"
        return _Account(headline, "issued it; its host is at", _CHECK_THE_DEVICE, host, -1)
    after, before = user_frame(device.queued_after), user_frame(device.queued_before)
    stretch = f"after {after.place} and before" if after else "before"
    where = f" in work queued {stretch} {before.place}" if before else ""
    still_for = duration(end_of(position.rank) - device.moved_at)
    account = _Account(
        f"{subject} is stuck{where}",
        f"device stuck for {still_for}, before",
        _CHECK_THE_DEVICE + " CUDA_LAUNCH_BLOCKING=1 gives the exact line.",
        device.queued_before,
        device.step,
        [("the last point passed", device.queued_after)] if after else [],
    )
    if position.rank.process.step > device.step:
        account.details.append(f"Its host went on, to step {position.rank.process.step}.")
    return account


def _of_helpers(rank: Rank) -> _Account:
    helpers = list(_busy_helpers(rank))
    name, stack = helpers[0] if helpers else ("a worker", ())
    where = f" at {user_frame(stack)}" if stack else ""
    advice = f"Find out why {name} of rank {rank.number} does not answer."
    headline = f"{name} of rank {rank.number} is stuck{where}"
    return _Account(headline, f"its {name} is at", advice, stack, rank.process.step, helpers[1:])


def _of_host(state: JobState, numbers: list[int], wait: Wait | None) -> _Account:
    position = state.positions[numbers[0]]
    rank, stack = position.rank, main_stack(position.rank)
    frame, subject = user_frame(stack), wording.verb(numbers, "is", "are")
    advice = f"Find out what keeps rank {rank.number} there. If it is slow, raise --hang-after."
    account = _Account(
        "", "is at" if stack else "never called it", advice, stack, rank.process.step
    )
    still_for = (
        end_of(rank) - rank.main_thread.since
        if rank.main_thread and rank.main_thread.since > 0
        else -1
    )
    if still_for >= STILL_AFTER_NS:
        account.state = f"has not moved for {duration(still_for)}"
    if position.is_frozen:
        account.headline = f"{subject} frozen" + (f" at {frame}" if frame else "")
        account.state = "has no heartbeat"
        account.advice = (
            "None of its threads runs. Look for SIGSTOP, a debugger, or a host that swaps."
        )
    elif position.is_stale:
        account.headline, account.state = f"{name_ranks(numbers)} fell silent", "last seen at"
        account.details.append(
            "Its record stops early, with no ending. Its host may be down or cut off."
        )
    elif is_winding_up(rank):
        account.headline = f"{subject} exiting" + (f" at {frame}" if frame else "")
        account.advice = wording.SAME_CALLS
    elif frame is None:
        account.headline = f"{name_ranks(numbers)} never issued {_counterpart(state, wait)}"
        account.advice = (
            f"Look at rank {rank.number}'s log and host. `rankscope run` names its line."
        )
    elif wait and wait.setup:
        account.headline = (
            f"{name_ranks(numbers)} never reached {wait.setup.function} and stayed at {frame}"
        )
    else:
        account.headline = f"{subject} {_manner(position, still_for)} at {frame}"
    if position.activity is Activity.LOADING_DATA:
        account.advice = (
            "It is waiting for its DataLoader. Look at the workers, or try num_workers=0."
        )
    if warm_up := warm_up_in(stack):
        account.advice = (
            f"It may only need more time for {warm_up.value}. If so, raise --hang-after."
        )
    if stack and not stack[0].is_user_code:
        account.more_stacks = list(_busy_helpers(rank))
    account.details += _details(state, rank, wait)
    return account


def _manner(position: Position, still_for: int) -> str:
    if warm_up := warm_up_in(main_stack(position.rank)):
        return f"still {warm_up.value}"
    # A wait that polls makes the stack flicker.
    is_moving = 0 <= still_for < STILL_AFTER_NS and position.activity is Activity.OWN_WORK
    return "busy" if is_moving else "stuck"


def _counterpart(state: JobState, wait: Wait | None) -> str:
    if wait is None or wait.kind is WaitKind.MESSAGE:
        return "its side of the message"
    return wording.the(tables.what(state.run, wait))


def _busy_helpers(rank: Rank) -> Iterator[tuple[str, Stack]]:
    lines = {user_frame(main_stack(rank))}
    for thread in helpers_in_user_code(rank):
        if user_frame(thread.stack) not in lines and len(lines) <= _MOST_HELPERS:
            lines.add(user_frame(thread.stack))
            is_worker = thread.worker_pid is not None
            name = (
                f"worker {thread.worker_pid}" if is_worker else f"thread {thread.name or thread.id}"
            )
            yield name, thread.stack


def _bystander(position: Position) -> tuple[str, ...]:
    state = "at torch's store" if position.activity is Activity.AT_STORE else "is at"
    return (state, *quote_stack(main_stack(position.rank), position.rank))


def _details(state: JobState, rank: Rank, wait: Wait | None) -> Iterator[str]:
    if inner := tables.below_user_code(main_stack(rank)):
        yield f"Below that line, rank {rank.number} is in {inner}."
    if wait and wait.row is not None and wait.kind is WaitKind.COLLECTIVE:
        row = state.run.ranks[wait.rank].collective(wait.row)
        progress = rank.progress.get(int(row["group"]))
        if progress and progress.issued < row["seq"]:
            yield f"Rank {rank.number}'s last collective in that group is number {progress.issued}."
    if wait and 0 < rank.process.step < wait.step:
        yield (
            capitalized(wording.ran_fewer_steps([rank.number], rank.process.step, wait.step)) + "."
        )
    yield from (note.problem for note in rank.notes_of(StacksRefused)[:1])


def _doubts(stall: Stall, position: Position) -> Iterator[str]:
    stalled = name_ranks(agent.rank for agent in stall.agents)
    others = name_ranks(stall.other_suspects)
    if stall.other_suspects and stall.is_proven:
        yield f"The dumps do not show what {others} waited for. It may be {stalled}."
    elif stall.other_suspects:
        yield f"The dumps do not show what {stalled} waited for. It may be {others}."
    elif not stall.is_proven and stall.agents[0].part is Part.DEVICE:
        yield "These devices may wait for each other, in a collective that torch did not issue."
    elif not stall.is_proven and position.activity is Activity.SYNCING:
        yield "It waits for its device, and the files do not show what that is doing."
