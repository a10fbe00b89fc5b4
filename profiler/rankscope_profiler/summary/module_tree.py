"""The operators' time as a tree: from a module to its operators to their lines."""

import enum
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rankscope.core.model.columns import grouped
from rankscope.core.model.frames import Stack, line_of
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.costs import (
    ForwardOperators,
    operator_name,
    trees_with_device_times,
)
from rankscope_profiler.summary.trees import in_tree_order

NO_MODULE = "(outside modules)"
_DEEPEST_MODULE = 64


class Level(enum.Enum):
    MODULE = "module"
    OPERATOR = "operator"
    LINE = "line"


@dataclass(frozen=True)
class ProfileRow:
    """Times are means per sampled step, or totals if there is no such step."""

    level: Level
    name: str
    """For a module, the last part of its path. Equal layers share the row `*`."""
    depth: int
    calls: float
    """Of the operators at or below this row that Python or the autograd engine called."""
    host_ns: int
    gpu_ns: int
    layers: int
    """How many modules the row stands for."""
    stack: Stack
    """For a line."""


_Path = tuple[tuple[Level, str], ...]


def module_tree(activity: Activity) -> list[ProfileRow]:
    """An operator includes those that it called, so each level adds up to the one above."""
    run, figures = activity.run, _by_place(activity)
    modules = {run.strings[module] for module, _, _ in figures}
    folded = equal_layers(modules)
    layers = Counter(folded.values())
    totals: dict[_Path, Rows] = {}
    stacks: dict[_Path, Stack] = {}
    for (module, name, stack), values in figures.items():
        names = folded[run.strings[module]].split(".") if module else [NO_MODULE]
        path: _Path = tuple((Level.MODULE, part) for part in names[:_DEEPEST_MODULE])
        path += ((Level.OPERATOR, operator_name(run, name)),)
        if line := line_of(run.stacks[stack]):
            path += ((Level.LINE, str(line)),)
            stacks.setdefault(path, run.stacks[stack])
        for depth in range(1, len(path) + 1):
            totals[path[:depth]] = totals.get(path[:depth], 0) + np.array(values)
    steps, rows = max(int(activity.steps.sampled.sum()), 1), []
    for path in in_tree_order({path: int(values[1:].sum()) for path, values in totals.items()}):
        calls, host, gpu = totals[path].tolist()
        count = layers.get(".".join(name for _, name in path), 1)
        per_step = (calls / steps, host // steps, gpu // steps)
        rows.append(ProfileRow(*path[-1], len(path) - 1, *per_step, count, stacks.get(path, ())))
    return rows


def equal_layers(modules: Iterable[str]) -> dict[str, str]:
    """From each path and its parents to a path such as `Net.layers.*.mlp`.

    Numbered siblings are equal if the same modules ran inside them. Those with none inside may be
    a Linear and a ReLU, so they stay apart.
    """
    inside: dict[str, set[str]] = defaultdict(set)
    for module in modules:
        parts = module.split(".", _DEEPEST_MODULE)
        inside[module] |= set()
        for depth in range(1, len(parts)):
            inside[".".join(parts[:depth])].add(".".join(parts[depth:]))
    siblings: dict[str, Counter[frozenset[str]]] = defaultdict(Counter)
    for path, children in inside.items():
        parent, _, name = path.rpartition(".")
        if name.isdecimal() and children:
            siblings[parent][frozenset(children)] += 1
    folded: dict[str, str] = {}
    for path in sorted(inside, key=len):
        parent, dot, name = path.rpartition(".")
        for commonest, count in siblings[parent].most_common(1):
            if count > 1 and name.isdecimal() and commonest == inside[path]:
                name = "*"
        folded[path] = folded.get(parent, parent) + dot + name
    return folded


def _by_place(activity: Activity) -> dict[tuple[int, int, int], tuple[int, int, int]]:
    """From the module, name and stack of outermost operators to their calls, host and GPU time."""
    steps, forward = activity.steps, ForwardOperators(activity.operators)
    figures: dict[tuple[int, int, int], tuple[int, int, int]] = {}
    for tree, gpu in trees_with_device_times(activity):
        rows, is_root = tree.rows, tree.parents == UNKNOWN
        modules = tree.inherited(forward.filled_in(rows, "module"))
        stacks = tree.inherited(forward.filled_in(rows, "stack"))
        names = tree.inherited(np.where(is_root, rows["name"], 0))
        is_counted = steps.keeps(rows["start"])
        if steps.sampled.any():
            is_counted = np.append(steps.sampled, False)[steps.position_of(rows["start"])]
        counted, self_times = np.flatnonzero(is_counted), tree.self_times()
        for alike in grouped(modules[counted], names[counted], stacks[counted]):
            calls = counted[alike]
            key = (int(modules[calls[0]]), int(names[calls[0]]), int(stacks[calls[0]]))
            count, host, device = figures.get(key, (0, 0, 0))
            figures[key] = (
                count + int(is_root[calls].sum()),
                host + int(self_times[calls].sum()),
                device + int(gpu[calls].sum()),
            )
    return figures
