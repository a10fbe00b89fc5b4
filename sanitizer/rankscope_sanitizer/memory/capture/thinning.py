"""Fits samples of a run of any length into a fixed number of slots."""

_RECENCY = 0.75
"""Gaps widen with this power of their age, so that growth which began late is still seen."""


class Thinning:
    """A new sample overwrites one old one, so the slots are valid whenever the process dies."""

    def __init__(self, slots: int) -> None:
        self._count = slots
        self._free: list[int] = []
        self._used: list[tuple[int, int]] = []

    def place(self, turn: int) -> int:
        """The slot for the sample of this turn. Turns only increase."""
        if len(self._used) == self._count:
            self._thin_out(turn)
        slot = self._free.pop() if self._free else len(self._used)
        self._used.append((turn, slot))
        return slot

    def _thin_out(self, now: int) -> None:
        used = self._used

        def loss(index: int) -> float:
            age: float = (now - used[index][0] + 1) ** _RECENCY
            return (used[index + 1][0] - used[index - 1][0]) / age

        dropped: set[int] = set()
        for index in sorted(range(1, len(used) - 1), key=loss)[: len(used) // 4 + 1]:
            if index - 1 not in dropped and index + 1 not in dropped:
                dropped.add(index)
        self._free = [used[index][1] for index in dropped]
        self._used = [sample for index, sample in enumerate(used) if index not in dropped]
