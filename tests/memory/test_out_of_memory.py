import pytest
from support.memory_snapshots import MIB, Allocator

import rankscope
from rankscope_sanitizer.memory.overview import memory_overview


def full_device():
    allocator = Allocator()
    allocator.allocate(600 * MIB, 10)
    for address in [allocator.allocate(20 * MIB, 20) for _ in range(10)][:6]:
        allocator.free(address)
    return allocator


@pytest.mark.parametrize(
    ("requested", "verdict"), [(100, "the request would have fitted"), (500, "too little")]
)
def test_a_snapshot_says_what_held_the_memory_and_whether_it_was_fragmented(
    tmp_path, requested, verdict
):
    allocator = full_device()
    allocator.fail(requested * MIB, 30, device_free=MIB)
    (crash,) = rankscope.analyze(rankscope.load(allocator.write(tmp_path / "rank0.pickle")))
    assert (crash.kind, crash.culprits) == ("crash", (0,))
    assert [at.line for at in crash.locations] == [30, 10, 20]
    assert [" ".join(line.split()) for line in crash.evidence[1:3]] == [
        "600 MiB 1 block train.py:10 in train",
        "80.0 MiB 4 blocks train.py:20 in train",
    ]
    assert "120 MiB were reserved and unused, in pieces of at most 20.0 MiB" in crash.evidence[3]
    assert verdict in crash.evidence[3]


def test_what_the_exception_freed_still_counts(tmp_path):
    allocator = full_device()
    activations = allocator.allocate(900 * MIB, 25)
    allocator.fail(500 * MIB, 30)
    allocator.free(activations)
    (crash,) = rankscope.analyze(rankscope.load(allocator.write(tmp_path / "s.pickle")))
    assert [at.line for at in crash.locations] == [30, 25, 10]


def test_a_job_that_went_on_did_not_crash(tmp_path):
    allocator = full_device()
    allocator.fail(500 * MIB, 30)
    allocator.allocate(MIB, 31)
    (hint,) = rankscope.analyze(rankscope.load(allocator.write(tmp_path / "s.pickle")))
    assert (hint.kind, hint.culprits, "went on" in hint.summary) == ("hint", (), True)


def test_a_log_and_a_snapshot_give_one_crash(tmp_path):
    allocator = full_device()
    allocator.fail(500 * MIB, 30)
    allocator.write(tmp_path / "rank0.pickle")
    (tmp_path / "job.log").write_text(
        "[rank0]: Traceback (most recent call last):\n"
        '[rank0]:   File "/srv/train.py", line 30, in train\n'
        "[rank0]:     loss = model(x)\n"
        "[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 500.00 MiB.\n"
    )
    (crash,) = [one for one in rankscope.analyze(rankscope.load(tmp_path)) if one.kind != "gap"]
    assert crash.kind == "crash"
    assert any("train.py:10 in train" in line for line in crash.evidence)


def test_without_a_failure_the_peak_is_shown(tmp_path):
    run = rankscope.load(full_device().write(tmp_path / "s.pickle"))
    (hint,) = rankscope.analyze(run)
    assert hint.summary.startswith("Rank 0 peaked at 800 MiB of tensors on GPU 0")
    overview = memory_overview(run, run.ranks[0])
    assert [(line.frame.line, line.bytes // MIB) for line in overview.lines] == [
        (10, 600),
        (20, 200),
    ]
    assert [curve.name for curve in overview.curves] == ["GPU 0 allocated", "GPU 0 reserved"]
