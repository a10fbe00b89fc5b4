"""Folders with several windows, several runs and bad files."""

import gzip

from support.kineto_traces import operator, trace_text, training_step, write_trace

import rankscope

HOUR = 3_600_000_000


def of_process(pid, events):
    return [{**event, "pid": pid} if event["pid"] == 100 else event for event in events]


def gap_texts(run):
    return [gap.text for gap in run.gaps]


def test_windows_of_one_process_are_joined(tmp_path):
    write_trace(tmp_path / "b.json", training_step(3), rank=0)
    write_trace(tmp_path / "a.json", training_step(900, at=HOUR), rank=0)
    run = rankscope.load(tmp_path)
    rank = run.ranks[0]
    assert rank.steps["step"].tolist() == [3, 900]
    assert rank.operators["step"][rank.device_events["launch"]].tolist() == [3] * 3 + [900] * 3
    assert run.gaps == []


def test_only_the_newest_run_is_read(tmp_path):
    for rank in (0, 1):
        write_trace(tmp_path / f"old{rank}.json", of_process(10 + rank, training_step()), rank)
    write_trace(tmp_path / "new0.json", of_process(20, training_step(at=HOUR)), rank=0)
    run = rankscope.load(tmp_path)
    assert [rank.process.pid for rank in run] == [20]
    assert [("old0" in text, "old1" in text) for text in sorted(gap_texts(run))] == [
        (True, False),
        (False, True),
    ]


def test_a_pid_that_repeats_in_a_container_is_another_run(tmp_path):
    write_trace(tmp_path / "first.json", training_step(3))
    write_trace(tmp_path / "second.json", training_step(3, at=HOUR))
    run = rankscope.load(tmp_path)
    assert len(run.ranks[0].steps) == 1
    assert "first.json: it is of another run" in gap_texts(run)[0]


def test_a_trace_beside_its_gzipped_copy_counts_once(tmp_path):
    path = write_trace(tmp_path / "trace.json", training_step(), rank=0)
    (tmp_path / "trace.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    run = rankscope.load(tmp_path)
    assert len(run.ranks[0].device_events) == 3
    assert "covers the same time" in gap_texts(run)[0]


def test_processes_with_no_rank_are_numbered_and_that_is_said(tmp_path):
    for pid in (10, 9):
        write_trace(tmp_path / f"host_{pid}.pt.trace.json", [operator("a", 0, 50, pid=pid)])
    run = rankscope.load(tmp_path)
    assert [rank.process.pid for rank in run] == [9, 10]
    assert "gives no ranks" in gap_texts(run)[0]


def test_a_bad_file_does_not_spoil_the_good_ones(tmp_path):
    write_trace(tmp_path / "rank0.json", training_step(), rank=0)
    (tmp_path / "rank1.json").write_text(trace_text([], rank=1))
    run = rankscope.load(tmp_path)
    assert list(run.ranks) == [0]
    assert "rank1.json: the trace has no events" in gap_texts(run)[0]


def test_a_cut_file_takes_the_time_base_of_the_others(tmp_path):
    write_trace(tmp_path / "rank0.json", training_step(), rank=0)
    text = trace_text(training_step(), rank=1)
    (tmp_path / "rank1.json").write_text(text[: text.index("Optimizer.step")])
    first, second = rankscope.load(tmp_path)
    assert first.steps.tolist() == second.steps.tolist()
