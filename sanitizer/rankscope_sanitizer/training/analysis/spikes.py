"""The steps at which the loss or the gradient jumps, and the ranks on which that begins."""

import functools
from typing import NamedTuple

import numpy as np

from rankscope.core.model.finding import ranks_of
from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope_sanitizer.training.analysis.history import History, final_stretch, has, histories
from rankscope_sanitizer.training.analysis.jumps import AFTERMATH, Rises
from rankscope_sanitizer.training.records import StepFlag

LEAST_RISE = {"loss": 0.5, "gradient": 4.0, "local_gradient": 4.0}
_MOST_SPIKES = 3
_BATCHES_COMPARED = 64


class RankSeries:
    def __init__(self, history: History) -> None:
        self.history = history
        self.rises = functools.cache(self._rises)

    def _rises(self, column: str) -> Rises:
        steps = self.history.steps
        is_known = has(steps, StepFlag.HAS_LOSS) if column == "loss" else steps[column] != -1
        return Rises(steps["step"], np.where(is_known, steps[column], np.nan), steps["batch_size"])

    def jump_steps(self) -> set[int]:
        steps = self.history.steps
        positions = {
            position
            for column in ("loss", "gradient")
            for position in self.rises(column).candidates(LEAST_RISE[column])
            if self.jumped(column, position)
        }
        # Under a GradScaler a few steps may overflow, so only a loss that stays so counts.
        not_finite = final_stretch(~np.isfinite(steps["loss"]))
        if 0 < not_finite < len(steps) - 1:
            positions.add(not_finite)
        return {int(steps["step"][position]) for position in positions}

    def jumped(self, column: str, position: int) -> bool:
        if column == "loss" and not np.isfinite(self.history.steps["loss"][position]):
            return True
        is_expected = self.batch_ratio(position) is not None
        return self.rises(column).is_jump(position, LEAST_RISE[column], is_expected=is_expected)

    def batch_ratio(self, position: int) -> float | None:
        """The size of the batch's values over the usual one, if it is far outside their range."""
        sizes = self.history.steps["batch_rms"].astype(np.float64)
        earlier = sizes[max(position - _BATCHES_COMPARED, 0) : position]
        earlier = earlier[(earlier >= 0) & np.isfinite(earlier)]
        if sizes[position] == -1 or len(earlier) < 4:
            return None
        low, usual, high = np.quantile(earlier, [0.15, 0.5, 0.85])
        if not usual or abs(sizes[position] - usual) <= max(6 * (high - low), 0.3 * usual):
            return None
        return float(sizes[position] / usual)


class Seen(NamedTuple):
    """One rank at the step of a spike."""

    series: RankSeries
    position: int

    @property
    def row(self) -> Rows:
        row: Rows = self.series.history.steps[self.position]
        return row

    def jumped(self, column: str) -> bool:
        return self.series.jumped(column, self.position)

    def rise(self, column: str) -> float:
        if not np.isfinite(self.row[column]):
            return np.inf
        return float(np.nan_to_num(self.series.rises(column).rises[self.position]))

    def usual(self, column: str) -> float:
        return float(self.series.rises(column).usual[self.position])

    @property
    def batch_ratio(self) -> float | None:
        return self.series.batch_ratio(self.position)

    @property
    def has_altered_weights(self) -> bool:
        """Something changed them since the last update, for the first time in the record."""
        steps = self.series.history.steps[: self.position + 1]
        is_known = (np.diff(steps["step"]) == 1) & (steps["before"][1:] != 0)
        is_altered = is_known & (steps["before"][1:] != steps["after"][:-1])
        return len(steps) > 2 and bool(is_altered[-1] and not is_altered[:-1].any())


class Spike(NamedTuple):
    step: int
    ranks: dict[int, Seen]
    origins: tuple[int, ...]
    is_certain: bool
    """Otherwise the origins are only suspects."""
    later_steps: tuple[int, ...] = ()
    """Of the spikes that get no finding of their own."""


def find_spikes(run: Run) -> list[Spike]:
    series = {rank: RankSeries(history) for rank, history in run.once(histories).items()}
    onsets: list[int] = []
    previous = None
    for step in sorted({step for of_rank in series.values() for step in of_rank.jump_steps()}):
        if previous is None or step - previous > AFTERMATH:
            onsets.append(step)
        previous = step
    spikes: list[Spike] = []
    for step in onsets:
        spike = _spike_at(run, series, step)
        # Spikes that begin on the same ranks are taken to have one cause.
        alike = [index for index, earlier in enumerate(spikes) if earlier.origins == spike.origins]
        if alike or len(spikes) == _MOST_SPIKES:
            index = alike[0] if alike else -1
            spikes[index] = spikes[index]._replace(later_steps=(*spikes[index].later_steps, step))
        else:
            spikes.append(spike)
    return spikes


def _spike_at(run: Run, series: dict[int, RankSeries], step: int) -> Spike:
    ranks = {}
    for rank, of_rank in series.items():
        if (position := of_rank.history.position_of(step)) is not None:
            ranks[rank] = Seen(of_rank, position)
    sees_all = len(ranks) >= (run.world_size or 0)
    origins, is_certain = _origins(ranks, sees_all)
    return Spike(step, ranks, ranks_of(origins), is_certain)


def _origins(ranks: dict[int, Seen], sees_all: bool) -> tuple[list[int], bool]:
    """A reduced gradient is the same everywhere, so only what is a rank's own can convict it."""
    reads_data = {
        rank: seen
        for rank, seen in ranks.items()
        if not seen.row["flags"] & StepFlag.BATCH_IS_ACTIVATION
    }
    if odd_batch := [rank for rank, seen in reads_data.items() if seen.batch_ratio is not None]:
        return odd_batch, True
    altered = [rank for rank, seen in ranks.items() if seen.has_altered_weights]
    if 0 < len(altered) < len(ranks) and all(ranks[rank].jumped("loss") for rank in altered):
        return altered, True
    if len(ranks) == 1 and sees_all:
        return list(ranks), True
    # Ranks that compute one forward pass together pass a jump on to each other.
    is_alone = len(reads_data) == len(ranks) and not any(
        seen.row["flags"] & StepFlag.EXCHANGED for seen in ranks.values()
    )
    for column in ("loss", "local_gradient"):
        highest = max(
            (seen.rise(column) for seen in ranks.values() if seen.jumped(column)), default=0
        )
        if not highest:
            continue
        origins = [
            rank
            for rank, seen in ranks.items()
            if seen.rise(column) >= highest / 5 or seen.jumped(column)
        ]
        if len(origins) < len(ranks):
            return origins, is_alone
        # Everywhere at once, it comes from what the ranks share. A shard is one rank's own.
        return origins, sees_all and (_are_replicas(ranks) or all(map(rate_rose, ranks.values())))
    return list(ranks), False


def _are_replicas(ranks: dict[int, Seen]) -> bool:
    return len({int(seen.row["before"]) for seen in ranks.values()}) == 1


def rate_rose(seen: Seen) -> bool:
    """In one of the few steps before."""
    rates = seen.series.history.steps["rate"][max(seen.position - 4, 0) : seen.position]
    return bool(len(rates) and rates[-1] > 2 * rates[0] > 0)
