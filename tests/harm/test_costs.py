"""Work grows with the size of the input, and not with its square."""

import numpy as np
import pytest

from rankscope_profiler.export import nesting


@pytest.mark.parametrize("shape", ["staircase", "random"])
def test_each_overlapping_slice_tries_only_a_few_lanes(monkeypatch, shape):
    count = 2000
    starts = np.arange(count)
    lengths = np.random.default_rng(0).integers(1, count, count) if shape == "random" else count
    ends = starts + lengths
    tries = []
    enter = nesting._enter
    monkeypatch.setattr(nesting, "_enter", lambda *slice: tries.append(1) or enter(*slice))
    lanes = nesting._lanes(starts, ends)
    assert len(tries) < 20 * count and lanes.max() > 100
    overlaps = (starts[:, None] < starts) & (starts < ends[:, None]) & (ends[:, None] < ends)
    assert not (overlaps & (lanes[:, None] == lanes)).any()
