"""Adds up events by a key, into the rows of a table of costs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from rankscope.core.model.columns import sums
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope_profiler.summary.step_index import Batches

_COUNT, _TOTAL, _SELF, _GPU, _COUNT_IN_STEPS, _TOTAL_IN_STEPS, _GPU_IN_STEPS, _BATCHES = range(8)
_OF_CALLERS_TOO = [_COUNT, _TOTAL, _GPU, _COUNT_IN_STEPS, _TOTAL_IN_STEPS, _GPU_IN_STEPS]


@dataclass(frozen=True)
class Cost:
    name: str
    count: int
    total_ns: int
    self_ns: int
    """Without what it called."""
    gpu_ns: int
    """The device work that it launched, with that of what it called."""
    step_ns: int | None
    """Self time per sampled step, which leaves the start-up out."""
    step_total_ns: int | None
    step_gpu_ns: int | None
    step_count: float | None


class Tally:
    """Figures by name. Self time is also kept for each batch of steps, so that noise shows."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._figures: dict[str, Rows] = {}

    def add(
        self,
        keys: Rows,
        names_of: Callable[[int], Iterable[str]],
        times: Rows,
        self_times: Rows,
        *,
        total: Rows | None = None,
        gpu: Rows | None = None,
        counts: Rows | None = None,
    ) -> None:
        """`names_of` gives a key's name, then those of the callers whose totals include it."""
        distinct, which = np.unique(keys, return_inverse=True)
        which = np.where(self._batches.steps.keeps(times), which, UNKNOWN)
        size, width = len(distinct), len(self._batches.sizes)
        batch = self._batches.of(times)
        counts = np.ones(len(keys), np.int64) if counts is None else counts
        figures = np.zeros((size, _BATCHES + width), np.int64)
        figures[:, _SELF] = sums(which, self_times, size)
        in_steps = np.where(batch == UNKNOWN, UNKNOWN, which)
        for values, overall, per_step in (
            (counts, _COUNT, _COUNT_IN_STEPS),
            (self_times if total is None else total, _TOTAL, _TOTAL_IN_STEPS),
            (gpu, _GPU, _GPU_IN_STEPS),
        ):
            if values is not None and values.any():
                figures[:, overall] = sums(which, values, size)
                figures[:, per_step] = sums(in_steps, values, size)
        cells = np.where(in_steps == UNKNOWN, UNKNOWN, which * width + batch)
        figures[:, _BATCHES:] = sums(cells, self_times, size * width).reshape(size, width)
        for_callers = np.zeros_like(figures)
        for_callers[:, _OF_CALLERS_TOO] = figures[:, _OF_CALLERS_TOO]
        for index in np.flatnonzero(np.bincount(which + 1)[1:]).tolist():
            for depth, name in enumerate(dict.fromkeys(names_of(int(distinct[index])))):
                more = (for_callers if depth else figures)[index]
                self._figures[name] = self._figures.get(name, 0) + more

    def costs(self) -> list[Cost]:
        """The costliest first."""
        steps = int(self._batches.sizes.sum())
        rows = []
        for name, figures in self._figures.items():
            values = figures.tolist()
            overall = (values[_COUNT], values[_TOTAL], values[_SELF], values[_GPU])
            if not steps:
                rows.append(Cost(name, *overall, None, None, None, None))
                continue
            self_time, total, gpu = (
                sum(values[_BATCHES:]),
                values[_TOTAL_IN_STEPS],
                values[_GPU_IN_STEPS],
            )
            calls = round(values[_COUNT_IN_STEPS] / steps, 2)
            rows.append(
                Cost(name, *overall, self_time // steps, total // steps, gpu // steps, calls)
            )
        return sorted(
            rows, key=lambda row: (-(row.step_ns or 0), -row.self_ns, -row.total_ns, row.name)
        )

    def per_step(self) -> dict[str, tuple[float, Rows]]:
        """For each name, the calls in a step, and the self time of a step in each batch."""
        sizes = self._batches.sizes
        return {
            name: (figures[_COUNT_IN_STEPS] / sizes.sum(), figures[_BATCHES:] / sizes)
            for name, figures in self._figures.items()
            if len(sizes)
        }
