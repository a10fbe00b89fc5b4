"""Ranks that hang because their calls of `new_group` differ.

torch names a group by counting those calls, so every rank must make all of them, in one order.
"""

from collections import Counter
from typing import NamedTuple

from rankscope.core.model.finding import Finding, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.span_kind import SpanKind
from rankscope.core.source_lines import source_file
from rankscope.core.text import capitalized, columns, counted, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.waiting import evidence
from rankscope_flight_recorder.verdict.waiting.situation import Situation
from rankscope_flight_recorder.verdict.waiting.waits import Wait


class _Creation(NamedTuple):
    members: tuple[int, ...]
    stack: Stack


class _Calls(NamedTuple):
    made: int
    joined: dict[int, _Creation]
    """By its place among the calls, from 1. Only a member notes whom a group is for."""


def creation_mismatch(situation: Situation, stuck: set[int]) -> Finding | None:
    """`stuck` are ranks whose waits lead to no rank that could end them."""
    run = situation.run
    waits = [one for number in sorted(stuck) for one in situation.waits[number]]
    wait = next((one for one in waits if one.what == "new_group"), None)
    if wait is None or wait.attendance.unseen or _may_be_local(run.ranks[wait.rank], wait.stack):
        return None
    calls = {rank.number: own for rank in run if (own := _calls_of(run, rank))}
    if wait.rank not in calls or calls[wait.rank].made not in calls[wait.rank].joined:
        return None
    place = calls[wait.rank].made
    # A rank that is not waiting may yet make the call.
    settled = {
        one: own for one, own in calls.items() if one in situation.waits or own.made >= place
    }
    sides = _by_order(calls, wait.rank, place) or _by_count(settled, place)
    if sides is None:
        return None
    odd, usual, summary = sides
    if len(odd) > len(usual):
        odd, usual = usual, odd
    is_proven = len(usual) > len(odd) + (run.world_size or 0) - len(odd | usual)
    return _finding(situation, wait, calls, odd if is_proven else odd | usual, is_proven, summary)


def _calls_of(run: Run, rank: Rank) -> _Calls | None:
    """Since it last initialised. None if its record no longer reaches back that far."""
    spans = rank.spans[rank.spans["kind"] == SpanKind.GROUP_SETUP]
    names = [run.strings[name] for name in spans["name"].tolist()]
    if "init_process_group" not in names:
        return None
    starts = spans["start"][len(names) - 1 - names[::-1].index("init_process_group") :]
    joined = {}
    for note in rank.notes:
        if note.kind == "setup" and note.time > starts[0]:
            listed = note.data.get("members")
            members = listed if isinstance(listed, list) else range(run.world_size or 0)
            joined[int((starts < note.time).sum())] = _Creation(
                tuple(one for one in members if type(one) is int),
                run.stacks[note.data.get("stack", 0)],
            )
    return _Calls(len(starts) - 1, joined)


def _may_be_local(rank: Rank, stack: Stack) -> bool:
    """With `use_local_synchronization`, only the members call it, and nothing is counted."""
    frame = user_frame(stack)
    source = source_file(frame.file, rank.process.last_seen) if frame else ()
    return any("use_local_synchronization" in line for line in source)


def _by_order(
    calls: dict[int, _Calls], waiter: int, place: int
) -> tuple[set[int], set[int], str] | None:
    """A rank is odd if its groups or their places contradict those of the most other ranks."""
    members = calls[waiter].joined[place].members
    ranks_with: dict[tuple[int, tuple[int, ...]], set[int]] = {}
    for number, own in calls.items():
        for at, creation in own.joined.items():
            ranks_with.setdefault((at, creation.members), set()).add(number)
    for (at, listed), ranks in ranks_with.items():
        is_elsewhere = listed == members and at != place and waiter not in ranks
        if is_elsewhere or (at == place and listed != members and not ranks.isdisjoint(members)):
            claims = {(place, members), (at, listed)}
            against = Counter(
                {
                    claim: sum(
                        len(others)
                        for (other_at, other), others in ranks_with.items()
                        if other_at == claim[0] and other != claim[1]
                    )
                    for claim in sorted(claims)
                }
            )
            (odd, most), (usual, fewer) = against.most_common()
            if most == fewer and len(ranks_with[odd]) > len(ranks_with[usual]):
                odd, usual = usual, odd
            # Ranks that made another group in its place side against it.
            agreeing = calls.keys() - ranks_with[odd] if most > fewer else ranks_with[usual]
            summary = ", but ".join(
                f"the {wording.ordinal(claim[0])} new_group of {name_ranks(ranks_with[claim])} is "
                f"for {name_ranks(claim[1])}"
                for claim in (odd, usual)
            )
            return ranks_with[odd], set(agreeing), summary
    return None


def _by_count(calls: dict[int, _Calls], place: int) -> tuple[set[int], set[int], str] | None:
    made = {number for number, own in calls.items() if own.made >= place}
    skipped = calls.keys() - made
    summary = f"{name_ranks(made)} called new_group, and {name_ranks(skipped)} went on without it"
    return (made, skipped, summary) if skipped else None


def _finding(
    situation: Situation,
    wait: Wait,
    calls: dict[int, _Calls],
    blamed: set[int],
    is_proven: bool,
    summary: str,
) -> Finding:
    counts = {
        number: (f"called new_group {counted(own.made, 'time')}",) for number, own in calls.items()
    }
    created = {
        number: calls[number].joined[max(calls[number].joined)].stack
        for number in blamed
        if calls[number].joined
    }
    return Finding(
        Kind.MISMATCH,
        capitalized(summary),
        known_step(wait.step),
        ranks_of(blamed if is_proven else ()),
        ranks_of(() if is_proven else blamed),
        ranks_of(situation.waits.keys() - blamed),
        locate(
            evidence.wait_stacks(situation, blamed) | created,
            {} if wait.rank in blamed else {wait.rank: wait.stack},
        ),
        (
            *columns(evidence.wait_rows(situation, situation.waits)),
            "",
            *columns(wording.fold(counts)),
        ),
        "Call new_group on every rank, member or not, with the same groups in the same order.",
        _focus=evidence.focus_on(wait),
    )
