"""Ranks whose calls of `new_group` differ.

torch names a group by counting those calls, so every rank must make all of them, in one order.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from rankscope.core.model.run import Rank, Run
from rankscope.core.model.span_kind import SpanKind
from rankscope.core.model.vote import vote
from rankscope_flight_recorder.notes import SetupBegan
from rankscope_flight_recorder.verdict.blame import Blame
from rankscope_flight_recorder.verdict.mismatch.divergence import Disagreement
from rankscope_flight_recorder.verdict.standing.positions import Positions
from rankscope_flight_recorder.verdict.standing.waits import Wait, WaitKind

Members = tuple[int, ...]


class Creations(NamedTuple):
    """A rank's calls of `new_group` since it last initialised."""

    made: int
    joined: dict[int, SetupBegan]
    """By its place among the calls, from 1."""


@dataclass(frozen=True, eq=False)
class CreationMismatch(Disagreement):
    place: int
    members_of: dict[int, Members | None]
    """The group that each rank made there. None: it went on without the call."""
    creations: dict[int, Creations]


def creation_mismatch(positions: Positions) -> CreationMismatch | None:
    """Only if some rank waits for a new group, since a few jobs get away with it."""
    run = positions.run
    waits = (wait for position in positions.values() for wait in position.waits)
    if not any(_is_for_new_group(positions, wait) for wait in waits):
        return None
    creations = {rank.number: made for rank in run if (made := _creations_of(run, rank))}
    for place in sorted({place for made in creations.values() for place in made.joined}):
        members_of = _groups_at(positions, creations, place)
        groups = {members for members in members_of.values() if members}
        if any(members_of.get(number, group) != group for group in groups for number in group):
            values: dict[int, Hashable] = dict(members_of)
            outcome = vote(values, (run.world_size or 0) - len(values))
            return CreationMismatch(Blame.of_vote(outcome), place, members_of, creations)
    return None


def _is_for_new_group(positions: Positions, wait: Wait) -> bool:
    """A device's backend connects only in a group's first call."""
    position = positions[wait.rank]
    if not (positions.is_long(wait) or position.cause.is_cut_off):
        return False
    if wait.setup:
        return wait.setup.function == "new_group" and not wait.setup.is_local
    if wait.row is None or wait.kind is not WaitKind.COLLECTIVE:
        return False
    return bool(position.rank.collective(wait.row)["seq"] <= 1)


def _groups_at(
    positions: Positions, creations: dict[int, Creations], place: int
) -> dict[int, Members | None]:
    everyone = positions.run.world
    members_of: dict[int, Members | None] = {
        number: tuple(made.joined[place].members or everyone)
        for number, made in creations.items()
        if place in made.joined
    }
    groups = {members for members in members_of.values() if members}
    for number, made in creations.items():
        if number in members_of:
            continue
        # A rank may yet make the call, unless it has ended or waits for one that made it.
        awaited = [peer for wait in positions[number].waits for peer in wait.meeting.awaited]
        have_made_it = any(peer in creations and creations[peer].made >= place for peer in awaited)
        is_settled = have_made_it or positions[number].has_exited
        # A non-member does not note whom the call was for.
        foreign = [group for group in groups if number not in group]
        if made.made < place and is_settled:
            members_of[number] = None
        elif made.made >= place and len(foreign) <= 1:
            members_of[number] = foreign[0] if foreign else ()
    return members_of


def _creations_of(run: Run, rank: Rank) -> Creations | None:
    """None if its record no longer reaches back far enough."""
    notes = rank.notes_of(SetupBegan)
    starts = [at for at, note in enumerate(notes) if note.function == "init_process_group"]
    if not starts:
        return None
    notes = notes[starts[-1] :]
    if any(note.is_local for note in notes):
        return None
    # Every call has a span, which begins just after its note.
    calls = rank.spans["start"][rank.spans["kind"] == SpanKind.GROUP_SETUP]
    has_all_spans = len(calls) > 0 and rank.spans["start"][0] <= notes[0].time + 10**9
    joined = {}
    for note in notes[1:]:
        if note.place is None and not has_all_spans:
            return None
        joined[note.place or int(((calls > notes[0].time) & (calls < note.time)).sum())] = note
    later_calls = max(0, int((calls > notes[-1].time).sum()) - 1)
    return Creations(max(joined, default=0) + later_calls, joined)
