"""A verdict from stacks alone, for a job of which no collective was recorded."""

from rankscope.core.model.finding import Finding, Kind, locate, ranks_of
from rankscope.core.model.frames import user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import capitalized, columns, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.waiting.blocking import Doing, doing, main_stack

_WAITING = (Doing.COMMUNICATING, Doing.SYNCING)


def odd_stack(run: Run) -> Finding | None:
    """Assumes that the job hangs."""
    stacks = {rank.number: stack for rank in run if (stack := main_stack(rank))}
    waiting = {number for number in stacks if _is_waiting(run.ranks[number])}
    # A rank on the very line at which others wait is waiting too, whatever lies below that line.
    lines = {user_frame(stacks[number]) for number in waiting}
    waiting |= {number for number, stack in stacks.items() if user_frame(stack) in lines}
    if not waiting:
        return None
    odd = sorted(stacks.keys() - waiting)
    cells = {
        number: (
            "waiting at" if number in waiting else "elsewhere, at",
            *wording.place(run.ranks[number], stacks[number]),
        )
        for number in (*odd, *sorted(waiting))
    }
    evidence = (
        *columns(wording.fold(cells)),
        *wording.quoted(run.ranks[number] for number in cells),
    )
    locations = locate(
        {number: stacks[number] for number in odd}, {number: stacks[number] for number in waiting}
    )
    if not odd:
        silent = [*run.missing_ranks, *(run.ranks.keys() - stacks.keys())]
        return Finding(
            Kind.STALL if silent else Kind.HANG,
            capitalized(
                f"{wording.verb(waiting, 'waits', 'all wait')} for a collective or a device"
                + (f", and {wording.verb(silent, 'is', 'are')} silent" if silent else "")
            ),
            suspects=ranks_of(silent),
            victims=ranks_of(waiting),
            locations=locations,
            evidence=evidence,
            advice="Stacks do not show whether the calls match. `rankscope run` records that.",
        )
    proven = len(odd) < len(waiting) and not run.missing_ranks
    return Finding(
        Kind.STALL,
        capitalized(
            f"{wording.verb(odd, 'is', 'are')} at {user_frame(stacks[odd[0]])}, while "
            f"{wording.verb(waiting, 'waits', 'wait')} for other ranks"
        ),
        culprits=ranks_of(odd if proven else ()),
        suspects=ranks_of(() if proven else odd),
        victims=ranks_of(waiting),
        locations=locations,
        evidence=evidence,
        advice=f"Find out what keeps {name_ranks(odd)} there.",
    )


def _is_waiting(rank: Rank) -> bool:
    return doing(rank, main_stack(rank)) in _WAITING
