"""Work grows with the size of the input, and not with its square."""

import tracemalloc

import numpy as np
import pytest
from support.synthetic_dumps import SyntheticDump

import rankscope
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


def stalled_dump(path, rank):
    second = 10**9
    dump = SyntheticDump(rank, rank + 1, last_seen=100 * second)
    group = dump.group("0", range(rank + 1))
    call, stack = dump.call("float32", (4,), "sum"), dump.stack(("train.py", 1, "step"))
    dump.issued[group] = 1
    dump.collectives = [(second, second, 0, 1, group, call, stack, 0, 1, -1, 0, 1, 3, 0)]
    return dump.write(path)


def test_a_large_rank_in_a_dump_costs_little_memory_and_is_not_blamed(tmp_path):
    rankscope.analyze(rankscope.load(stalled_dump(tmp_path / "small", 3)))  # for the imports
    path = stalled_dump(tmp_path / "large", 999_999)
    tracemalloc.start()
    try:
        run = rankscope.load(path)
        hang, *_, gap = rankscope.analyze(run)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30 << 20  # one list of a million ranks is more
    assert (run.world_size, hang.culprits, hang.victims) == (1_000_000, (), (999_999,))
    assert gap.summary == "Ranks 0-32767: no record in this input, nor of 967,231 more ranks"
