"""What each rank is waiting in, and for whom."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankscope.core.model.collectives import (
    OPEN_STATES,
    POINT_TO_POINT,
    CollectiveFlag,
    Op,
    State,
)
from rankscope.core.model.frames import Stack
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.crashes.symptoms import has_failed, lost_its_peers
from rankscope_flight_recorder.verdict.waiting.attendance import NEED_ALL, Attendance, Register
from rankscope_flight_recorder.verdict.waiting.blocking import Doing, doing, main_stack
from rankscope_flight_recorder.verdict.waiting.cut_off import last_to_end

_RAISES_WITHIN_NS = 2 * 10**9


@dataclass(frozen=True)
class Wait:
    rank: int
    what: str
    """Such as `all_reduce`, `recv from rank 2` or `init_process_group`."""
    where: str
    """Such as `group default_pg, collective 19`."""
    attendance: Attendance
    stack: Stack
    step: int
    since: int
    lasted: int
    """In nanoseconds, or UNKNOWN."""
    failed: bool = False
    """It ended in a timeout or a broken connection."""
    row: int | None = None
    group: int | None = None
    seq: int | None = None


def all_waits(register: Register, cut_off: set[int]) -> dict[int, list[Wait]]:
    """For each rank that is blocked, its waits, oldest first."""
    waits = {}
    for rank in register.run:
        is_cut_off = rank.number in cut_off
        finished = rank.ending.fate in (Fate.EXITED, Fate.DETACHED) and not has_failed(rank.ending)
        if finished and not rank.ending.stopped_by_us and not is_cut_off:
            continue
        found = [*_setup_waits(register, rank), *_collective_waits(register, rank, is_cut_off)]
        if found := found or list(_device_waits(rank)):
            waits[rank.number] = found
    return waits


def end_of(rank: Rank) -> int:
    return (
        rank.ending.time
        if has_failed(rank.ending) and rank.ending.time > 0
        else rank.process.last_seen
    )


def _lasted(rank: Rank, since: int) -> int:
    return max(0, end_of(rank) - since) if since > 0 and end_of(rank) > 0 else UNKNOWN


def _collective_waits(register: Register, rank: Rank, is_cut_off: bool) -> Iterator[Wait]:
    run, rows = register.run, rank.collectives
    has_ended = is_cut_off or has_failed(rank.ending) or run.follows_failure
    failed = _failed_rows(rank, is_cut_off)
    unfinished = (
        np.isin(rows["state"], OPEN_STATES)
        | failed
        | _cannot_have_finished(register, rank, has_ended)
    )
    unfinished &= rows["flags"] & CollectiveFlag.CAPTURED == 0
    is_message = np.isin(rows["op"], POINT_TO_POINT)
    # A group runs its collectives in order, so only its oldest unfinished one is being waited in.
    lanes = np.where(is_message, (rows["peer"] + 2) * 2 + (rows["op"] == Op.SEND), 0) + (
        rows["group"].astype(np.int64) << 32
    )
    candidates = np.flatnonzero(unfinished)
    for index in np.sort(candidates[np.unique(lanes[candidates], return_index=True)[1]]).tolist():
        row = rows[index]
        attendance = (
            register.of_message(rank, row) if is_message[index] else register.of_collective(row)
        )
        if attendance is None or not (failed[index] or is_cut_off or _is_blocked(rank, row)):
            continue
        since = _last_activity(rows, row, unfinished)
        unit = "message" if is_message[index] else "collective"
        label = run.groups[row["group"]].label
        where = [f"group {label}"] if label != "unknown" else []
        where += [f"{unit} {row['seq']}"] if row["seq"] > 0 else []
        yield Wait(
            rank.number,
            wording.operation(row),
            ", ".join(where),
            attendance,
            run.stacks[row["stack"]],
            int(row["step"]),
            since,
            _lasted(rank, since),
            bool(failed[index] or (is_cut_off and row["end"] > 0)),
            index,
            int(row["group"]),
            int(row["seq"]),
        )


def _failed_rows(rank: Rank, is_cut_off: bool) -> Rows:
    """gloo reports a collective that timed out as ended, and only the exception tells."""
    rows = rank.collectives
    failed: Rows = (rows["state"] == State.FAILED) & (rows["seq"] > 0)
    if rank.ending.fate is Fate.RUNNING:
        failed[:] = False  # it caught the error and went on
    if is_cut_off and len(rows) and rank.ending.time > 0:
        last = last_to_end(rank)
        at_once = abs(rank.ending.time - rows["end"][last]) < _RAISES_WITHIN_NS
        failed[last] |= at_once or not lost_its_peers(rank.ending)
    return failed


def _cannot_have_finished(register: Register, rank: Rank, has_ended: bool) -> Rows:
    """Collectives that need every member, and that one of them is known never to have issued."""
    rows = rank.collectives
    states = [State.ISSUED, State.RETIRED]
    # In a live job a peer's dump is read a moment apart, and DONE is to be believed over it.
    states += [State.DONE] if has_ended else []
    beyond = rows["seq"] > register.issued_by_all[rows["group"]]
    found: Rows = beyond & np.isin(rows["op"], NEED_ALL) & np.isin(rows["state"], states)
    return found


def _is_blocked(rank: Rank, row: Any) -> bool:
    """An async collective can be open while its rank is stuck in something else entirely."""
    issuer = [
        thread.stack for thread in rank.threads if thread.id == row["thread"] and not thread.is_main
    ]
    elsewhere = (
        {Doing.HOST_WORK}
        if row["flags"] & CollectiveFlag.ON_DEVICE
        else {Doing.HOST_WORK, Doing.OWN_CODE}
    )
    stacks = (main_stack(rank), *issuer)
    return any(doing(rank, one) not in elsewhere for one in stacks)


def _last_activity(rows: Rows, row: Any, unfinished: Rows) -> int:
    """A receive that was posted long ago has been waited for only since its thread fell silent."""
    same_thread = rows["thread"] == row["thread"]
    return int(
        max(
            rows["issued"][same_thread].max(),
            rows["end"][same_thread & ~unfinished].max(initial=UNKNOWN),
        )
    )


def _setup_waits(register: Register, rank: Rank) -> Iterator[Wait]:
    notes = [note for note in rank.notes if note.kind in ("setup", "setup_done")]
    failed = (
        bool(notes[1:]) and notes[-1].data.get("raised") is True and lost_its_peers(rank.ending)
    )
    began = notes[-2] if failed else notes[-1] if notes else None
    if began and began.kind == "setup":
        stack = register.run.stacks[began.data.get("stack", 0)]
        name = str(began.data.get("function"))
        attendance = register.of_setup(began)
        yield Wait(
            rank.number,
            name,
            "",
            attendance,
            stack,
            began.step,
            began.time,
            _lasted(rank, began.time),
            failed,
        )


def _device_waits(rank: Rank) -> Iterator[Wait]:
    main = rank.main_thread
    if main and main.since > 0 and doing(rank, main.stack) is Doing.SYNCING:
        lasted = _lasted(rank, main.since)
        yield Wait(
            rank.number,
            DEVICE_SYNC,
            "",
            Attendance(),
            main.stack,
            rank.process.step,
            main.since,
            lasted,
        )


DEVICE_SYNC = "a device synchronisation"
