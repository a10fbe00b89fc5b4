"""Gives each moment of a rank's host to one phase of the step."""

import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rankscope.core.model.columns import named, of_kind
from rankscope.core.model.tables import SpanKind
from rankscope.core.timing.intervals import Intervals

if TYPE_CHECKING:
    from rankscope_profiler.summary.activity import Activity

_SPAN_NAMES = {
    "data": re.compile(
        r"\W*((load|get|next)[ _]?(data|batch)|data([ _]?load(er|ing)?)?)\W*$", re.I
    ),
    "forward": re.compile(r"\W*(forward|fwd)([ _]pass)?\W*$", re.I),
    "backward": re.compile(r"\W*(backward|bwd)([ _]pass)?\W*$", re.I),
    "optimizer": re.compile(r"\W*optim(izer)?([ _.]step)?\W*$", re.I),
}


class Phases(NamedTuple):
    """They do not overlap. What lies in none of them is "other"."""

    data: Intervals
    forward: Intervals
    backward: Intervals
    optimizer: Intervals


def host_phases(activity: "Activity") -> Phases:
    run, operators = activity.run, activity.operators
    user = activity.spans(SpanKind.USER)
    marked = {
        phase: Intervals.of(user, named(run, user["name"], pattern.match))
        for phase, pattern in _SPAN_NAMES.items()
    }
    data = activity.data_loading | marked["data"]
    spans = activity.spans(SpanKind.OPTIMIZER)
    updates = Intervals.of(spans, named(run, spans["name"], lambda name: "zero_grad" not in name))
    optimizer = Intervals.of(spans) | marked["optimizer"]
    boundaries = Intervals.union(activity.steps.rows["end"] - 1, activity.steps.rows["end"] + 1)

    is_backward = operators["kind"] == SpanKind.BACKWARD
    is_backward |= named(run, operators["name"], lambda name: "copy_bucket_to_grad" in name)
    nodes = Intervals.of(operators, is_backward)
    nodes |= _waits_for_gradients(activity, nodes)
    is_call = of_kind(operators, SpanKind.OPERATOR, SpanKind.MODULE, SpanKind.RUNTIME)
    calls = Intervals.of(operators, is_call & (operators["thread"] == activity.main_thread)) - nodes
    backward = _bridged(nodes, calls | data | optimizer | boundaries) | marked["backward"]
    # The closure of an optimizer such as LBFGS runs whole passes inside its step.
    calls -= backward | data | (optimizer - _closures(updates, backward))
    stops = data | boundaries | (updates - _closures(updates, backward))
    forward = _leading_to(_bridged(calls, backward | stops), backward, stops) | marked["forward"]
    optimizer -= _closures(updates, backward) & (forward | backward)
    return Phases(
        data,
        forward - (data | optimizer | backward),
        backward - (data | optimizer),
        optimizer - data,
    )


def _waits_for_gradients(activity: "Activity", nodes: Intervals) -> Intervals:
    """On the CPU, `backward()` returns only when the collectives of its nodes have ended."""
    indexes, idle = activity.blocking_collectives
    rows = activity.rank.collectives[indexes]
    is_of_a_node = nodes.contains(rows["issued"])
    return Intervals.union(idle[is_of_a_node], rows["end"][is_of_a_node])


def _bridged(intervals: Intervals, obstacles: Intervals) -> Intervals:
    """The Python between two operators belongs to their phase."""
    gaps = intervals.gaps
    return intervals | gaps.where(obstacles.within(gaps.starts, gaps.ends) == 0)


def _closures(updates: Intervals, backward: Intervals) -> Intervals:
    """Each optimizer step that holds a backward pass, up to the end of its last one."""
    holding = updates.where(backward.within(updates.starts, updates.ends) > 0)
    last = np.searchsorted(backward.starts, holding.ends) - 1
    return Intervals.union(holding.starts, np.minimum(backward.ends[last], holding.ends))


def _leading_to(stretches: Intervals, backward: Intervals, stops: Intervals) -> Intervals:
    """Clipping and logging also run operators, but no backward pass follows them."""
    if not len(backward):
        return stretches
    never = np.iinfo(np.int64).max
    following = np.append(backward.starts, never)[np.searchsorted(backward.starts, stretches.ends)]
    return stretches.where((following != never) & (stops.within(stretches.ends, following) == 0))
