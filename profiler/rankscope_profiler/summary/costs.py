"""The top operators, modules, Python lines and kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.columns import lengths, sums
from rankscope.core.model.frames import user_frame
from rankscope.core.model.kernel_names import readable
from rankscope.core.model.run import Run
from rankscope.core.model.tables import SAMPLE_PERIOD_NS, UNKNOWN, Rows, SpanKind
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.nesting import CallTree, call_trees
from rankscope_profiler.summary.step_index import Batches
from rankscope_profiler.summary.tally import Tally

_ENGINE = "autograd::engine::evaluate_function: "
_DEEPEST_MODULE = 64


class HostTallies(NamedTuple):
    operators: Tally
    modules: Tally
    """Like `lines`, it holds the time of the operators that ran there, and counts the outermost."""
    lines: Tally


def host_tallies(activity: Activity, batches: Batches | None = None) -> HostTallies:
    run, operators = activity.run, activity.operators
    batches = batches or activity.steps.batches(activity.steps.sampled)
    tallies = HostTallies(Tally(batches), Tally(batches), Tally(batches))
    order = np.argsort(activity.work["launch"], kind="stable")
    launches, device_times = activity.work["launch"][order], lengths(activity.work)[order]
    forward = _ForwardOperators(operators)
    places = (
        (tallies.modules, "module", functools.partial(_module_and_parents, run)),
        (tallies.lines, "stack", _line_names(run)),
    )
    for tree in call_trees(operators):
        rows, own = tree.rows, tree.self_times()
        gpu = _launched_time(tree, launches, device_times)
        outermost = tree.is_outermost(rows["name"].copy())
        tallies.operators.add(
            rows["name"],
            lambda name: [run.strings[name].replace(_ENGINE, "autograd: ") or "(unknown)"],
            rows["start"],
            own,
            total=lengths(rows) * outermost,
            gpu=tree.with_descendants(gpu) * outermost,
        )
        for tally, column, names_of in places:
            if (keys := forward.filled_in(rows, column)).any():
                keys, is_root = tree.inherited(keys), tree.parents == UNKNOWN
                tally.add(keys, names_of, rows["start"], own, gpu=gpu, counts=is_root)
    return tallies


def kernel_tally(activity: Activity, batches: Batches | None = None) -> Tally:
    """Copies and memsets too. Each counts in the step that launched it."""
    tally = Tally(batches or activity.steps.batches(activity.steps.sampled))
    work, strings = activity.work, activity.run.strings
    times = lengths(work)
    tally.add(
        work["name"], lambda name: [readable(strings[name])], activity.launched, times, gpu=times
    )
    return tally


def sample_tally(activity: Activity) -> Tally:
    """Lines by the stack samples of the main thread, which also see time outside operators."""
    rows = activity.rank.table(tables.SAMPLES, keep=False)
    steps = activity.steps
    tally = Tally(steps.batches(steps.steady & steps.reached_by(rows["start"])))
    rows = rows.compress(rows["thread"] == activity.main_thread)
    counts = rows["count"]
    middles = rows["start"] + lengths(rows) // 2
    tally.add(
        rows["stack"], _line_names(activity.run), middles, counts * SAMPLE_PERIOD_NS, counts=counts
    )
    return tally


def _launched_time(tree: CallTree, launches: Rows, device_times: Rows) -> Rows:
    """`launches` is sorted."""
    low, high = int(tree.indexes.min()), int(tree.indexes.max()) + 1
    inside = slice(*np.searchsorted(launches, [low, high]))
    found: Rows = sums(launches[inside] - low, device_times[inside], high - low)[tree.indexes - low]
    return found


class _ForwardOperators:
    """Lends a backward node the module and the line of the operator that made it."""

    def __init__(self, operators: Rows) -> None:
        has_place = (operators["module"] != 0) | (operators["stack"] != 0)
        is_forward = (operators["kind"] == SpanKind.OPERATOR) & (operators["correlation"] >= 0)
        rows = np.flatnonzero(has_place & is_forward)
        self._rows = rows[np.argsort(operators["correlation"][rows], kind="stable")]
        self._numbers = operators["correlation"][self._rows]
        self._operators = operators

    def filled_in(self, rows: Rows, column: str) -> Rows:
        values: Rows = rows[column].copy()
        nodes = np.flatnonzero((rows["kind"] == SpanKind.BACKWARD) & (values == 0))
        if len(self._rows):
            # Operators share a number until one of them makes a node, so the last one made it.
            last = np.searchsorted(self._numbers, rows["correlation"][nodes], side="right") - 1
            found = self._numbers[last] == rows["correlation"][nodes]
            values[nodes[found]] = self._operators[column][self._rows[last[found]]]
        return values


def _module_and_parents(run: Run, name: int) -> Iterator[str]:
    path = run.strings[name]
    for _ in range(_DEEPEST_MODULE):
        if path:
            yield path
        path = path.rpartition(".")[0]


def _line_names(run: Run) -> Callable[[int], list[str]]:
    @functools.cache
    def names_of(index: int) -> list[str]:
        stack = run.stacks[index]
        innermost = user_frame(stack)
        callers = [str(frame) for frame in stack if frame.is_user_code]
        return [str(innermost), *callers] if innermost else []

    return names_of
