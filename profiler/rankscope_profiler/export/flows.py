"""The arrows of a trace: from a launch to its kernels, and along a collective's ranks."""

from collections.abc import Iterator

import numpy as np

from rankscope.core.model.collectives import CollectiveFlag, Op
from rankscope.core.model.columns import grouped
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, DeviceKind, Rows
from rankscope_profiler.export.model import OPEN, SLICE, FlowRole, slices_between
from rankscope_profiler.export.selection import Chosen

_Lane = tuple[int, ...]
"""A group, and for messages their sender and receiver."""

_VISIT = np.dtype(
    [
        ("call", "i8"),  # its tag and number
        ("start", "i8"),
        ("shortness", "i8"),  # of JSON events that begin together, Perfetto reads the longest first
        ("place", "i8"),  # the rank and its row
    ]
)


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


class CollectiveFlows:
    """A flow visits a collective's ranks in the order in which they began it.

    Only its two ends differ from the rest, so only they are kept while the ranks are added.
    """

    def __init__(self, run: Run, ids: FlowIds) -> None:
        never = np.iinfo(np.int64).max
        firsts = [group.comparable_from for group in run.groups]
        self._comparable_from = np.array([never if first is None else first for first in firsts])
        self._ids = ids
        self._ends: dict[_Lane, tuple[Rows, Rows]] = {}
        self._first_ids: dict[_Lane, int] = {}

    def add(self, rank: int, chosen: Chosen) -> None:
        for lane, visits in self._visits(rank, chosen):
            visits = np.concatenate([*self._ends.get(lane, ()), visits])
            order = np.lexsort([visits[name] for name in reversed(_VISIT.names or ())])
            calls = visits["call"][order]
            is_new = np.append(True, calls[1:] != calls[:-1])
            self._ends[lane] = visits.take(order[is_new]), visits.take(order[np.roll(is_new, -1)])

    def slices(self, rank: int, chosen: Chosen) -> Rows:
        """With only their flows. All ranks must have been added."""
        slices = np.zeros(len(chosen.rows), SLICE)
        for lane, visits in self._visits(rank, chosen):
            firsts, lasts = self._ends[lane]
            if lane not in self._first_ids:
                self._first_ids[lane] = self._ids.take(len(firsts))
            flows = np.searchsorted(firsts["call"], visits["call"]).clip(max=len(firsts) - 1)
            goes_on = lasts["place"][flows] != visits["place"]
            comes_in = firsts["place"][flows] != visits["place"]
            rows = np.searchsorted(chosen.indexes, visits["place"] & 0xFFFFFFFF)
            slices["role"][rows] = goes_on * FlowRole.SOURCE.value | comes_in * FlowRole.SINK.value
            slices["flow"][rows] = self._first_ids[lane] + flows
        slices["branch"] = slices["role"] == FlowRole.SOURCE
        return slices

    def _visits(self, rank: int, chosen: Chosen) -> Iterator[tuple[_Lane, Rows]]:
        rows = chosen.rows
        is_send, is_receive = rows["op"] == Op.SEND, rows["op"] == Op.RECV
        is_pair = is_send | is_receive
        comparable = rows["seq"] > self._comparable_from[rows["group"]]
        comparable &= rows["flags"] & CollectiveFlag.CAPTURED.value == 0
        comparable &= ~is_pair | (rows["peer"] != UNKNOWN)
        visits = np.empty(len(rows), _VISIT)
        visits["call"] = (rows["tag"] * is_pair).astype(np.int64) << 32 ^ rows["seq"]
        visits["start"], visits["place"] = chosen.start, rank << 32 | chosen.indexes
        visits["shortness"] = -_lengths(slices_between(chosen.start, chosen.end))
        sender = np.select([is_send, is_receive], [rank, rows["peer"]], UNKNOWN)
        receiver = np.select([is_send, is_receive], [rows["peer"], rank], UNKNOWN)
        keys = [key[comparable] for key in (rows["group"], sender, receiver)]
        visits = visits.compress(comparable)
        for indexes in grouped(*keys):
            yield tuple(int(key[indexes[0]]) for key in keys), visits.take(indexes)


def _lengths(slices: Rows) -> Rows:
    return np.where(slices["end"] == OPEN, 0, slices["end"] - slices["start"])
