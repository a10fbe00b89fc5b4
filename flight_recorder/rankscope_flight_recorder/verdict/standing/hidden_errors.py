"""Ranks that caught torch's error, and raised their own or exited. Their last call still tells."""

from typing import Any

from rankscope.core.model.causes import Cause
from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.timing.alignment import final_alignment
from rankscope_flight_recorder.verdict.standing.meetings import NEED_ALL, Meetings
from rankscope_flight_recorder.verdict.standing.waits import last_to_end

_SHORTEST_TIMEOUT_NS = 10**9
_END_NOTED_WITHIN_NS = _SHORTEST_TIMEOUT_NS // 2  # gloo's worker wakes the caller first


def hidden_cause(meetings: Meetings, rank: Rank) -> Cause | None:
    """TIMEOUT or LOST_PEER, if its last call cannot have succeeded."""
    ending = rank.ending
    from_torch = ending.fate is Fate.EXCEPTION and ending.stack and ending.stack[0].is_framework
    if ending.fate not in (Fate.EXCEPTION, Fate.EXITED) or from_torch or not len(rank.outline):
        return None
    row = rank.outline.excerpt[last_to_end(rank.outline.excerpt)]
    ended_on_host = row["state"] == State.DONE and not row["flags"] & CollectiveFlag.ON_DEVICE
    if not ended_on_host or not 0 < row["end"] <= ending.time + _END_NOTED_WITHIN_NS:
        return None
    run, meeting = meetings.run, meetings.of_call(rank, row)
    is_long = row["end"] - row["issued"] >= _SHORTEST_TIMEOUT_NS
    absent = [run.ranks[number] for number in _needed(run, rank, row, meeting.absent)]
    if any(map(_has_ended_by_itself, absent)):
        return Cause.LOST_PEER
    failed_at_once = ending.has_failed and ending.time - row["end"] < _END_NOTED_WITHIN_NS
    nothing_shows_success = bool(meeting.unseen) and failed_at_once
    # A call that fails at once, beside peers that are only behind, failed for its own reasons.
    if is_long and (
        nothing_shows_success or any(_outlived(run, peer, rank, row) for peer in absent)
    ):
        return Cause.TIMEOUT
    return None


def _needed(run: Run, rank: Rank, row: Any, absent: frozenset[int]) -> frozenset[int]:
    """Those of the absent ranks whose absence says that the call failed."""
    has_raised = rank.ending.has_failed
    if row["op"] == Op.SEND:
        # A receive from any rank answers a send without naming the sender.
        is_sure = has_raised and not any(_receives_from_any(run.ranks[peer]) for peer in absent)
        return absent if is_sure else frozenset()
    inputs = run.calls[row["call"]].inputs
    is_empty = row["op"] != Op.BARRIER and not any(tensor.elements for tensor in inputs)
    if has_raised or row["op"] == Op.RECV or (row["op"] in NEED_ALL and not is_empty):
        return absent
    # After a clean exit, only a call that cannot succeed without them proves anything.
    return absent & {int(row["peer"])} if row["op"] in (Op.BROADCAST, Op.SCATTER) else frozenset()


def _receives_from_any(rank: Rank) -> bool:
    rows = rank.outline.kinds
    return bool(((rows["op"] == Op.RECV) & (rows["peer"] < 0)).any())


def _has_ended_by_itself(rank: Rank) -> bool:
    ending = rank.ending
    return (ending.fate is Fate.EXITED or ending.has_failed) and not ending.cause.is_request


def _outlived(run: Run, peer: Rank, rank: Rank, row: Any) -> bool:
    """If not, its record may only be older than the call."""
    clocks = final_alignment(run)
    seen = clocks[peer.number].to_common(peer.process.last_seen)
    return bool(seen >= clocks[rank.number].to_common(row["end"]) - _END_NOTED_WITHIN_NS)
