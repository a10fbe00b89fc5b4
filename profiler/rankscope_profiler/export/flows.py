"""The arrows of a trace: from a launch to its kernels, and along a collective's ranks."""

from collections.abc import Mapping

import numpy as np

from rankscope.core.model.collectives import CollectiveFlag, Op
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, DeviceKind, Rows
from rankscope_profiler.export.model import OPEN, SLICE, FlowRole, slices_between
from rankscope_profiler.export.selection import Chosen


class FlowIds:
    def __init__(self) -> None:
        self._next = 1 << 28  # Perfetto numbers the flow events of JSON itself, from 0

    def take(self, count: int) -> int:
        """The first of that many unused ids."""
        self._next += count
        return self._next - count


def link_launches(operators: Chosen, events: Chosen, calls: Rows, work: Rows, ids: FlowIds) -> None:
    """Fills in the flows of `calls` and `work`, the slices of `operators` and `events`."""
    launch = events.rows["launch"]
    at = np.searchsorted(operators.indexes, launch)
    is_drawn = (launch != UNKNOWN) & (np.append(operators.indexes, UNKNOWN)[at] == launch)
    sinks = np.flatnonzero(is_drawn & (events.rows["kind"] < DeviceKind.SYNC))
    sinks = sinks[work["start"][sinks] >= calls["start"][at[sinks]]]
    is_tie = work["start"][sinks] == calls["start"][at[sinks]]
    work["ties"][sinks] = is_tie & (_lengths(work[sinks]) > _lengths(calls[at[sinks]]))
    sinks = sinks[np.lexsort((-work["ties"][sinks], at[sinks]))]
    np.add.at(calls["ties"], at[sinks], work["ties"][sinks])
    sources, firsts, counts = np.unique(at[sinks], return_index=True, return_counts=True)
    calls["flow"][sources] = ids.take(len(sinks)) + firsts
    calls["branch"][sources], calls["role"][sources] = counts, FlowRole.SOURCE
    work["flow"][sinks] = np.repeat(calls["flow"][sources], counts)
    work["branch"][sinks] = np.arange(len(sinks)) - np.repeat(firsts, counts)
    work["role"][sinks] = FlowRole.SINK


def collective_keys(run: Run, rank: int, chosen: Chosen) -> Rows:
    """What `link_collectives` needs of a rank. The first five columns say which call a row is."""
    rows = chosen.rows
    never = np.iinfo(np.int64).max
    firsts = [
        never if group.comparable_from is None else group.comparable_from for group in run.groups
    ]
    is_send, is_receive = rows["op"] == Op.SEND, rows["op"] == Op.RECV
    is_pair = is_send | is_receive
    comparable = rows["seq"] > np.take(firsts, rows["group"])
    comparable &= rows["flags"] & CollectiveFlag.CAPTURED.value == 0
    comparable &= ~is_pair | (rows["peer"] != UNKNOWN)
    sender = np.select([is_send, is_receive], [rank, rows["peer"]], UNKNOWN)
    receiver = np.select([is_send, is_receive], [rows["peer"], rank], UNKNOWN)
    group = np.where(comparable, rows["group"], UNKNOWN)
    columns = [group, rows["seq"], sender, receiver, rows["tag"] * is_pair, chosen.start]
    # Of JSON events that begin together, Perfetto reads the longest first.
    return np.stack([*columns, -_lengths(slices_between(chosen.start, chosen.end))], axis=1)


def link_collectives(keys: Mapping[int, Rows], ids: FlowIds) -> dict[int, Rows]:
    """By rank, slices with only their flows. A flow visits the ranks in the order they began."""
    whole = np.concatenate([np.zeros((0, 7), np.int64), *keys.values()])
    order = np.lexsort(whole.T[::-1])
    calls = whole[order, :5]
    follows = np.zeros(len(order) + 1, bool)
    follows[1:-1] = (calls[1:] == calls[:-1]).all(axis=1) & (calls[1:, 0] != UNKNOWN)
    slices = np.zeros(len(order), SLICE)
    slices["role"][order] = follows[1:] * FlowRole.SOURCE.value | follows[:-1] * FlowRole.SINK.value
    slices["flow"][order] = ids.take(len(order)) + np.cumsum(~follows[:-1]) - 1
    slices["branch"] = slices["role"] == FlowRole.SOURCE
    borders = np.cumsum([len(own) for own in keys.values()], dtype=np.int64)
    return dict(zip(keys, np.split(slices, borders), strict=False))


def _lengths(slices: Rows) -> Rows:
    return np.where(slices["end"] == OPEN, 0, slices["end"] - slices["start"])
