"""The ranks that ended because a call to another rank timed out or lost its connection."""

from typing import Any

import numpy as np

from rankscope.core.model.collectives import POINT_TO_POINT, CollectiveFlag, Op, State
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.timing.alignment import alignment
from rankscope_flight_recorder.verdict.crashes.symptoms import (
    has_failed,
    lost_its_peers,
    was_asked_to_stop,
)
from rankscope_flight_recorder.verdict.waiting.attendance import NEED_ALL, Register

_SHORTEST_TIMEOUT_NS = 10**9
_RAISES_WITHIN_NS = 10**8
_END_NOTED_WITHIN_NS = 5 * 10**8  # gloo's worker wakes the caller first


def cut_off_ranks(register: Register) -> set[int]:
    return {
        rank.number
        for rank in register.run
        if lost_its_peers(rank.ending) or _hid_the_error(register, rank)
    }


def last_to_end(rank: Rank) -> int:
    return int(np.argmax(rank.collectives["end"]))


def _hid_the_error(register: Register, rank: Rank) -> bool:
    """It caught torch's error, and raised its own or exited. Its last call still tells."""
    ending = rank.ending
    from_torch = ending.fate is Fate.EXCEPTION and ending.stack and ending.stack[0].is_framework
    if ending.fate not in (Fate.EXCEPTION, Fate.EXITED) or from_torch or not len(rank.collectives):
        return False
    row = rank.collectives[last_to_end(rank)]
    if (
        row["state"] != State.DONE
        or row["flags"] & CollectiveFlag.ON_DEVICE
        or not 0 < row["end"] <= ending.time + _END_NOTED_WITHIN_NS
    ):
        return False
    run, is_long = register.run, row["end"] - row["issued"] >= _SHORTEST_TIMEOUT_NS
    attendance = (
        register.of_message(rank, row)
        if row["op"] in POINT_TO_POINT
        else register.of_collective(row)
    )
    if attendance is None:
        return False
    at_once = has_failed(ending) and ending.time - row["end"] < _RAISES_WITHIN_NS
    if attendance.unseen and is_long and at_once:
        return True  # nothing shows that it succeeded
    absent = [run.ranks[number] for number in _needed(run, rank, row, attendance.absent)]
    # A call that fails at once, beside peers that are only behind, failed for its own reasons.
    return any(
        _has_ended_by_itself(peer) or (is_long and _outlived(run, peer, rank, row))
        for peer in absent
    )


def _needed(run: Run, rank: Rank, row: Any, absent: frozenset[int]) -> frozenset[int]:
    """Those of the absent ranks whose absence says that the call failed."""
    has_raised = has_failed(rank.ending)
    if row["op"] == Op.SEND:
        # A receive from any rank answers a send without naming the sender.
        is_sure = has_raised and not any(_receives_from_any(run.ranks[one]) for one in absent)
        return absent if is_sure else frozenset()
    inputs = run.calls[row["call"]].inputs
    is_empty = row["op"] != Op.BARRIER and not any(one.elements for one in inputs)
    if has_raised or row["op"] == Op.RECV or (row["op"] in NEED_ALL and not is_empty):
        return absent
    # After a clean exit, only a call that cannot succeed without them proves anything.
    return absent & {int(row["peer"])} if row["op"] in (Op.BROADCAST, Op.SCATTER) else frozenset()


def _receives_from_any(rank: Rank) -> bool:
    rows = rank.collectives
    return bool(((rows["op"] == Op.RECV) & (rows["peer"] < 0)).any())


def _has_ended_by_itself(rank: Rank) -> bool:
    ending = rank.ending
    return (ending.fate is Fate.EXITED or has_failed(ending)) and not was_asked_to_stop(ending)


def _outlived(run: Run, peer: Rank, rank: Rank, row: Any) -> bool:
    """If not, its record may only be older than the call."""
    clocks = alignment(run)
    seen = clocks[peer.number].to_common(peer.process.last_seen)
    return bool(seen >= clocks[rank.number].to_common(row["end"]) - _SHORTEST_TIMEOUT_NS // 2)
