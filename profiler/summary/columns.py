"""Whole-column operations on event tables."""

from collections.abc import Callable, Iterator

import numpy as np

from rankscope.core.run import Run
from rankscope.core.tables import Rows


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
