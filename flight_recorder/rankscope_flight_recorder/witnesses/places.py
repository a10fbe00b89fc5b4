"""Where a rank stands, in a few dozen bytes that its own host works out."""

import hashlib
from typing import Any

import msgspec
import numpy as np

from rankscope.core.model.causes import Symptom
from rankscope.core.model.collectives import OPEN_STATES, POINT_TO_POINT, Group, Op
from rankscope.core.model.frames import user_frame
from rankscope.core.model.lasting import DIGESTS
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope_flight_recorder.notes import SetupBegan
from rankscope_flight_recorder.verdict.job_state import job_state
from rankscope_flight_recorder.verdict.mismatch.signatures import ROOTED, signature
from rankscope_flight_recorder.verdict.standing.activity import main_stack

_CALLS_COMPARED = 64  # the digests in a dump cover all but the last 48


class Seat(msgspec.Struct, array_like=True, frozen=True):
    """A rank in one of its groups."""

    group: int
    """Its `group_key`."""
    issued: int
    calls: int
    """A hash of the calls that it has made there, and of how far they got."""
    compared_from: int
    """The first call of which the hash holds all that the verdict compares."""


class Place(msgspec.Struct, array_like=True, frozen=True):
    state: int
    """A hash of its line, step, waits and ending. It names no group and no peer."""
    is_waiting: bool
    has_failed: bool
    device_still_ns: int | None
    seats: list[Seat]
    peers: list[int]
    """The ranks for whose messages or answers it waits."""


def short_hash(value: object) -> int:
    """The same in every process, for a value whose `repr` is."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "little")


def group_key(group: Group) -> int:
    return short_hash((group.name, group.generation, group.members[:2]))


def place_of(run: Run, rank: Rank) -> Place:
    """`run` need hold no more than the rank's own host."""
    state = job_state(run)
    position, waits = state.positions[rank.number], state.waits.get(rank.number, [])
    calls = [rank.collectives[wait.row] for wait in waits if wait.row is not None]
    peers = {int(call["peer"]) for call in calls if call["op"] in POINT_TO_POINT}
    peers.update(peer for wait in waits if not wait.meeting.members for peer in wait.meeting.absent)
    ending, device = rank.ending, position.device
    symptom = isinstance(ending.detail, Symptom) and ending.detail.name
    setups = [(note.function, note.place) for note in rank.notes_of(SetupBegan)[-1:]]
    described = (
        _line(main_stack(rank)),
        rank.process.step,
        [(wait.kind, _line(wait.stack)) for wait in waits],
        (position.activity, position.is_frozen, device and device.busy_streams > 0),
        (ending.fate, ending.cause, ending.error_type, symptom or type(ending.detail)),
        setups if any(wait.setup for wait in waits) else None,
    )
    return Place(
        short_hash(described),
        bool(waits),
        ending.has_failed,
        position.device_still_ns,
        [
            _seat(run, rank, group)
            for group in rank.progress
            if run.groups[group].comparable_from is not None
        ],
        sorted(peers - {-1}),
    )


def _line(stack: Any) -> object:
    frame = user_frame(stack)
    return frame and (frame.file_name, frame.line)


def _seat(run: Run, rank: Rank, group: int) -> Seat:
    issued = rank.progress[group].issued
    rows: Rows = rank.collectives
    rows = rows[(rows["group"] == group) & ~np.isin(rows["op"], POINT_TO_POINT)]
    first_open = rows[np.isin(rows["state"], OPEN_STATES)][:1]
    # A host may have queued hundreds of calls behind the one in which its device waits.
    waits_at = first_open["seq"][first_open["seq"] > 0].min(initial=issued)
    settled_until = int(waits_at) - _CALLS_COMPARED
    recent = rows[rows["seq"] > settled_until]
    calls = recent[["op", "call", "peer", "stack"]].tolist()
    described = {call: _described(run, *call) for call in set(calls)}
    sums = rank.table(DIGESTS, keep=False)
    # Ranks sum up at different moments, but all have done so for the calls before the recent ones.
    settled = sums[(sums["group"] == group) & (sums["seq"] <= settled_until)]
    compared = (
        issued,
        first_open[["seq", "state", "flags"]].tolist(),
        [described[call] for call in calls],
        settled[-1:][["coverage", "sum"]].tolist(),
    )
    compared_from = int(recent["seq"].min(initial=issued + 1))
    return Seat(group_key(run.groups[group]), issued, short_hash(compared), compared_from)


def _described(run: Run, op: int, call: int, peer: int, stack: int) -> int:
    """What the verdict compares: the signature, the root and the call site."""
    values = signature(Op(op), run.calls[call])
    ordered = [sorted(value) if isinstance(value, frozenset) else value for value in values]
    site = [(frame.file_name, frame.line) for frame in run.stacks[stack] if not frame.is_framework]
    return short_hash((ordered, peer if op in ROOTED else None, site))
