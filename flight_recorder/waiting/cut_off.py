"""The ranks that ended because a call to another rank timed out or lost its connection."""

from typing import Any

import numpy as np

from rankscope.core.alignment import alignment
from rankscope.core.collectives import CollectiveFlag, Op, State
from rankscope.core.process import Fate
from rankscope.core.run import Rank, Run
from rankscope.flight_recorder.crashes.symptoms import has_failed, lost_its_peers, was_asked_to_stop
from rankscope.flight_recorder.waiting.attendance import NEED_ALL, Register

_SHORTEST_TIMEOUT_NS = 10**9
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
    run = register.run
    absent = [run.ranks[number] for number in _needed_but_absent(register, rank, row)]
    # A call that fails at once, beside peers that are only behind, failed for its own reasons.
    return any(
        _has_ended_by_itself(peer)
        or (row["end"] - row["issued"] >= _SHORTEST_TIMEOUT_NS and _outlived(run, peer, rank, row))
        for peer in absent
    )


def _needed_but_absent(register: Register, rank: Rank, row: Any) -> frozenset[int]:
    """The ranks without which the call cannot have succeeded, and that never made theirs."""
    if row["op"] == Op.RECV:
        attendance = register.of_message(rank, row)
        return attendance.absent if attendance else frozenset()
    inputs = register.run.calls[row["call"]].inputs
    if row["op"] in NEED_ALL and (row["op"] == Op.BARRIER or any(one.elements for one in inputs)):
        return register.of_collective(row).absent
    if row["op"] in (Op.BROADCAST, Op.SCATTER):
        return register.of_collective(row).absent & {int(row["peer"])}
    return frozenset()


def _has_ended_by_itself(rank: Rank) -> bool:
    ending = rank.ending
    return (ending.fate is Fate.EXITED or has_failed(ending)) and not was_asked_to_stop(ending)


def _outlived(run: Run, peer: Rank, rank: Rank, row: Any) -> bool:
    """If not, its record may only be older than the call."""
    clocks = alignment(run)
    seen = clocks[peer.number].to_common(peer.process.last_seen)
    return bool(seen >= clocks[rank.number].to_common(row["end"]) - _SHORTEST_TIMEOUT_NS // 2)
