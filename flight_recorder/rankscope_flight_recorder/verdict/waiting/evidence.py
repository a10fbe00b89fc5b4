"""The tables and sentences that show where the ranks stand."""

from collections.abc import Iterable, Iterator

from rankscope.core.model.finding import Focus
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.run import Rank
from rankscope.core.text import duration, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.waiting.blocking import main_stack
from rankscope_flight_recorder.verdict.waiting.situation import Situation
from rankscope_flight_recorder.verdict.waiting.waits import Wait

_MOST_FRAMES = 4


def main_wait(situation: Situation, number: int) -> Wait:
    return min(situation.waits[number], key=lambda wait: relevance(situation, wait))


def relevance(situation: Situation, wait: Wait) -> tuple[bool, bool]:
    """A sort key: first the waits for somebody, and of those the one that the rank stands in."""
    if not (wait.attendance.absent or wait.attendance.queued):
        return True, True
    return False, user_frame(wait.stack) != user_frame(main_stack(situation.run.ranks[wait.rank]))


def wait_rows(
    situation: Situation, ranks: Iterable[int], first: Iterable[int] = ()
) -> list[tuple[str, ...]]:
    """Rows of ranks, state, place and source. Those that wait for the `first` ranks lead."""
    targets = set(first)
    waits = [main_wait(situation, number) for number in sorted(ranks) if number in situation.waits]
    waits.sort(key=lambda wait: targets.isdisjoint(wait.attendance.absent))
    return wording.fold(
        {
            wait.rank: (
                f"in {described(wait)}",
                *wording.place(situation.run.ranks[wait.rank], wait.stack),
            )
            for wait in waits
        }
    )


def described(wait: Wait) -> str:
    return f"{wait.what} ({wait.where})" if wait.where else wait.what


def wait_stacks(situation: Situation, ranks: Iterable[int]) -> dict[int, Stack]:
    return {
        number: main_wait(situation, number).stack for number in ranks if number in situation.waits
    }


def focus_on(wait: Wait, cycle: tuple[int, ...] = ()) -> Focus:
    return Focus(wait.since, wait.rank, wait.group, wait.seq, cycle)


def for_how_long(situation: Situation, ranks: Iterable[int]) -> str:
    lasted = situation.longest(ranks)
    return f" for {duration(lasted)}" if lasted >= 10**9 else ""


def caveats(situation: Situation, ranks: Iterable[int]) -> Iterator[str]:
    """The log lines behind a verdict, and what it takes for granted."""
    run, numbers = situation.run, sorted(ranks)
    yield from wording.quoted(run.ranks[number] for number in numbers if number in run.ranks)
    if run.follows_failure and not any(rank.quotes or has_record_of_end(rank) for rank in run):
        yield (
            "The input does not say when it was written. This assumes that it was after a failure."
        )
    waits = [wait for number in numbers for wait in situation.waits.get(number, ())]
    if unseen := {
        one for attendance in {wait.attendance for wait in waits} for one in attendance.unseen
    }:
        yield f"The input does not show how far {name_ranks(unseen)} got."


def has_record_of_end(rank: Rank) -> bool:
    return rank.process.is_recorded or bool(rank.ending.quotes)


def below_user_code(stack: Stack) -> str:
    """The innermost library and native frames, which say what kind of wait it is."""
    inner = []
    for frame in stack:
        if frame.is_user_code:
            break
        if frame.function.strip("?") and not frame.function.startswith("0x"):
            inner.append(frame.function.partition("(")[0] if frame.native else str(frame))
    return " < ".join(inner[:_MOST_FRAMES]) if len(inner) < len(stack) or inner[1:] else ""
