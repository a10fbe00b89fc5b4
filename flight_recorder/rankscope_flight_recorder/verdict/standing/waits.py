"""The calls in which a host or a device waits."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankscope.core.model.collectives import OPEN_STATES, POINT_TO_POINT, CollectiveFlag, Op, State
from rankscope.core.model.columns import among, is_message
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.process import Capability, Fate
from rankscope.core.model.run import Rank
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope_flight_recorder.notes import SetupBegan, SetupEnded
from rankscope_flight_recorder.verdict.standing.activity import (
    Activity,
    host_activity,
    main_stack,
    thread_activity,
)
from rankscope_flight_recorder.verdict.standing.meetings import NEED_ALL, Meeting, Meetings

RAISES_WITHIN_NS = 2 * 10**9
_BLOCKING_FUNCTIONS = ("send", "recv", "barrier")


class WaitKind(enum.Enum):
    COLLECTIVE = "collective"
    MESSAGE = "message"
    SETUP = "setup"
    DEVICE = "device"
    """For work on its device that is no call of torch's."""
    CONNECTION = "connection"
    """At a socket, a pipe or a lock, whose other end is a rank."""
    UNRECORDED_CALL = "unrecorded call"
    """Only its stack says that it waits for other ranks."""


@dataclass(frozen=True)
class Wait:
    rank: int
    kind: WaitKind
    meeting: Meeting
    stack: Stack
    step: int
    since: int
    is_certain: bool = True
    """If not, the call is open, and the agent may or may not be held up by it."""
    row: int | None = None
    """In the rank's `collectives`."""
    setup: SetupBegan | None = None


def host_waits(meetings: Meetings, rank: Rank, *, is_cut_off: bool) -> list[Wait]:
    """Oldest first."""
    rows, indexes = _unsettled(meetings, rank)
    on_host = rows["flags"] & CollectiveFlag.ON_DEVICE.value == 0
    failed = _failed_rows(rank, rows, is_cut_off) & (on_host | (rows["seq"] < 0))
    has_ended = is_cut_off or rank.ending.has_failed or _is_after_failure(rank)
    unfinished = on_host & (_is_open(rows) | _cannot_have_finished(meetings, rows, has_ended))
    unfinished |= failed | _is_connecting(rows)
    oldest = _first_of_each_lane(rows, unfinished)
    waits = list(_setup_wait(meetings, rank))
    for position in oldest:
        row = rows[position]
        activities = _activities_of_issuers(rank, row)
        is_inside = failed[position] or row["flags"] & CollectiveFlag.IN_CALL.value
        if not (is_inside or is_cut_off or any(each.may_await_calls for each in activities)):
            continue  # an asynchronous call can be open while its rank is stuck elsewhere
        line = user_frame(meetings.run.stacks[row["stack"]])
        stands_in_it = Activity.COMMUNICATING in activities and line == user_frame(main_stack(rank))
        is_certain = bool(is_inside) or (stands_in_it and len(oldest) == 1)
        since = _silent_since(rank, rows, row, unfinished)
        for wait in _wait_in(meetings, rank, int(indexes[position]), since, is_certain):
            if stands_in_it or is_inside or not _lacks_only_its_wait(meetings, wait):
                waits.append(wait)
    return waits


def device_waits(meetings: Meetings, rank: Rank) -> list[Wait]:
    """The calls that the device is in. Without marks, those that it has not finished."""
    if not (rank.outline.kinds["flags"] & CollectiveFlag.ON_DEVICE.value).any():
        return []
    rows, indexes = _unsettled(meetings, rank)
    on_device = rows["flags"] & CollectiveFlag.ON_DEVICE.value != 0
    is_followed = Capability.DEVICE_PROGRESS in rank.capabilities
    marked = (rows["flags"] & CollectiveFlag.MARKED.value != 0) & is_followed
    has_ended = rank.ending.has_failed or _is_after_failure(rank)
    unfinished = _is_open(rows) | _failed_rows(rank, rows, False)
    unfinished |= _cannot_have_finished(meetings, rows, has_ended)
    unfinished &= on_device & ~(marked & (rows["state"] == State.QUEUED.value))
    oldest = _first_of_each_lane(rows, unfinished)
    # Where a call's end has no mark, only a peer that has not come shows that it is open.
    endless = on_device & (rows["state"] == State.ISSUED.value) & (rows["seq"] > 0) & ~unfinished
    endless &= among(rows["op"], (*NEED_ALL, *POINT_TO_POINT)) & (
        marked | (rows["op"] == Op.RECV.value)
    )
    newest = [len(rows) - 1 - index for index in _first_of_each_lane(rows[::-1], endless[::-1])]
    waits = []
    for position in sorted({*oldest, *newest}):
        row = rows[position]
        since = row["start"] if marked[position] else _silent_since(rank, rows, row, unfinished)
        is_certain = not marked[position] or _holds_its_stream(meetings, row)
        for wait in _wait_in(meetings, rank, int(indexes[position]), int(since), is_certain):
            if not endless[position] or wait.meeting.awaited:
                waits.append(wait)
    return waits


def _unsettled(meetings: Meetings, rank: Rank) -> tuple[Rows, Rows]:
    """Rows that include every call in which the rank may wait, and their indexes."""
    outline = rank.outline
    if meetings.is_ahead_of_its_excerpt(rank):
        return rank.collectives, np.arange(len(outline))
    return outline.excerpt, outline.kept


