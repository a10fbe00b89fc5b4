"""Sends and receives that pair up with different types or sizes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope.core.model.columns import grouped, is_message
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope_flight_recorder.verdict.blame import break_tie
from rankscope_flight_recorder.verdict.mismatch.divergence import Aspect, Divergence
from rankscope_flight_recorder.verdict.mismatch.signatures import signature


class _Channel(NamedTuple):
    group: int
    sender: int
    receiver: int
    tag: int


def message_mismatches(run: Run) -> Iterator[Divergence]:
    """The first of each channel."""
    ends: dict[int, dict[_Channel, Rows]] = {Op.SEND: {}, Op.RECV: {}}
    for rank in run:
        for op, channel, rows in _channels(run, rank):
            ends[op][channel] = rows
    for channel in sorted(ends[Op.SEND].keys() & ends[Op.RECV].keys()):
        if divergence := _first_in(run, channel, ends[Op.SEND][channel], ends[Op.RECV][channel]):
            yield divergence


def _channels(run: Run, rank: Rank) -> Iterator[tuple[int, _Channel, Rows]]:
    outline = rank.outline
    indexes = outline.where(is_message(outline.kinds) & (outline.kinds["seq"] > 0))
    if not len(indexes):
        return
    keys = np.stack([outline.column(name, indexes) for name in ("op", "group", "peer", "tag")])
    # A receive from any rank takes a message without counting it in the sender's channel.
    uncounted = set(keys[1][keys[2] < 0].tolist())
    for part in grouped(*keys):
        op, group, peer, tag = keys[:, part[0]].tolist()
        if group not in uncounted and run.groups[group].comparable_from == 0:
            sender, receiver = (rank.number, peer) if op == Op.SEND else (peer, rank.number)
            yield op, _Channel(group, sender, receiver, tag), indexes[part]


def _first_in(run: Run, channel: _Channel, sends: Rows, receives: Rows) -> Divergence | None:
    sender, receiver = run.ranks[channel.sender].outline, run.ranks[channel.receiver].outline
    seqs, at_sender, at_receiver = np.intersect1d(
        sender.column("seq", sends), receiver.column("seq", receives), return_indices=True
    )
    sends, receives = sends[at_sender], receives[at_receiver]
    pairs = sender.column("call", sends).astype(np.int64) << 32 | receiver.column("call", receives)
    for first in np.sort(np.unique(pairs, return_index=True)[1]).tolist():
        send, receive = sender.kind(sends[first]), receiver.kind(receives[first])
        _, sent_type, sent, *_ = signature(Op.SEND, run.calls[send["call"]])
        _, expected_type, expected, *_ = signature(Op.RECV, run.calls[receive["call"]])
        if not (isinstance(sent, int) and isinstance(expected, int)):
            continue
        # On the CPU a message may be shorter than the buffer that takes it.
        fits = sent < expected and not receive["flags"] & CollectiveFlag.ON_DEVICE
        retyped = bool(sent_type and expected_type and sent_type != expected_type)
        # A recording that began with a message in flight pairs them wrongly from the first on.
        trusted = first > 0 or (seqs[0] == 1 and (len(seqs) == 1 or receive["state"] != State.DONE))
        if (retyped or (sent != expected and not fits)) and trusted:
            row_of = {channel.sender: int(sends[first]), channel.receiver: int(receives[first])}
            aspect = Aspect.DTYPE if retyped else Aspect.SIZE
            blame = break_tie(run, row_of)
            return Divergence(blame, channel.group, int(seqs[first]), aspect, row_of, first)
    return None
