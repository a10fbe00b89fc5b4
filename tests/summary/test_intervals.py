"""The vectorised arithmetic gives what the obvious loops give."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rankscope.core.model import tables
from rankscope.core.model.tables import SpanKind
from rankscope.core.timing.intervals import Intervals
from rankscope_profiler.summary import nesting

pairs = st.lists(st.tuples(st.integers(0, 40), st.integers(-1, 40)), max_size=8)


def intervals(given_pairs):
    return Intervals.union(*np.array(given_pairs, np.int64).reshape(-1, 2).T)


def moments(given_pairs):
    return {moment for start, end in given_pairs for moment in range(start, end)}


def moments_of(found):
    return moments(zip(found.starts.tolist(), found.ends.tolist(), strict=True))


@given(pairs, pairs)
def test_intervals_behave_as_sets_of_moments(one, other):
    mine, theirs = intervals(one), intervals(other)
    assert mine.total == len(moments(one))
    assert moments_of(mine | theirs) == moments(one) | moments(other)
    assert moments_of(mine & theirs) == moments(one) & moments(other)
    assert moments_of(mine - theirs) == moments(one) - moments(other)
    assert set(np.flatnonzero(mine.contains(np.arange(45))).tolist()) == moments(one)
    covered = mine.within(*np.array(other, np.int64).reshape(-1, 2).T)
    assert covered.tolist() == [len(moments([pair]) & moments(one)) for pair in other]


def lay_out(tree, start, calls):
    """Each call has one tick of its own before each child, and one at its end."""
    index, time = len(calls), start
    calls.append(None)
    for child in tree:
        time = lay_out(child, time + 1, calls)
    calls[index] = (start, time + 1, len(tree) + 1)
    return time + 1


@given(st.lists(st.recursive(st.just([]), st.lists, max_leaves=12), max_size=6), st.integers(1, 9))
def test_self_times_do_not_depend_on_where_blocks_end(forest, block):
    calls, time = [], 0
    for tree in forest:
        time = lay_out(tree, time + 1, calls)
    rows = tables.OPERATORS.rows(len(calls))
    rows["start"], rows["end"] = [call[0] for call in calls], [call[1] for call in calls]
    rows["kind"] = SpanKind.OPERATOR
    found = np.zeros(len(calls), np.int64)
    for tree in nesting.call_trees(rows, block):
        found[tree.indexes] = tree.self_times()
    assert found.tolist() == [call[2] for call in calls]
