"""A pass over the ranks of a large run, on all cores."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from rankscope.core.model.run import Rank

T = TypeVar("T")

_WORKING_BYTES = 8 << 20


def on_all_cores(reduce: Callable[[Rank], T], ranks: Sequence[Rank]) -> list[T]:
    # Once glibc has freed a block of this size, it stops giving smaller ones back to the kernel.
    # Faulting each rank's tables in anew would take as long as decoding them.
    np.empty(_WORKING_BYTES, np.uint8)
    return [reduce(rank) for rank in ranks]
