"""Whatever a reader hands over, however odd, gives figures and text and never a traceback."""

import io
import json
import random

import pytest
from support import trace_damage
from support.profiles import build_run

from rankscope.core.errors import UsageError
from rankscope.core.model.collectives import Op
from rankscope.core.model.tables import DeviceKind, SpanKind
from rankscope_profiler.diff.comparison import compare
from rankscope_profiler.diff.text import print_comparison
from rankscope_profiler.summary.overview import as_json, summarize
from rankscope_profiler.summary.text.summary import print_summary

NAMES = ("aten::mm", "cudaStreamSynchronize", "Optimizer.step", "recompile f", "DtoH", "nccl", "")


def scrambled_run(chooser):
    """Events that overlap, end before they start, take no time or never end."""

    def fill(rank):
        def times():
            start = chooser.randrange(20) * 1000
            return start, start + chooser.choice((0, 0, -1000, 1000, 2000, 9000))

        rank.host("aten::empty", *times())
        for step in range(chooser.choice((0, 1, 6, 14))):
            rank.step(
                step, step * 2000, step * 2000 + chooser.choice((0, 2000, 2000)), step % 3 < 2
            )
        for _ in range(chooser.choice((0, 3, 30))):
            rank.host(chooser.choice(NAMES), *times(), chooser.choice(list(SpanKind)), lines=(1,))
        for _ in range(chooser.choice((0, 3, 30))):
            launched, kind = chooser.choice((None, times()[0])), chooser.choice(list(DeviceKind))
            rank.kernel(chooser.choice(NAMES), *times(), launched, chooser.randrange(2), kind=kind)
        for _ in range(chooser.choice((0, 6))):
            op = chooser.choice((Op.ALL_REDUCE, Op.ALL_REDUCE, Op.SEND, Op.RECV))
            rank.collective(*times(), op, gpu=chooser.random() < 0.5, peer=1 - rank.rank.number)
        for events in rank.rows.values():
            if events and chooser.random() < 0.3:
                chooser.choice(events)["end"] = -1

    return build_run(fill, fill, skews=chooser.choice((None, (0, 5000))))


def check(run, other):
    summary = summarize(run)
    json.dumps(as_json(summary), allow_nan=False)
    print_summary(summary, io.StringIO(), None, 3)
    if path := summary.critical_path:
        assert sum(part.time_ns for part in path.parts) == path.time_ns
    for steps in filter(None, (rank.steps for rank in summary.ranks)):
        assert min(filter(None, vars(steps.breakdown).values()), default=0) >= 0
    try:
        comparison = compare(run, other)
    except UsageError:
        return
    json.dumps(as_json(comparison), allow_nan=False)
    print_comparison(comparison, io.StringIO(), 3, 5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(25))
def test_scrambled_events(seed):
    chooser = random.Random(seed)
    check(scrambled_run(chooser), scrambled_run(chooser))


@pytest.mark.filterwarnings("error")
def test_damaged_traces(tmp_path):
    runs = []
    for seed in range(25):
        (folder := tmp_path / str(seed)).mkdir()
        trace_damage.write_damaged_traces(folder, random.Random(seed))
        runs += filter(None, [trace_damage.load_and_check(folder)])
    assert len(runs) > 5
    for run, other in zip(runs, reversed(runs), strict=True):
        check(run, other)
