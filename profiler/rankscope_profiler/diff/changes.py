"""The rows of a comparison, and the bar that each must pass to count as a change."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from rankscope_profiler.diff.measures import Measure, Measures
from rankscope_profiler.summary.noise import Shift, compare_batches, compare_steps

Verdict = Literal["slower", "faster", "same", "untested"]

# Of hundreds of rows, some pass any test by chance, so a row must also be large enough to matter.
_LEAST_OF_A_STEP = 0.01
_LEAST_OF_ITSELF = 0.1
_STANDARD_ERRORS = 3.5


@dataclass(frozen=True)
class Change:
    name: str
    before_ns: int
    after_ns: int
    noise_ns: int | None
    verdict: Verdict
    """"untested": there are too few steps to tell a change from noise."""
    calls_before: float
    calls_after: float

    @property
    def difference(self) -> int:
        return self.after_ns - self.before_ns

    @property
    def is_clear(self) -> bool:
        return self.verdict in ("slower", "faster")


class _Bar(NamedTuple):
    least_ns: float
    drift: float
    """The share by which the machine alone may have moved every row."""

    @staticmethod
    def of(time: Change | None) -> "_Bar":
        if time is None:
            return _Bar(0, 0)
        return _Bar(
            _LEAST_OF_A_STEP * time.before_ns, (time.noise_ns or 0) / max(time.before_ns, 1)
        )

    def raised(self, shift: Shift, least_share: float) -> Shift:
        if shift.noise is None:
            return shift
        noise = max(shift.noise, least_share * shift.before) + self.drift * shift.before
        return shift._replace(noise=max(noise, self.least_ns))


def row_changes(before: Measures, after: Measures, time: Change | None) -> list[Change]:
    """The largest difference first."""
    bar, changes = _Bar.of(time), []
    for name in before.keys() | after.keys():
        old, new = before.get(name) or _absent(before), after.get(name) or _absent(after)
        shift = compare_batches(old.times, new.times)
        if shift.noise is not None:
            chance = _STANDARD_ERRORS * math.hypot(old.error, new.error)
            follows_calls = _follows_calls(shift, old.calls, new.calls)
            shift = shift._replace(noise=0 if follows_calls else max(shift.noise, chance))
        if shift.before or shift.after or old.calls or new.calls:
            changes.append(
                change_of(name, bar.raised(shift, _LEAST_OF_ITSELF), old.calls, new.calls)
            )
    return by_size(changes)


def part_changes(before: Measures, after: Measures, time: Change) -> list[Change]:
    """On each side, the parts add up to the step. "other" holds what either side cannot tell."""
    names = [name for name in before if name in after]
    shifts = {name: compare_steps(before[name].times, after[name].times) for name in names}
    sums = np.array([(shift.before, shift.after) for shift in shifts.values()]).sum(axis=0)
    steps = np.array([time.before_ns, time.after_ns])
    if before.keys() != after.keys():
        rest = np.maximum(steps - sums + shifts["other"][:2], 0)
        sums += rest - shifts["other"][:2]
        shifts["other"] = Shift(rest[0], rest[1], time.noise_ns)
    # Each part's typical time is from other steps, so they miss the typical step by a little.
    scales = steps / np.maximum(sums, 1)
    bar, changes = _Bar.of(time), []
    for name, shift in shifts.items():
        scaled = Shift(shift.before * scales[0], shift.after * scales[1], shift.noise)
        change = change_of(name, bar.raised(scaled, _LEAST_OF_ITSELF / 2))
        if change.is_clear and not bar.raised(shift, _LEAST_OF_ITSELF / 2).is_real:
            change = replace(change, verdict="same")
        if change.before_ns or change.after_ns:
            changes.append(change)
    return by_size(changes)


def change_of(name: str, shift: Shift, calls_before: float = 1, calls_after: float = 1) -> Change:
    verdict: Verdict = "untested" if shift.noise is None else "same"
    if shift.is_real:
        verdict = "slower" if shift.after > shift.before else "faster"
    noise = None if shift.noise is None else round(shift.noise)
    calls = (round(float(count), 2) for count in (calls_before, calls_after))
    return Change(name, round(shift.before), round(shift.after), noise, verdict, *calls)


def by_size(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: (-abs(change.difference), change.name))


def _follows_calls(shift: Shift, before: float, after: float) -> bool:
    """Counts have no noise, so a time that moves with a large change in them has really moved."""
    is_large = abs(after - before) >= max(1, before / 2)
    return is_large and (after > before) == (shift.after > shift.before)


def _absent(others: Measures) -> Measure:
    return Measure(0, np.zeros(len(next(iter(others.values())).times)))
