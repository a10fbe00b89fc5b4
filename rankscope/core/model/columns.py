"""Whole-column operations on event tables."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from rankscope.core.model.collectives import POINT_TO_POINT
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, Rows


def named(run: Run, names: Rows, wanted: Callable[[str], object]) -> Rows:
    """Which of these string ids are wanted. Each distinct name is looked at once."""
    is_wanted = np.zeros(len(run.strings), bool)
    is_wanted[names] = True
    for name in np.flatnonzero(is_wanted).tolist():
        is_wanted[name] = bool(wanted(run.strings[name]))
    return is_wanted.take(names)


def lengths(rows: Rows) -> Rows:
    """An event that never ended has no length."""
    found: Rows = np.where(rows["start"] < 0, 0, np.maximum(rows["end"] - rows["start"], 0))
    return found


def sums(keys: Rows, values: Rows, count: int) -> Rows:
    """The sum of the values for each key below `count`, in whole numbers. -1 is no key."""
    found = np.zeros(count + 1, np.int64)
    np.add.at(found, keys, values.astype(np.int64, copy=False))
    return found[:count]


def grouped(*keys: Rows) -> Iterator[Rows]:
    """The indexes, in order, of each distinct combination of keys."""
    order = np.lexsort(keys[::-1])
    changes = np.zeros(max(len(order) - 1, 0), bool)
    for key in keys:
        ordered = key[order]
        changes |= ordered[1:] != ordered[:-1]
    return iter(np.split(order, np.flatnonzero(changes) + 1) if len(order) else ())


def rows_by_key(keys: Rows) -> Iterator[tuple[int, Rows]]:
    """Each distinct key, in order, with its rows."""
    return ((int(keys[rows[0]]), rows) for rows in grouped(keys))


def remap(ids: Rows, translate: Callable[[int], int]) -> NDArray[np.int32]:
    """Calls `translate` once for each distinct id."""
    distinct = np.unique(ids)
    translated = np.array([translate(one) for one in distinct.tolist()], np.int32)
    return translated[np.searchsorted(distinct, ids)]


def count_distinct(values: Rows) -> int:
    """Quick for values that are nearly in order, as steps are."""
    ordered = np.sort(values, kind="stable")
    return int(np.count_nonzero(ordered[1:] != ordered[:-1])) + bool(len(values))


def among(codes: Rows, wanted: tuple[int, ...]) -> Rows:
    """`numpy.isin` for one-byte codes, in a tenth of its time."""
    return _lookup_table(wanted).take(codes)


@functools.cache
def _lookup_table(wanted: tuple[int, ...]) -> Rows:
    table = np.zeros(256, bool)
    table[list(wanted)] = True
    return table


def of_kind(rows: Rows, *kinds: int) -> Rows:
    """Which rows are of one of these kinds."""
    return among(rows["kind"], kinds)


def is_message(collectives: Rows) -> Rows:
    return among(collectives["op"], POINT_TO_POINT)


def percentile(values: Rows, percent: float) -> int:
    """Interpolated. `numpy.percentile` would spend longer on its imports than we do on a trace."""
    ordered = np.sort(values)
    position = (len(ordered) - 1) * percent / 100
    low, high = int(ordered[math.floor(position)]), int(ordered[math.ceil(position)])
    return low + round((high - low) * (position % 1))


def median(values: Rows) -> int:
    return percentile(values, 50)


def latest_before(times: Rows, limits: Rows) -> Rows:
    """For each limit, the last of the sorted times that does not pass it, or UNKNOWN."""
    found: Rows = np.append(UNKNOWN, times)[np.searchsorted(times, limits, side="right")]
    return found
