"""Compares two runs. The names of the fields are the keys of the JSON."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rankscope.core.errors import UsageError
from rankscope.core.model.run import Run
from rankscope.core.text import counted
from rankscope_profiler.diff.measures import SECTIONS, Measure, Measures, Side, has_steps, measure
from rankscope_profiler.summary.noise import Shift, compare_batches, compare_steps

Verdict = Literal["slower", "faster", "same", "untested"]

_LEAST_OF_A_STEP = 0.002
_LEAST_OF_ITSELF = 0.1  # of hundreds of rows, some pass any test by chance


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


@dataclass(frozen=True)
class Growth:
    before_bytes: int
    after_bytes: int


@dataclass(frozen=True)
class Comparison:
    """Rows are sorted by the size of the difference. None: one side has no data for it."""

    per_step: bool
    time: Change | None
    peak_memory: Growth | None
    phases: list[Change] | None
    operators: list[Change] | None
    modules: list[Change] | None
    kernels: list[Change] | None
    collectives: list[Change] | None
    notes: list[str]

    def regressions(self, percent: float) -> list[str]:
        """Which of "time" and "peak_memory" grew by more than that, noise apart."""
        time, memory, limit = self.time, self.peak_memory, 1 + percent / 100
        slower = time and time.verdict != "same" and time.after_ns > time.before_ns * limit
        larger = memory and memory.after_bytes > memory.before_bytes * limit
        return [name for name, grew in (("time", slower), ("peak_memory", larger)) if grew]


def compare(before_run: Run, after_run: Run, *, strict: bool = False) -> Comparison:
    """`strict` refuses steps against totals, lest a job that died at its start pass as faster."""
    stepped = has_steps(before_run), has_steps(after_run)
    per_step = all(stepped)
    if strict and any(stepped) and not per_step:
        raise UsageError(
            f"the run {'after' if stepped[0] else 'before'} has no finished step to compare"
        )
    before, after = measure(before_run, per_step), measure(after_run, per_step)
    time = memory = None
    if before.time is not None and after.time is not None:
        time = _change("step" if per_step else "input", compare_steps(before.time, after.time))
    if before.peak_bytes is not None and after.peak_bytes is not None:
        memory = Growth(before.peak_bytes, after.peak_bytes)
    if not time and not memory:
        raise UsageError("nothing to compare: the inputs do not both hold timings, or both memory")
    least = _LEAST_OF_A_STEP * (time.before_ns if time else 0)
    sections = {
        name: _changes(before.sections[name], after.sections[name], least, name == "phases")
        if name in before.sections and name in after.sections
        else None
        for name in ("phases", *SECTIONS)
    }
    notes = _notes(before, after, per_step) if time else []
    return Comparison(per_step, time, memory, notes=notes, **sections)


def _changes(before: Measures, after: Measures, least: float, are_phases: bool) -> list[Change]:
    changes = []
    names = before.keys() | after.keys()
    if are_phases and before.keys() != after.keys():
        # "Other" holds the phases that a side cannot tell.
        names = (before.keys() & after.keys()) - {"other"}
    for name in names:
        old, new = before.get(name) or _absent(before), after.get(name) or _absent(after)
        shift = (compare_steps if are_phases else compare_batches)(old.times, new.times)
        if shift.noise is not None:
            floor = max(least, 0 if are_phases else _LEAST_OF_ITSELF * shift.before)
            noise = floor if _follows_calls(shift, old.calls, new.calls) else shift.noise
            shift = shift._replace(noise=max(noise, floor))
        if shift.before or shift.after or (not are_phases and (old.calls or new.calls)):
            changes.append(_change(name, shift, old.calls, new.calls))
    return sorted(changes, key=lambda change: (-abs(change.difference), change.name))


def _follows_calls(shift: Shift, before: float, after: float) -> bool:
    """Counts have no noise, so a time that moves with a large change in them has really moved."""
    is_large = abs(after - before) >= max(1, before / 2)
    return is_large and (after > before) == (shift.after > shift.before)


def _absent(others: Measures) -> Measure:
    return Measure(0, np.zeros(len(next(iter(others.values())).times)))


def _change(name: str, shift: Shift, calls_before: float = 1, calls_after: float = 1) -> Change:
    verdict: Verdict = "untested" if shift.noise is None else "same"
    if shift.is_real:
        verdict = "slower" if shift.after > shift.before else "faster"
    noise = None if shift.noise is None else round(shift.noise)
    calls = (round(float(count), 2) for count in (calls_before, calls_after))
    return Change(name, round(shift.before), round(shift.after), noise, verdict, *calls)


def _notes(before: Side, after: Side, per_step: bool) -> list[str]:
    notes = []
    if not per_step:
        notes.append(
            "The inputs do not both have steps, so these are totals: they are only comparable if "
            "both hold the same work."
        )
    else:
        notes.append(f"From {counted(before.steps, 'step')} before and {after.steps:,} after.")
        if (before.sampled, after.sampled) != (
            before.steps,
            after.steps,
        ) and before.sampled * after.sampled:
            notes.append(
                "Operators, modules, kernels, forward and backward are from sampled steps: "
                f"{before.sampled:,} before and {after.sampled:,} after."
            )
        if abs(before.sampled / before.steps - after.sampled / after.steps) > 0.5:
            notes.append("One side recorded operators in far more of its steps, which slows them.")
    if before.ranks != after.ranks:
        notes.append(
            f"There were {counted(before.ranks, 'rank')} before and {after.ranks:,} after."
        )
    for side, other, when in ((before, after, "before"), (after, before, "after")):
        if only := [
            name for name in SECTIONS if name in side.sections.keys() - other.sections.keys()
        ]:
            notes.append(f"Only the run {when} has {' and '.join(only)}.")
    return notes
