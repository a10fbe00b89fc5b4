"""The tables and sentences that show where the ranks stand."""

from collections.abc import Iterable, Iterator, Sequence

from rankscope.core.model.finding import Focus
from rankscope.core.model.frames import Stack
from rankscope.core.model.lookalikes import with_lookalikes
from rankscope.core.model.process import Capability
from rankscope.core.model.run import Rank, Run
from rankscope.core.quoting import quote_stack
from rankscope.core.text import columns, duration, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.blame import Blame, Ground
from rankscope_flight_recorder.verdict.job_state import JobState
from rankscope_flight_recorder.verdict.standing.waits import Wait, WaitKind

_MOST_FRAMES = 4


def what(run: Run, wait: Wait) -> str:
    """Such as `all_reduce`, `recv from rank 2` or `init_process_group`."""
    if wait.row is not None:
        return wording.operation(run.ranks[wait.rank].collective(wait.row))
    if wait.setup:
        return wait.setup.function
    if wait.kind is WaitKind.CONNECTION:
        return f"a connection to {name_ranks(wait.meeting.absent)}"
    return "a wait for its device" if wait.kind is WaitKind.DEVICE else "a collective or a sync"


def described(run: Run, wait: Wait) -> str:
    """`all_reduce (group default_pg, collective 19)`"""
    if wait.row is None:
        return what(run, wait)
    row = run.ranks[wait.rank].collective(wait.row)
    label = run.groups[row["group"]].label
    where = [f"group {label}"] if label != "unknown" else []
    where += [f"{wait.kind.value} {row['seq']}"] if row["seq"] > 0 else []
    return f"{what(run, wait)} ({', '.join(where)})" if where else what(run, wait)


def wait_rows(
    state: JobState, ranks: Iterable[int], first: Iterable[int] = ()
) -> list[tuple[str, ...]]:
    """Rows of ranks, state, place and source. Those that wait for the `first` ranks lead."""
    run, targets = state.run, set(first)
    waits = [state.main_wait(number) for number in sorted(ranks) if number in state.waits]
    waits.sort(key=lambda wait: targets.isdisjoint(wait.meeting.awaited))
    return wording.fold(
        {
            wait.rank: (
                f"in {described(run, wait)}",
                *quote_stack(wait.stack, run.ranks[wait.rank]),
            )
            for wait in waits
        }
    )


def evidence(table: Sequence[Sequence[str]], *sentences: str) -> tuple[str, ...]:
    return (*columns(table), "", *sentences) if sentences else tuple(columns(table))


def wait_stacks(state: JobState, ranks: Iterable[int]) -> dict[int, Stack]:
    return {number: state.main_wait(number).stack for number in ranks if number in state.waits}


def focus_on(run: Run, wait: Wait, cycle: tuple[int, ...] = ()) -> Focus:
    if wait.row is None:
        return Focus(wait.since, wait.rank, cycle=cycle)
    row = run.ranks[wait.rank].collective(wait.row)
    return Focus(wait.since, wait.rank, int(row["group"]), int(row["seq"]), cycle)


def waited(state: JobState, ranks: set[int]) -> str:
    """`ranks 0-2 waited for 61 s`"""
    lasted = state.longest_wait(ranks)
    subject = name_ranks(with_lookalikes(ranks, state.run.lookalikes.in_place))
    return f"{subject} waited" + (f" for {duration(lasted)}" if lasted >= 10**9 else "")


def ground_of(blame: Blame) -> Iterator[str]:
    """Why the culprits are the culprits, if no majority says so."""
    if blame.ground is Ground.HISTORY:
        its = "its" if len(blame.culprits) == 1 else "their"
        yield f"No majority decides, but {name_ranks(blame.culprits)} changed {its} order of calls."
    elif blame.ground is Ground.SISTER_GROUPS:
        yield f"No majority decides, but no other group did as {name_ranks(blame.culprits)} did."
    elif blame.suspects:
        yield "Neither a majority nor the ranks' earlier calls show which side is wrong."


def caveats(state: JobState, ranks: Iterable[int]) -> Iterator[str]:
    """The log lines behind a verdict, and what it takes for granted."""
    run, numbers = state.run, sorted(ranks)
    yield from wording.quoted(run.ranks[number] for number in numbers if number in run.ranks)
    waits = [wait for number in numbers for wait in state.waits.get(number, ())]
    if any(wait.row is not None for wait in waits) and all(map(_is_undated, run)):
        yield "The dumps do not say when they were written. This assumes it was after a failure."
    meetings = {wait.meeting for wait in waits}
    if unseen := {number for meeting in meetings for number in meeting.unseen}:
        yield f"The files do not show how far {name_ranks(unseen)} got."


def _is_undated(rank: Rank) -> bool:
    has_log_lines = bool(rank.quotes or rank.ending.quotes)
    return Capability.HEARTBEAT not in rank.capabilities and not has_log_lines


def below_user_code(stack: Stack) -> str:
    """The innermost library and native frames, which say what kind of wait it is."""
    inner = []
    for frame in stack:
        if frame.is_user_code:
            break
        if frame.function.strip("?") and not frame.function.startswith("0x"):
            inner.append(frame.function.partition("(")[0] if frame.native else str(frame))
    return " < ".join(inner[:_MOST_FRAMES]) if len(inner) < len(stack) or inner[1:] else ""
