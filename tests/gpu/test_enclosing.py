import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rankscope.core.dump.enclosing import innermost_around
from rankscope.core.model.tables import OPERATORS, UNKNOWN


@given(st.lists(st.booleans(), max_size=40))
def test_it_agrees_with_a_stack(opens):
    """At each even time an operator begins or the innermost ends. Some never do."""
    outer, probes = OPERATORS.rows(sum(opens)), OPERATORS.rows(len(opens))
    stack, expected, rows = [], [], iter(range(len(outer)))
    for moment, begins in enumerate(opens):
        if begins:
            stack.append(next(rows))
            outer["start"][stack[-1]] = 2 * moment
        elif stack:
            outer["end"][stack.pop()] = 2 * moment
        expected.append(stack[-1] if stack else UNKNOWN)
    probes["start"] = probes["end"] = 2 * np.arange(len(opens)) + 1
    assert innermost_around(outer, probes).tolist() == expected
    probes["thread"] = 1
    assert set(innermost_around(outer, probes)) <= {UNKNOWN}
