"""A pass over the ranks of a large run, on all cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from rankscope.core.inputs.each_file import usable_cores
from rankscope.core.model.run import MOST_RANKS_READ_WHOLE, Rank

T = TypeVar("T")

_MOST_THREADS = 4  # a third of the work needs the GIL
_WORKING_BYTES = 8 << 20


def on_all_cores(reduce: Callable[[Rank], T], ranks: Sequence[Rank]) -> list[T]:
    """The first rank goes alone, so that what `reduce` needs of the whole run is computed once."""
    if len(ranks) <= MOST_RANKS_READ_WHOLE:
        return [reduce(rank) for rank in ranks]
    # Once glibc has freed a block of this size, it stops giving smaller ones back to the kernel.
    # Faulting each rank's tables in anew would take as long as decoding them.
    np.empty(_WORKING_BYTES, np.uint8)
    # That way the stacks which it shares with others also get the same ids every time.
    first = [reduce(rank) for rank in ranks[:1]]
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        return [*first, *pool.map(reduce, ranks[1:])]
