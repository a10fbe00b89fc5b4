"""Which ranks' tensors of one name are replicas, and which of their checks are of one moment.

Shards and pipeline stages share names, shapes and often their first values, so that proves nothing.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rankscope.core.model.tables import Rows
from rankscope_sanitizer.drift.analysis.history import Copy, History
from rankscope_sanitizer.drift.records import FIRST_CHECKS

_CHANGES_IN_STEP = 3
"""One equal update can be chance: Adam's first moves every element by the learning rate."""


class Alignment(NamedTuple):
    rows: Rows
    """For each history and each moment, the row of its check, or -1."""
    positions: Rows
    """For each moment, the number of collectives that the ranks had issued together."""


class Replicas:
    def __init__(self) -> None:
        self._all_gradients = functools.cache(_all_gradients)
        self.align = functools.cache(_align)

    def among(self, copies: Sequence[Copy], is_buffer: bool) -> list[list[Copy]]:
        set_of: dict[Hashable, list[Copy]] = {}
        marks = {copy: list(self._marks(copy, is_buffer)) for copy in copies}
        for copy, own in marks.items():
            for mark in own:
                set_of.setdefault(mark, []).append(copy)
        sets, placed = [], set()
        for copy in copies:
            members = [] if copy in placed else [copy]
            placed.add(copy)
            for member in members:
                joining = {one for mark in marks[member] for one in set_of.pop(mark, ())} - placed
                placed |= joining
                members += joining
            if len({member.rank for member in members}) == len(members) > 1:
                sets.append(sorted(members, key=lambda member: member.rank))
        return sets

    def _marks(self, copy: Copy, is_buffer: bool) -> Iterator[Hashable]:
        """Tensors that share any of these are replicas."""
        if copy.declared:
            yield "declared", copy.declared
            return
        values = _first_distinct(copy.history.column(copy.slot), _CHANGES_IN_STEP)
        if not values:
            return
        all_gradients = copy.history.column(copy.slot + 1)
        # Weight decay alone moves equal shards alike.
        if len(values) == _CHANGES_IN_STEP and (is_buffer or all_gradients[:2].all()):
            yield "changed in step", values
        gradients = () if is_buffer else _first_distinct(all_gradients, 2)
        if len(gradients) == 2:
            yield "same start and gradients", values[0], gradients
        if whole_model := self._all_gradients(copy.history):
            yield "every gradient is the same", whole_model


def changed_in_step(copy: Copy, until: int) -> bool:
    """Whether it changed several times up to that row, at which its replicas were still equal."""
    column = copy.history.column(copy.slot)[: until + 1]
    return len(np.unique(column[column != 0])) >= _CHANGES_IN_STEP


def _first_distinct(column: Rows, count: int) -> tuple[int, ...]:
    return tuple(dict.fromkeys(column[column != 0][: 2 * FIRST_CHECKS].tolist()))[:count]


def _all_gradients(history: History) -> tuple[int, ...]:
    """Of the first check. With none that differs, nothing in the model is a shard."""
    sums = tuple(int(history.column(slot + 1)[0]) for slot in history.parameters)
    return sums if np.count_nonzero(sums) > 1 else ()


def _align(histories: tuple[History, ...]) -> Alignment:
    """By collectives and not by step: a rank that skips a step counts one less from then on."""
    lanes = sorted(set.intersection(*(set(history.positions) for history in histories)))
    keys = []
    for history in histories:
        counts = np.zeros(len(history.checks), np.int64)
        for lane in lanes:
            counts += history.column(history.positions[lane])
        known = np.flatnonzero(counts)
        # Checks with no collective between them are told apart by their order.
        _, first, group = np.unique(counts[known], return_index=True, return_inverse=True)
        checks = history.checks[known]
        keys.append((known, counts[known] << 24 | (checks - checks[first][group]) & 0xFFFFFF))
    moments = np.unique(np.concatenate([key for _, key in keys]))
    rows = np.full((len(histories), len(moments)), -1, np.int32)
    for index, (known, key) in enumerate(keys):
        rows[index, np.searchsorted(moments, key)] = known
    return Alignment(rows, moments >> 24)
