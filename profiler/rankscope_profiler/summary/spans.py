"""The user's spans and `record_function` scopes, nested, with their host and device time."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from rankscope.core.model.columns import grouped, lengths, remap, rows_by_key, sums
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, Rows, SpanKind
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.nesting import parents_of
from rankscope_profiler.summary.span_device_times import device_times
from rankscope_profiler.summary.tally import Tally
from rankscope_profiler.summary.trees import in_tree_order

_MOST_NUMBERED = 64
_DEEPEST = 32
_NUMBER = re.compile(r"\d+")

Path = tuple[str, ...]


@dataclass(frozen=True)
class SpanCost:
    """A row of a tree. The rows after it that lie deeper are the spans within it."""

    name: str
    depth: int
    count: int
    total_ns: int
    self_ns: int
    """Without the spans within it."""
    step_ns: int | None
    """Total host time per step."""
    gpu_ns: int | None
    """The device's time for what it launched, over the calls in which that was measured."""
    gpu_step_ns: int | None
    """The mean of those calls, times the calls in a step."""


@dataclass(frozen=True)
class NestedSpans:
    rows: Rows
    paths: list[Path]
    path_of: Rows
    """For each row, an index of `paths`."""
    self_times: Rows
    device_times: Rows
    """UNKNOWN where it was not measured."""


def span_costs(activity: Activity) -> list[SpanCost]:
    spans, steps = nested_spans(activity), int(activity.steps_with_spans.sum())
    times, is_measured = lengths(spans.rows), spans.device_times != UNKNOWN
    positions = activity.steps.position_of(spans.rows["start"])
    in_step = np.append(activity.steps_with_spans, False)[positions]
    rows_of = {spans.paths[index]: rows for index, rows in rows_by_key(spans.path_of)}
    costs = []
    for path in in_tree_order({path: times[rows].sum() for path, rows in rows_of.items()}):
        rows = rows_of[path]
        counted, measured = rows[in_step[rows]], rows[is_measured[rows]]
        on_device = spans.device_times[measured[in_step[measured]]]
        gpu_step_ns = int(on_device.mean() * len(counted) / steps) if len(on_device) else 0
        costs.append(
            SpanCost(
                name=path[-1],
                depth=len(path) - 1,
                count=len(rows),
                total_ns=int(times[rows].sum()),
                self_ns=int(spans.self_times[rows].sum()),
                step_ns=int(times[counted].sum()) // steps if steps else None,
                gpu_ns=int(spans.device_times[measured].sum()) or None,
                gpu_step_ns=gpu_step_ns or None,
            )
        )
    return costs


def span_tallies(activity: Activity) -> tuple[Tally, Tally]:
    """The total time of each span on the host and on the device, by names such as `a > b`."""
    spans, steps = nested_spans(activity), activity.steps
    host = Tally(steps.batches(activity.steps_with_spans))
    measured = steps.position_of(spans.rows["start"][spans.device_times != UNKNOWN])
    device = Tally(
        steps.batches(np.isin(np.arange(len(steps)), measured) & activity.steps_with_spans)
    )
    for tally, times in ((host, lengths(spans.rows)), (device, spans.device_times)):
        known = times > 0
        starts = spans.rows["start"][known]
        tally.add(
            spans.path_of[known], lambda path: [" > ".join(spans.paths[path])], starts, times[known]
        )
    return host, device


def nested_spans(activity: Activity) -> NestedSpans:
    rows = activity.all_spans
    rows = rows.compress((rows["kind"] == SpanKind.USER) & (lengths(rows) > 0))
    rows = rows.compress(activity.steps.keeps(rows["start"]))
    rows = rows[np.lexsort((-rows["end"], rows["start"], rows["thread"]))]
    parents = np.full(len(rows), UNKNOWN)
    for indexes in grouped(rows["thread"]):
        within = parents_of(rows["end"][indexes])
        parents[indexes] = np.where(within == UNKNOWN, UNKNOWN, indexes[within])
    paths, path_of = _paths(activity.run, rows["name"], parents)
    self_times = np.maximum(lengths(rows) - sums(parents, lengths(rows), len(rows)), 0)
    return NestedSpans(rows, paths, path_of, self_times, device_times(activity, rows))


def _paths(run: Run, names: Rows, parents: Rows) -> tuple[list[Path], Rows]:
    """A level at a time. Spans that lie too deep are added to the deepest level."""
    labels = _labels(run, names)
    texts = sorted(set(labels.values()))
    number_of = {text: number for number, text in enumerate(texts)}
    numbers = remap(names, lambda name: number_of[labels[name]])
    index_of: dict[Path, int] = {}
    paths: list[Path] = []

    def extended(key: int) -> int:
        parent, number = divmod(key, len(texts))
        path = (*(paths[parent - 1][: _DEEPEST - 1] if parent else ()), texts[number])
        if path not in index_of:
            index_of[path] = len(paths)
            paths.append(path)
        return index_of[path]

    path_of = np.full(len(names) + 1, UNKNOWN)
    level = parents == UNKNOWN
    while level.any():
        keys = (path_of[parents[level]] + 1) * len(texts) + numbers[level]
        path_of[:-1][level] = remap(keys, extended)
        level = np.append(level, False)[parents]
    return paths, path_of[:-1]


def _labels(run: Run, names: Rows) -> dict[int, str]:
    """Names that count up without end, such as "request 1234", share the label "request #"."""
    texts = {name: run.strings[name] or "(unknown)" for name in np.unique(names).tolist()}
    patterns = {name: _NUMBER.sub("#", text) for name, text in texts.items()}
    variants = Counter(patterns.values())
    for name, pattern in patterns.items():
        if variants[pattern] > _MOST_NUMBERED:
            texts[name] = pattern
    return texts