def _wait_in(
    meetings: Meetings, rank: Rank, index: int, since: int, is_certain: bool
) -> Iterator[Wait]:
    row = rank.collective(index)
    meeting = meetings.of_call(rank, row)
    if rank.number not in meeting.awaited:
        kind = WaitKind.MESSAGE if row["op"] in POINT_TO_POINT else WaitKind.COLLECTIVE
        stack = meetings.run.stacks[row["stack"]]
        yield Wait(rank.number, kind, meeting, stack, int(row["step"]), since, is_certain, index)


def _lacks_only_its_wait(meetings: Meetings, wait: Wait) -> bool:
    """gloo shows a message as open until `wait` is called, though its peer has done its part."""
    meeting, ranks = wait.meeting, meetings.run.ranks
    if wait.row is None or wait.kind is not WaitKind.MESSAGE or meeting.awaited or meeting.unseen:
        return False
    has_started = ranks[wait.rank].collective(wait.row)["state"] == State.STARTED.value
    return bool(has_started) and not ranks[meeting.members[0]].ending.has_failed


def _is_after_failure(rank: Rank) -> bool:
    return Capability.AFTER_FAILURE in rank.capabilities


def _is_open(rows: Rows) -> Rows:
    return among(rows["state"], OPEN_STATES)


def _is_connecting(rows: Rows) -> Rows:
    """A communicator is set up in its first call, which blocks the host until all have come."""
    in_call = rows["flags"] & (CollectiveFlag.IN_CALL | CollectiveFlag.END_MARKED).value
    connecting: Rows = (in_call == CollectiveFlag.IN_CALL.value) & (
        rows["state"] != State.QUEUED.value
    )
    return connecting


def _holds_its_stream(meetings: Meetings, row: Any) -> bool:
    stack = meetings.run.stacks[row["stack"]]
    waits_at_once = any(
        frame.is_framework and frame.function in _BLOCKING_FUNCTIONS for frame in stack[:4]
    )
    return bool(row["flags"] & CollectiveFlag.HOLDS_STREAM.value) or waits_at_once


def _first_of_each_lane(rows: Rows, chosen: Rows) -> list[int]:
    """A group runs its collectives in order, and each pair of ranks its messages."""
    indexes = np.flatnonzero(chosen & (rows["flags"] & CollectiveFlag.CAPTURED.value == 0))
    if len(indexes) < 2:
        return list(indexes.tolist())
    calls = rows[indexes]
    channels = (calls["peer"] + 2) * 2 + (calls["op"] == Op.SEND.value)
    lanes = np.where(is_message(calls), channels, 0)
    lanes = lanes + (calls["group"].astype(np.int64) << 32)
    return sorted(indexes[np.unique(lanes, return_index=True)[1]].tolist())


def last_to_end(rows: Rows) -> int:
    return int(np.argmax(rows["end"]))


def _failed_rows(rank: Rank, rows: Rows, is_cut_off: bool) -> Rows:
    """gloo reports a collective that timed out as ended, and only the exception tells."""
    failed: Rows = (rows["state"] == State.FAILED.value) & (rows["seq"] > 0)
    if rank.ending.fate is Fate.RUNNING:
        failed[:] = False  # it caught the error and went on
    if is_cut_off and len(rows) and rank.ending.time > 0:
        last = last_to_end(rows)
        raised_at_once = abs(rank.ending.time - rows["end"][last]) < RAISES_WITHIN_NS
        failed[last] |= raised_at_once or not rank.ending.cause.is_cut_off
    return failed


def _cannot_have_finished(meetings: Meetings, rows: Rows, has_ended: bool) -> Rows:
    """Collectives that need every member, and that one of them is known never to have issued."""
    states = [State.ISSUED, State.RETIRED]
    # In a live job a peer's dump is read a moment apart, and DONE is to be believed over it.
    states += [State.DONE] if has_ended else []
    beyond = rows["seq"] > meetings.issued_by_all[rows["group"]]
    unfinished: Rows = beyond & among(rows["op"], NEED_ALL) & among(rows["state"], tuple(states))
    return unfinished


def _activities_of_issuers(rank: Rank, row: Any) -> list[Activity]:
    others = [
        thread for thread in rank.threads if thread.id == row["thread"] and not thread.is_main
    ]
    return [host_activity(rank), *(thread_activity(rank, thread) for thread in others)]


def _silent_since(rank: Rank, rows: Rows, row: Any, unfinished: Rows) -> int:
    """A receive that was posted long ago has been waited for only since its thread fell silent."""
    same_thread = rows["thread"] == row["thread"]
    last_end = rows["end"][same_thread & ~unfinished].max(initial=UNKNOWN)
    last_step = rank.steps["end"].max(initial=UNKNOWN)
    return int(max(rows["issued"][same_thread].max(), last_end, last_step))


def _setup_wait(meetings: Meetings, rank: Rank) -> Iterator[Wait]:
    for began in rank.notes_of(SetupBegan)[-1:]:
        ends = [note for note in rank.notes_of(SetupEnded) if note.time >= began.time]
        if not ends or (ends[0].raised and rank.ending.cause.is_cut_off):
            stack, meeting = meetings.run.stacks[began.stack], meetings.of_setup(began)
            yield Wait(
                rank.number, WaitKind.SETUP, meeting, stack, began.step, began.time, setup=began
            )
