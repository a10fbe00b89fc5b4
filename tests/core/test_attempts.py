"""Which dumps belong to one attempt, and which are no rank's."""

import pytest
from support.synthetic_dumps import SECOND, SyntheticDump

import rankscope
from rankscope.core.capture import identity
from rankscope.core.dump.other_attempt import OtherAttempt
from rankscope.core.errors import InputError


def load(folder, *dumps):
    for number, dump in enumerate(dumps):
        dump.last_seen = dump.started + 5 * SECOND
        dump.write(folder / str(number))
    return rankscope.load(folder)


def pair(started, **identity):
    return [
        SyntheticDump(rank, 2, f"node{rank}", started=started, identity=dict(identity))
        for rank in range(2)
    ]


def starts(run):
    return [round((rank.process.started / SECOND) % 1000) for rank in run]


def test_published_ids_tell_quick_restarts_apart_across_skewed_hosts(tmp_path):
    first, second = pair(10 * SECOND, attempt="a"), pair(16 * SECOND, attempt="b")
    first[1].offset = second[1].offset = -5 * SECOND
    run = load(tmp_path, *first, *second)
    assert starts(run) == [16, 11] and len(run.facts.of(OtherAttempt)) == 1


def test_a_rank_that_died_before_it_read_the_id_joins_by_its_lifetime(tmp_path):
    first, second = pair(10 * SECOND, attempt="a"), pair(40 * SECOND, attempt="b")
    del second[1].identity["attempt"]
    assert starts(load(tmp_path, first[0], *second)) == [40, 40]


def test_jobs_with_different_masters_stay_apart(tmp_path):
    one, other = pair(10 * SECOND, master="a:1"), pair(11 * SECOND, master="b:1")
    assert load(tmp_path, one[0], other[1]).missing_ranks == [0]


def test_a_launcher_with_a_rank_variable_of_its_own_is_no_rank(tmp_path):
    launcher = SyntheticDump(0, 2, identity={"token": "launcher", "standing": 0, "pid": 7})
    run = load(tmp_path, launcher, *pair(2 * SECOND, ancestors=["launcher"]))
    assert [rank.process.pid for rank in run] == [1000, 1001] and not run.facts.of(OtherAttempt)


def test_a_rank_zero_that_starts_the_others_counts_before_it_joins_them(tmp_path):
    unsure = {"token": "first", "standing": 0, "rank": None, "world_size": None, "script": "t.py"}
    child = SyntheticDump(1, 2, started=SECOND, identity={"ancestors": ["first"], "script": "t.py"})
    assert sorted(load(tmp_path, SyntheticDump(0, 2, identity=unsure), child).ranks) == [0, 1]


def test_a_rank_that_knows_only_its_local_rank_follows_the_one_that_started_it(tmp_path):
    unsure = {"standing": 0, "rank": None, "world_size": None, "ancestors": ["first"]}
    importing = SyntheticDump(3, 4, started=SECOND, identity={**unsure, "local_rank": 1})
    helper = SyntheticDump(9, 4, started=2 * SECOND, identity=unsure)
    run = load(tmp_path, SyntheticDump(2, 4, identity={"token": "first"}), importing, helper)
    assert {rank.number: rank.process.pid for rank in run} == {2: 1002, 3: 1003}
    assert not run.facts.of(OtherAttempt)


def stranger(rank, run, **identity):
    """A rank as this release describes it, with nothing but its size in common with others."""
    facts = {"run": run, "network": f"net{rank}", "master": None, "token": f"{run}{rank}"}
    return SyntheticDump(rank, 2, f"node{rank}", identity=facts | identity)


@pytest.mark.parametrize(
    ("first", "second", "are_one_job"),
    [
        ({}, {}, False),
        ({"rendezvous": "/shared/store"}, {}, False),
        ({"master": "localhost:29500"}, {"master": "localhost:29500"}, False),
        ({"master": "a:1", "rendezvous": "/a"}, {"master": "a:1", "rendezvous": "/b"}, False),
        ({"launch": "7.0"}, {"launch": "7.1"}, False),
        ({"master": "a:1", "rendezvous": "a:1"}, {"master": "a:1"}, True),
        ({"rendezvous": "/shared/store"}, {"rendezvous": "/shared/store"}, True),
        ({"launch": "7.0"}, {"launch": "7.0"}, True),
        ({"attempt": "x"}, {"attempt": "x"}, True),
    ],
)
def test_the_ranks_of_two_runs_are_one_job_only_on_proof(tmp_path, first, second, are_one_job):
    run = load(tmp_path, stranger(0, "a", **first), stranger(1, "b", **second))
    assert len(run.ranks) == 1 + are_one_job


def test_a_run_keeps_its_own_ranks_though_a_neighbour_has_the_same_master(tmp_path):
    dumps = [stranger(rank, run, master="a:1") for run in "ab" for rank in range(2)]
    for dump, seconds, pid in zip(dumps, (1, 4, 2, 3), (10, 11, 20, 21), strict=True):
        dump.started, dump.identity["pid"] = seconds * SECOND, pid
    assert [rank.process.pid for rank in load(tmp_path, *dumps)] == [20, 21]


@pytest.mark.parametrize(
    ("variables", "names_a_launch"),
    [
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, False),  # it started only a shell
    ],
)
def test_slurm_vouches_only_for_the_ranks_that_it_numbered(monkeypatch, variables, names_a_launch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "SLURM_JOB_ID": "7", **variables}.items():
        monkeypatch.setenv(name, value)
    assert bool(identity.launch_id()) == names_a_launch


def test_an_impossible_rank_number_is_refused_before_it_costs_memory(tmp_path):
    with pytest.raises(InputError, match="its rank is 4,000,000"):
        load(tmp_path, SyntheticDump(4_000_000, 4_000_001))
