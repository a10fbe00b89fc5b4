"""One side of a comparison: a run's figures per step, averaged over its ranks."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import Group
from rankscope.core.model.columns import lengths
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.collectives import op_name
from rankscope_profiler.summary.costs import host_tallies, kernel_tally
from rankscope_profiler.summary.memory import memory_figures
from rankscope_profiler.summary.step_index import Batches
from rankscope_profiler.summary.steps import PARTS, step_parts
from rankscope_profiler.summary.tally import Tally

SECTIONS = ("operators", "modules", "kernels", "collectives")


class Measure(NamedTuple):
    calls: float
    times: Rows
    """One for each step or batch of steps; a single one for the whole input."""


Measures = dict[str, Measure]


@dataclass
class Side:
    ranks: int
    steps: int = 0
    sampled: int = 0
    time: Rows | None = None
    peak_bytes: int | None = None
    sections: dict[str, Measures] = field(default_factory=dict)
    """Those of SECTIONS, and "phases", for which the input has data."""


def has_steps(run: Run) -> bool:
    return any(len(Activity(run, rank).steps) for rank in run)


def measure(run: Run, per_step: bool) -> Side:
    side = Side(len(run.ranks))
    times: list[Measures] = []
    sections: dict[str, list[Measures]] = defaultdict(list)
    for rank in run:
        activity = Activity(run, rank)
        if memory := memory_figures(rank):
            side.peak_bytes = max(side.peak_bytes or 0, memory.peak_allocated_bytes)
        steps = activity.steps
        if per_step and not len(steps):
            continue
        side.steps = max(side.steps, int(steps.steady.sum()))
        side.sampled = max(side.sampled, int(steps.sampled.sum()))
        total = steps.lengths[steps.steady] if per_step else _duration(activity)
        times += [{"": Measure(1, total)}] if total.any() else []
        for name, own in _sections(activity, per_step).items():
            sections[name] += [own] if own else []
    side.time = _averaged(times)[""].times if times else None
    side.sections = {name: _averaged(ranks) for name, ranks in sections.items() if ranks}
    return side


def _duration(activity: Activity) -> Rows:
    """From the first event to the last, which leaves out the start of the profiler."""
    rank = activity.rank
    tables = (activity.operators, activity.all_spans, rank.collectives, rank.steps, activity.work)
    timed = [(rows, lengths(rows) > 0) for rows in tables]
    first = min((int(rows["start"][own].min()) for rows, own in timed if own.any()), default=0)
    last = max((int(rows["end"][own].max()) for rows, own in timed if own.any()), default=0)
    return np.array([last - first])


def _sections(activity: Activity, per_step: bool) -> dict[str, Measures]:
    steps = activity.steps
    host = host_tallies(activity)
    # The kernels of a collective are known only for sampled steps, and then so is its time.
    timed = steps.sampled if activity.is_comm.any() else steps.steady
    timed = timed & steps.reached_by(activity.rank.collectives["issued"])
    tallies = {
        "operators": host.operators,
        "modules": host.modules,
        "kernels": kernel_tally(activity),
        "collectives": _collective_tally(activity, steps.batches(timed)),
    }
    if not per_step:
        return {
            name: {one.name: Measure(one.count, np.array([one.self_ns])) for one in tally.costs()}
            for name, tally in tallies.items()
        }
    sections = {
        name: {key: Measure(*figures) for key, figures in tally.per_step().items()}
        for name, tally in tallies.items()
    }
    parts = step_parts(activity)[steps.steady]
    # "Other" takes in forward and backward where those are not known.
    parts["other"][(parts["forward"] == UNKNOWN) & steps.sampled.any()] = UNKNOWN
    known = {name: parts[name][parts[name] != UNKNOWN] for name in PARTS}
    return sections | {"phases": {name: Measure(1, own) for name, own in known.items() if len(own)}}


def _collective_tally(activity: Activity, batches: Batches) -> Tally:
    run, rows = activity.run, activity.rank.collectives
    tally = Tally(batches)
    tally.add(
        rows["group"].astype(np.int64) << 8 | rows["op"],
        lambda key: [_collective_name(key & 255, run.groups[key >> 8])],
        np.where(rows["issued"] == UNKNOWN, rows["start"], rows["issued"]),
        lengths(rows),
    )
    return tally


def _collective_name(op: int, group: Group) -> str:
    # A group that a trace does not name is called after its stream, which differs between runs.
    return op_name(op) if group.members_inferred else f"{op_name(op)} in {group.label}"


def _averaged(ranks: list[Measures]) -> Measures:
    """Ranks move in step, so they are one sample and not many. One that died early has fewer."""
    averaged = {}
    for name in dict.fromkeys(name for own in ranks for name in own):
        found = [own[name] for own in ranks if name in own]
        longest = max(len(one.times) for one in found)
        sums, counts = np.zeros(longest), np.zeros(longest)
        for one in found:
            sums[: len(one.times)] += one.times
            counts[: len(one.times)] += 1
        calls = sum(one.calls for one in found) / len(ranks)
        averaged[name] = Measure(calls, sums / counts * len(found) / len(ranks))
    return averaged
