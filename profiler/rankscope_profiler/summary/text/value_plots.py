"""The loss of each rank, and one rank's other values, as a line of bars each."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from rankscope.core.text import name_ranks
from rankscope_profiler.summary.overview import RankSummary, Summary
from rankscope_profiler.summary.text.page import Page
from rankscope_profiler.summary.value_trends import ValueTrend

_BARS = "▁▂▃▄▅▆▇█"
_NOT_FINITE = "!"
_MOST_RANKS = 8


def draw_values(page: Page, summary: Summary, shown: RankSummary) -> None:
    losses = {
        rank.rank: trend
        for rank in summary.ranks
        for trend in rank.values or ()
        if trend.name == "loss"
    }
    others = [trend for trend in shown.values or () if trend.name != "loss"]
    if not losses and not others:
        return
    # Of many ranks, those with the highest loss are of most interest.
    ranks = sorted(losses, key=lambda rank: -_or_infinity(losses[rank].highest))
    drawn = sorted(ranks[:_MOST_RANKS])
    first = others[0] if others else losses[drawn[0]]
    remark = f"steps {first.first_step}-{first.last_step}"
    if ranks[_MOST_RANKS:]:
        remark += f"; the loss of {name_ranks(ranks[_MOST_RANKS:])} left out"
    all_losses = [point for rank in drawn for point in losses[rank].points]
    rows = [_row(rank, losses[rank], all_losses) for rank in drawn]
    rows += [_row(shown.rank, trend, trend.points) for trend in others]
    page.heading("Values", remark)
    page.table(("", "rank", "first", "last", "highest", "at step", ""), rows, fit=_merged)


def _row(rank: int, trend: ValueTrend, scale: Sequence[float | None]) -> tuple[str, ...]:
    numbers = (_number(value) for value in (trend.first, trend.last, trend.highest))
    return trend.name, str(rank), *numbers, str(trend.highest_step), _bars(trend.points, scale)


def _bars(points: Sequence[float | None], scale: Sequence[float | None]) -> str:
    """On a logarithmic scale if the values span more than a factor of ten."""
    finite = [value for value in scale if value is not None]
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    height: Callable[[float], float] = math.log if 0 < 10 * low < high else float
    span = height(high) - height(low) or 1.0
    return "".join(
        _NOT_FINITE
        if value is None
        else _BARS[round((height(value) - height(low)) / span * (len(_BARS) - 1))]
        for value in points
    )


def _merged(bars: str, room: int) -> str:
    """Neighbours give way to the highest of them, so that a spike shows at any width."""
    count = min(room, len(bars))
    bounds = [position * len(bars) // count for position in range(count)]
    stretches = (bars[start:end] for start, end in pairwise([*bounds, len(bars)]))
    return "".join(max(stretch, key=(_BARS + _NOT_FINITE).index) for stretch in stretches)


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.3g}"


def _or_infinity(value: float | None) -> float:
    return math.inf if value is None else value
