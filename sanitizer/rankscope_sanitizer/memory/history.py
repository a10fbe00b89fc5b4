"""A rank's samples over the whole run, as series in which to look for growth."""

from collections.abc import Iterator

import numpy as np

from rankscope.core.model.run import Rank
from rankscope.core.model.tables import Rows, Table
from rankscope_sanitizer.memory.growth import Floats, Growth, kept_gain, steady_growth
from rankscope_sanitizer.memory.tables import USAGE, WORKER_USAGE


class History:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        rows = rank.table(USAGE)
        self.has_steps = bool((rows["turn"] > 0).any())
        self.rows = self._in_order(rows)

    @property
    def unit(self) -> str:
        return "step" if self.has_steps else "collective"

    def growth(self, column: str, least: float) -> Growth | None:
        rows = self.rows[self.rows[column] >= 0]
        return steady_growth(rows["turn"].astype(float), rows[column].astype(float), least)

    def gain(self, column: str, during: Growth) -> float:
        return kept_gain(self.rows["turn"], self.rows[column], during)

    def knows(self, column: str) -> bool:
        return bool((self.rows[column] >= 0).any())

    def tracks(self, table: Table, key: str) -> Iterator[tuple[int, Floats, Floats]]:
        """Each track's key, turns and amounts."""
        for track in self._series(table, key):
            yield int(track[key][0]), track["turn"].astype(float), track["amount"].astype(float)

    def loaders(self) -> list[Rows]:
        """The WORKER_USAGE of each DataLoader."""
        return list(self._series(WORKER_USAGE, "stack"))

    def growing(self, table: Table, key: str, least: float = 1) -> dict[int, Growth]:
        tracks = self.tracks(table, key) if len(self.rows) > 1 else ()
        growths = {key: steady_growth(turns, amounts, least) for key, turns, amounts in tracks}
        return {key: growth for key, growth in growths.items() if growth}

    def drain_per_turn(self, table: Table) -> float:
        """By how much the stacks that shrink steadily shrink together."""
        falls = [
            steady_growth(turns, -amounts) for _, turns, amounts in self.tracks(table, "stack")
        ]
        return sum(fall.per_turn for fall in falls if fall)

    def step_at(self, turn: int) -> int | None:
        if not self.has_steps:
            return None
        # From the next sample: a job that resumes sets its step number at its first step.
        row = self.rows[min(int(np.searchsorted(self.rows["turn"], turn)), len(self.rows) - 1)]
        return max(0, int(row["step"] - row["turn"]) + turn)

    def time_at(self, turn: int) -> int:
        start = int(self.rows["time"][0])
        return start + int(np.interp(turn, self.rows["turn"], self.rows["time"] - start))

    def turn_ns(self) -> float:
        """How long a turn has lately taken. A median, so that one checkpoint does not count."""
        rows = self.rows[-32:]
        return max(float(np.median(np.diff(rows["time"]) / np.diff(rows["turn"]))), 1)

    def latest(self, column: str) -> int:
        return int(self.rows[column][-1])

    def _series(self, table: Table, key: str) -> Iterator[Rows]:
        rows = self.rank.table(table, keep=False)
        rows = rows[np.argsort(rows[key], kind="stable")]
        for series in np.split(rows, np.flatnonzero(np.diff(rows[key])) + 1):
            if len(series := self._in_order(series)):
                yield series

    def _in_order(self, rows: Rows) -> Rows:
        rows = rows[rows["turn"] > 0 if self.has_steps else rows["turn"] < 0]
        return rows[np.unique(rows["turn"], return_index=True)[1]]
