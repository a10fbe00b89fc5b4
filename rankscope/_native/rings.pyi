"""Passes over whole rings, without the GIL. All arrays of a call have one dimension."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]
_Pairs = Sequence[tuple[_Array, _Array]]

class TickClock:
    origin: int
    def __init__(
        self, first_tick: int, origin: int, ticks: Sequence[float], elapsed: Sequence[float], /
    ) -> None:
        """Each anchor's `ticks` count from `first_tick`, and its `elapsed` time from `origin`."""

    def time(self, tick: int, /) -> int: ...

def convert(copies: _Pairs, ticks: _Pairs, clock: TickClock, ids: _Pairs, /) -> list[list[int]]:
    """Fills the second array of each pair from the first, whose values are as wide.

    An id becomes its position in the list that is returned for its pair.
    """

def look_up(columns: Sequence[_Array], lists: Sequence[Sequence[int]], /) -> None:
    """Replaces each value of a column by the item at that position of its list."""

def sort_into_kinds(collectives: _Array, kinds: _Array, seqs: _Array, steps: _Array, /) -> bytes:
    """Gives each row its kind, and its seq and step less those of the kind's first row.

    Returns KIND_FACTS for each kind.
    """

def codes_in(collectives: _Array, /) -> tuple[list[int], list[int], int]:
    """Their distinct operations and states, and all flags that any of them has."""

def split(
    kinds: _Array,
    seqs: _Array,
    part_of_kind: Sequence[int],
    first_seqs: Sequence[int],
    parts: _Pairs,
    /,
) -> None:
    """Fills each part with the indexes and the seqs of its rows. A negative part is none."""

def agree(agreed: _Array, indexes: _Array, kinds: _Array, value_of_kind: Sequence[int], /) -> bool:
    """Whether these rows' values equal the `agreed` ones. It fills in those that are negative."""

def time_in_calls(
    collectives: _Array,
    starts: _Array,
    ends: _Array,
    open: _Array,
    still: _Array,
    summed: _Array,
    /,
) -> int:
    """Fills in three times for each step, and returns how many calls in the steps have no end.

    `open`: any call was open. `still`: from the rank's last call or step until the end of a call.
    `summed`: the lengths of its calls added up, however they overlap.
    """

def timeline(
    collectives: _Array,
    lead: _Array,
    error: _Array,
    starts: _Array,
    ends: _Array,
    events: Sequence[_Array],
    waits: Sequence[_Array],
    /,
) -> tuple[int, int]:
    """Fills in the columns of native/parsers/rings/timeline.h, and returns their lengths."""
