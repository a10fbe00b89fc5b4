"""Small files cost little, whatever numbers are in them, and many files cost in proportion."""

import gzip
import json
import pickle
import sys
import tracemalloc

import pytest
from support.job_logs import LOST_PEER, timeout, traceback
from support.torch_dumps import dump, entry

import rankscope
from rankscope.core.errors import InputError

EVENT = {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 5, "dur": 3}
TRACE = {"distributedInfo": {"rank": 999_999, "world_size": 1_000_000}, "traceEvents": [EVENT]}
LARGE_NUMBERS = {
    "timeouts.log": (timeout(4_000_000, 5) + timeout(3, 5)).encode(),
    "world.log": (timeout(1, 5) + "world size 999999\n").encode(),
    "victim.log": traceback(LOST_PEER, 999_999).encode(),
    "rank_1000000": pickle.dumps(dump([entry("all_reduce", 1, state="scheduled")])),
    "trace.json": json.dumps(TRACE).encode(),
}


@pytest.fixture
def peak_bytes(tmp_path):
    (tmp_path / "warm.log").write_text(timeout(0, 5))
    rankscope.analyze(rankscope.load(tmp_path / "warm.log"))
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("name", LARGE_NUMBERS)
def test_a_large_rank_costs_no_memory(tmp_path, name, peak_bytes):
    (tmp_path / name).write_bytes(LARGE_NUMBERS[name])
    run = rankscope.load(tmp_path / name)
    rankscope.analyze(run)
    assert run.ranks and peak_bytes() < 7 << 20  # a tuple of a million ranks alone is more


def test_a_range_of_tasks_is_at_most_a_nodes(tmp_path):
    (tmp_path / "job.log").write_text("srun: error: n1: tasks 0-999999: Terminated\n")
    assert len(rankscope.load(tmp_path).ranks) == 512


@pytest.mark.parametrize(("values", "cause"), [(2_500_000, "values"), (20_000_000, "200 times")])
def test_packed_json_is_refused_before_it_is_parsed(tmp_path, values, cause, peak_bytes):
    start, filling = b'{"pg_config": {}, "entries": [', gzip.compress(b"{}," * 500_000)
    (tmp_path / "rank_0").write_bytes(gzip.compress(start) + filling * (values // 500_000))
    with pytest.raises(InputError, match=cause):
        rankscope.load(tmp_path / "rank_0")
    assert peak_bytes() < 40 << 20


def lines_run_to_read(folder, count, name, text):
    """A measure of work that no load on the machine changes."""
    folder.mkdir()
    for number in range(count):
        (folder / name.format(number)).write_text(text.format(number))
    lines = 0

    def count_line(frame, event, argument):
        nonlocal lines
        lines += 1
        return count_line

    before = sys.gettrace()
    sys.settrace(count_line)
    try:
        rankscope.load(folder)
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("name", ["rank_{}.log", "slurm-{}.out"], ids=["one run", "many runs"])
def test_the_work_grows_with_the_number_of_logs(tmp_path, name):
    text = "[rank{}]: step 1 loss 0.5\n"
    _, few, many = (
        lines_run_to_read(tmp_path / str(count), count, name, text) for count in (1, 60, 240)
    )
    assert many < 4.6 * few
