"""Flight Recorder dumps as people name, save and mix them."""

import gzip
import os
import pickle

import pytest
from support.command_line import rankscope_cli
from support.torch_dumps import START_NS, as_json, dump, entry, save, stalled_job

import rankscope
from rankscope.core.errors import UsageError

MINUTE_NS = 60 * 10**9


def row_counts(run):
    return {rank.number: len(rank.collectives) for rank in run}


def gap_texts(run):
    return [gap.text for gap in run.gaps]


STALLED = {0: 6, 1: 6, 2: 5, 3: 6}


@pytest.mark.parametrize(
    "name",
    [
        "nccl_trace_rank_{}".format,
        "_dump_{:05}.pkl".format,
        lambda rank: f"gpu-h100-{17 - rank // 2}_job88123_{rank}",
        lambda rank: f"trace.{rank}.pid{9000 - rank}.10.0.{rank // 2}.7",
        lambda rank: f"{rank}_node{'a1b2' if rank % 2 else 'cd3'}_v2",
        lambda rank: f"rank{rank}_local_rank{rank % 2}_step3",
        lambda rank: f"node{rank // 2}/trace_{rank}",
        lambda rank: f"run3/rank_{rank}/trace.pickle",
        lambda rank: f"iteration_2/{rank}/trace",
    ],
    ids=lambda name: name(1),
)
def test_the_rank_is_found_in_any_name(tmp_path, name):
    run = rankscope.load(save(tmp_path, stalled_job(), name))
    assert row_counts(run) == STALLED
    assert run.gaps == []


def test_groups_tell_the_rank_where_the_name_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dumps = {"a": dump([], {"1": [0, 1], "2": [1, 3]}), "b": dump([], {"1": [2, 3]})}
    save(tmp_path, dumps, str)
    run = rankscope.load(".")
    assert list(run.ranks) == [1]
    assert "left out b: its name does not tell its rank" in gap_texts(run)[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_gives_the_same_run(tmp_path, encoding):
    for rank, content in stalled_job().items():
        (tmp_path / f"{rank}.json.gz").write_bytes(gzip.compress(as_json(content).encode(encoding)))
    run, pickled = rankscope.load(tmp_path), rankscope.load(save(tmp_path / "p", stalled_job()))
    for rank in run:
        expected = pickled.ranks[rank.number].collectives.copy()
        expected["stack"] = 0
        assert rank.collectives.tolist() == expected.tolist()
        assert rank.progress == pickled.ranks[rank.number].progress


def test_a_dump_cut_short_is_left_out_with_the_reason(tmp_path):
    os.truncate(save(tmp_path, stalled_job()) / "rank_1", 700)
    run = rankscope.load(tmp_path)
    assert run.missing_ranks == [1]
    assert gap_texts(run) == [f"left out {tmp_path}/rank_1: the pickle is cut short"]


def test_an_empty_dump_is_a_gap(tmp_path):
    run = rankscope.load(save(tmp_path, {**stalled_job(), 2: dump([])}))
    assert [(gap.rank, gap.text) for gap in run.gaps] == [(2, "the Flight Recorder dump is empty")]


@pytest.mark.parametrize("inside_a_dump", [False, True])
def test_a_pickle_that_names_a_global_is_refused(tmp_path, inside_a_dump):
    content = {**dump([]), "more": print} if inside_a_dump else [print]
    (tmp_path / "rank_0").write_bytes(pickle.dumps(content))
    reply = rankscope_cli("analyze", tmp_path)
    assert reply.status == 2
    assert "rank_0: the pickle names the global builtins.print" in reply.stderr


def test_of_several_runs_the_newest_is_read(tmp_path):
    save(tmp_path / "b", stalled_job(culprit=0))
    save(tmp_path / "a", stalled_job(start=START_NS + MINUTE_NS // 2))
    run = rankscope.load(tmp_path)
    assert row_counts(run) == STALLED
    assert gap_texts(run) == [f"left out the dumps of another run: {tmp_path}/b/rank_* (ranks 0-3)"]
    assert row_counts(rankscope.load(tmp_path, attempt=1))[0] == 5
    with pytest.raises(UsageError, match="attempts 1 to 2"):
        rankscope.load(tmp_path, attempt=3)


@pytest.mark.parametrize(
    ("first_id", "minutes_earlier", "missing"), [(0, 5, [2]), (900, 10, [2]), (900, 600, [2])]
)
def test_a_stale_dump_among_new_ones_is_left_out(tmp_path, first_id, minutes_earlier, missing):
    earlier = stalled_job(first_id=first_id, start=START_NS - minutes_earlier * MINUTE_NS)
    run = rankscope.load(save(tmp_path, {**stalled_job(first_id=first_id), 2: earlier[2]}))
    assert run.missing_ranks == missing


def test_of_the_same_dumps_in_two_forms_those_with_stacks_are_read(tmp_path):
    for rank, content in stalled_job().items():
        (tmp_path / f"rank_{rank}.json").write_text(as_json(content))
    run = rankscope.load(save(tmp_path, stalled_job()))
    assert all(rank.collectives["stack"].all() for rank in run)


def test_a_clock_that_was_set_back_makes_no_second_run(tmp_path):
    dumps = stalled_job()
    for content in dumps.values():
        content["entries"][0]["time_created_ns"] += 10 * MINUTE_NS
    assert row_counts(rankscope.load(save(tmp_path, dumps))) == STALLED


def wrapped_ring(last, start, *, waits=True, group="0"):
    entries = [
        entry("all_reduce", seq, group=group, pg_id=int(group)) for seq in range(last - 20, last)
    ]
    entries += [entry("all_reduce", last, state="scheduled")] * waits
    return dump(entries, {"0": range(3)}, first_id=last, start=start)


@pytest.mark.parametrize("last", [100, 500, 9000], ids=["behind", "level", "ahead"])
def test_an_earlier_jobs_dump_does_not_stand_in_for_a_missing_one(tmp_path, last):
    earlier = START_NS - (5 * MINUTE_NS if last == 500 else MINUTE_NS // 4)
    dumps = {rank: wrapped_ring(500, START_NS) for rank in (0, 1)}
    run = rankscope.load(save(tmp_path, {**dumps, 2: wrapped_ring(last, earlier)}))
    assert run.missing_ranks == [2]


def test_a_rank_that_waits_while_the_others_fill_their_rings_is_of_their_run(tmp_path):
    dumps = {rank: wrapped_ring(500, START_NS, waits=False, group="1") for rank in (0, 1)}
    run = rankscope.load(save(tmp_path, {**dumps, 2: wrapped_ring(90, START_NS - 9 * MINUTE_NS)}))
    assert run.missing_ranks == []
