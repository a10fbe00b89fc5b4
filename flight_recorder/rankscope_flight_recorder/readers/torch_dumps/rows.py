"""From a dump's entries to the rows of the collectives table."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope.core.model.tables import COLLECTIVES, UNKNOWN, Rows
from rankscope_flight_recorder.readers.torch_dumps.dump import Dump, EntryState
from rankscope_flight_recorder.readers.torch_dumps.vocabulary import Backend, Vocabulary


class Draft(NamedTuple):
    """Rows whose `group` still indexes the dump's groups, and whose `peer` counts within it."""

    rows: Rows
    issued: Rows
    """For each group, the highest number of a collective that any entry shows."""
    with_p2p: set[int]
    """Groups with a send or a receive."""
    miscounted: set[int]
    """Groups in which those use up collectives' numbers, as they do up to torch 2.5."""


def draft_rows(dump: Dump, vocabulary: Vocabulary) -> Draft:
    entries = dump.entries
    signatures = vocabulary.signatures(dump).take(entries["signature"])
    rows = COLLECTIVES.rows(len(entries))
    rows["issued"] = np.maximum(entries["created"], UNKNOWN)
    rows["seq"] = np.maximum(entries["collective_seq"], UNKNOWN)
    rows["group"] = entries["group"]
    rows["thread"] = entries["thread"] + 1
    rows["stack"] = vocabulary.stack_ids(dump).take(entries["stack"])
    for column in ("call", "peer", "op", "flags"):
        rows[column] = signatures[column]
    rows["state"] = _states(entries, signatures["backend"])
    issued = np.full(len(dump.groups), UNKNOWN)
    np.maximum.at(issued, entries["group"], entries["collective_seq"])
    p2p = is_p2p(rows) | entries["is_p2p"]
    if not p2p.any() and not signatures["ends_batch"].any():
        return Draft(rows, issued, set(), set())
    kept = _fold_batches(dump, rows, p2p, signatures["ends_batch"])
    _number_by_peer(dump, rows)
    return Draft(rows[kept], issued, set(rows["group"][p2p].tolist()), _miscounted(entries, p2p))


def place_rows(rows: Rows, group_ids: Sequence[int], members: Sequence[Sequence[int]]) -> None:
    """Gives a draft the run's group ids and global ranks. No members: their order is unknown."""
    with_peer = np.flatnonzero(rows["peer"] != UNKNOWN)
    for group in set(rows["group"][with_peer].tolist()):
        chosen = with_peer[rows["group"][with_peer] == group]
        rows["peer"][chosen] = np.array([*members[group], UNKNOWN]).take(
            rows["peer"][chosen], mode="clip"
        )
    rows["group"] = np.array(group_ids, np.int32).take(rows["group"])


def is_p2p(rows: Rows) -> Rows:
    found: Rows = (rows["op"] == Op.SEND.value) | (rows["op"] == Op.RECV.value)
    return found


def _states(entries: Rows, backends: Rows) -> Rows:
    recorded = entries["state"]
    states = np.full(len(entries), State.UNFINISHED, np.uint8)
    if entries["start_timed"].any():
        timed_groups = np.unique(entries["group"][entries["start_timed"]])
        states[np.isin(entries["group"], timed_groups)] = State.QUEUED
    states[recorded == EntryState.UNKNOWN.value] = State.ISSUED
    states[recorded == EntryState.STARTED.value] = State.STARTED
    # Only NCCL is known to mark what succeeded. gloo retires an entry however it ends.
    states[entries["retired"]] = State.RETIRED
    states[entries["retired"] & (backends == Backend.NCCL.value)] = State.FAILED
    states[recorded == EntryState.COMPLETED.value] = State.DONE
    return states


def _fold_batches(dump: Dump, rows: Rows, p2p: Rows, ends_batch: Rows) -> Rows:
    """Says which rows to keep.

    A coalesced batch is an entry for each part, whose state never changes, and then one entry
    with the batch's state. Sends and receives stay apart. Collectives become the one last row.
    """
    order = np.argsort(rows["group"], kind="stable")
    entries = dump.entries[order]
    continues = ~ends_batch[order][:-1]
    for column in ("group", "collective_seq", "p2p_seq"):
        continues &= entries[column][1:] == entries[column][:-1]
    # A part has no events, so an entry that finished is none, even if it shares the numbers.
    continues &= (entries["state"][:-1] != EntryState.COMPLETED.value) & ~entries["retired"][:-1]
    ends = np.flatnonzero(np.append(~continues, True))
    last = np.empty_like(order)
    last[order] = order[ends[np.searchsorted(ends, np.arange(len(order)))]]

    is_part = (last != np.arange(len(rows))) & ends_batch[last]
    rows["state"][is_part] = rows["state"][last[is_part]]
    rows["flags"][is_part] |= CollectiveFlag.COALESCED.value
    of_p2p = np.zeros(len(rows), bool)
    of_p2p[last[is_part & p2p]] = True
    _name_batches(rows, last, is_part & ~p2p)
    batching = np.unique(entries["group"][:-1][continues])
    _settle_orphans(dump, rows, p2p & ~is_part & np.isin(rows["group"], batching))
    kept: Rows = np.where(ends_batch, ~(of_p2p | p2p), p2p | ~is_part)
    return kept


def _name_batches(rows: Rows, last: Rows, parts: Rows) -> None:
    """A batch of collectives is the operation that all of its parts are."""
    parts = parts & (rows["op"][last] == Op.UNKNOWN.value)
    rows["op"][last[parts]] = rows["op"][parts]
    rows["op"][last[parts & (rows["op"] != rows["op"][last])]] = Op.UNKNOWN


def _settle_orphans(dump: Dump, rows: Rows, candidates: Rows) -> None:
    """A dump of only unfinished entries keeps the parts of finished batches, but not their ends."""
    if dump.is_contiguous or not dump.statuses:
        return
    statuses = [dump.statuses.get(group.pg_id) for group in dump.groups]
    completed = np.array([status.completed if status else UNKNOWN for status in statuses])
    finished = candidates & (dump.entries["p2p_seq"] <= completed[rows["group"]])
    rows["state"][finished] = State.DONE


def _number_by_peer(dump: Dump, rows: Rows) -> None:
    """torch counts a group's sends and receives together, so only a whole history can be split."""
    chosen = np.flatnonzero(is_p2p(rows))
    rows["seq"][chosen] = UNKNOWN
    if not len(chosen) or not dump.is_complete or dump.entries["p2p_seq"][chosen[0]] > 1:
        return
    chosen = chosen[rows["peer"][chosen] != UNKNOWN]
    channels = (rows["group"][chosen].astype(np.int64) << 32) + 2 * rows["peer"][chosen]
    channels += rows["op"][chosen] == Op.SEND.value
    order = np.argsort(channels, kind="stable")
    firsts = np.searchsorted(channels[order], channels[order])
    rows["seq"][chosen[order]] = np.arange(len(order)) - firsts + 1


def _miscounted(entries: Rows, p2p: Rows) -> set[int]:
    uncounted = p2p & (entries["p2p_seq"] == 0)
    follows = (np.diff(entries["record_id"]) == 1) & (np.diff(entries["group"]) == 0)
    uncounted[1:] |= p2p[1:] & follows & (np.diff(entries["collective_seq"]) != 0)
    return set(entries["group"][uncounted].tolist())
