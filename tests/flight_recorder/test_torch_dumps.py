"""What the Flight Recorder reader makes of entries, groups and statuses."""

import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.job_logs import follows_failure
from support.jobs import run_script
from support.samples import shared
from support.torch_dumps import dump, entry, save, stalled_job

import rankscope
from rankscope.core.errors import InputError
from rankscope.core.model.collectives import Call, CollectiveFlag, Op, Progress, State, TensorSpec
from rankscope.core.model.frames import Frame, user_frame
from rankscope.core.model.tables import UNKNOWN


@pytest.fixture
def load(tmp_path):
    return lambda dumps: rankscope.load(save(tmp_path, dumps))


def columns(rank, *names):
    return rank.collectives[list(names)].tolist()


def progress(run, rank):
    return {run.groups[group].name: found for group, found in run.ranks[rank].progress.items()}


def groups(run):
    return {group.name: group for group in list(run.groups)[1:]}


def test_an_entry_becomes_a_row(load):
    run = load(stalled_job())
    row = run.ranks[0].collectives[-1]
    assert (row["seq"], row["op"], row["state"]) == (6, Op.ALL_REDUCE, State.UNFINISHED)
    assert row["flags"] == CollectiveFlag.ON_DEVICE
    assert (row["start"], row["end"]) == (UNKNOWN, UNKNOWN)
    assert run.calls[row["call"]].inputs == (TensorSpec("float32", (8,)),)
    assert run.stacks[row["stack"]][1] == Frame("/srv/train.py", 41, "step")
    assert run.groups[row["group"]].members == (0, 1, 2, 3)
    assert progress(run, 0) == {"0": Progress(6, 5)}
    assert progress(run, 2) == {"0": Progress(5, 5)}
    assert (run.world_size, follows_failure(run)) == (4, True)


@pytest.mark.parametrize(
    ("name", "recorded", "retired", "state", "completed"),
    [
        ("nccl:all_reduce", "completed", False, State.DONE, 0),
        ("nccl:all_reduce", "started", False, State.STARTED, 0),
        ("nccl:all_reduce", "scheduled", True, State.FAILED, 0),
        ("gloo:all_reduce", "scheduled", True, State.RETIRED, None),
        ("gloo:all_reduce", "scheduled", False, State.UNFINISHED, None),
    ],
)
def test_states(load, name, recorded, retired, state, completed):
    run = load({0: dump([entry(name, 1, state=recorded, retired=retired)])})
    assert columns(run.ranks[0], "state") == [(state,)]
    assert progress(run, 0)["0"].completed == completed


def test_with_timing_on_an_unstarted_entry_is_queued(load):
    entries = [
        entry("reduce", 1, time_discovered_started_ns=5),
        entry("reduce", 2, state="scheduled"),
    ]
    assert columns(load({0: dump(entries)}).ranks[0], "state")[1] == (State.QUEUED,)


def test_placeholders_of_the_backend_are_no_arguments(load):
    placeholder = {"output_sizes": [[0]], "output_dtypes": ["UNKNOWN_SCALAR"]}
    names = ["all_reduce_barrier", "scatter", "gather"]
    run = load({0: dump([entry(name, seq, **placeholder) for seq, name in enumerate(names, 1)])})
    own = (TensorSpec("float32", (8,)),)
    assert [(op, run.calls[call]) for op, call in columns(run.ranks[0], "op", "call")] == [
        (Op.BARRIER, Call()),
        (Op.SCATTER, Call(outputs=own)),
        (Op.GATHER, Call(inputs=own)),
    ]


@pytest.mark.parametrize(("first_id", "numbers"), [(0, [1, 1, 1, 2]), (50, [UNKNOWN] * 4)])
def test_sends_count_by_global_peer_where_the_history_is_whole(load, first_id, numbers):
    names = ["send 0->1", "recv 0<-1", "send 0->2", "send 0->1"]
    entries = [entry(name, 0, group="3", p2p_seq_id=seq) for seq, name in enumerate(names, 1)]
    run = load({2: dump(entries, {"3": [2, 5, 8]}, first_id=first_id)})
    assert columns(run.ranks[2], "peer", "seq") == list(zip([5, 5, 8, 5], numbers, strict=True))
    assert groups(run)["3"].comparable_from == 0


def test_a_send_to_oneself_is_compared_with_nothing(load):
    names = {"send 0->0": (8,), "recv 0<-0": (4,)}
    entries = [entry(name, 0, p2p_seq_id=1, sizes=sizes) for name, sizes in names.items()]
    assert rankscope.analyze(load({0: dump(entries, {"0": [0]})})) == []


def batch(seq, state, collective_seq=0):
    parts = [
        entry(name, collective_seq, p2p_seq_id=seq, state="scheduled")
        for name in ("send 0->1", "recv 0<-1")
    ]
    return [*parts, entry("coalesced", collective_seq, p2p_seq_id=seq, state=state)]


def test_the_parts_of_a_batch_take_its_state(load):
    run = load({0: dump(batch(1, "completed") + batch(2, "scheduled"), {"0": [0, 1]})})
    assert columns(run.ranks[0], "op", "seq", "state") == [
        (Op.SEND, 1, State.DONE),
        (Op.RECV, 1, State.DONE),
        (Op.SEND, 2, State.UNFINISHED),
        (Op.RECV, 2, State.UNFINISHED),
    ]


def test_finished_batches_left_in_a_dump_of_active_entries_are_done(load):
    content = dump(batch(1, "completed") + batch(2, "scheduled"), {"0": [0, 1]}, {0: (2, 1)})
    del content["entries"][2]
    states = [State.DONE, State.DONE, State.UNFINISHED, State.UNFINISHED]
    assert load({0: content}).ranks[0].collectives["state"].tolist() == states


def test_batches_that_use_up_collective_numbers_make_them_incomparable(load):
    entries = [entry("all_reduce", 1), *batch(0, "completed", 2), entry("all_reduce", 3)]
    run = load({0: dump(entries, {"0": [0, 1]})})
    assert groups(run)["0"].comparable_from is None
    assert [op for (op,) in columns(run.ranks[0], "op")][1:3] == [Op.SEND, Op.RECV]


def test_a_batch_of_collectives_is_one_row(load):
    parts = [entry("_broadcast_oop", 1, state="scheduled", sizes=(size,)) for size in (3, 5)]
    run = load({0: dump([*parts, entry("ALLGATHER_coalesced", 1), entry("broadcast", 2)])})
    assert columns(run.ranks[0], "op", "seq", "state") == [
        (Op.ALL_GATHER, 1, State.DONE),
        (Op.BROADCAST, 2, State.DONE),
    ]


def test_members_that_no_dump_lists_are_inferred(load):
    def gloo(rank):
        used = [entry("gloo:all_reduce", 1, group=str(1 + rank % 2), pg_id=1)]
        return dump([*used, entry("gloo:barrier", 1)], {"": []})

    found = groups(load({rank: gloo(rank) for rank in range(4)}))
    assert {name: group.members for name, group in found.items()} == {
        "0": (0, 1, 2, 3),
        "1": (0, 2),
        "2": (1, 3),
    }
    assert all(group.members_inferred for group in found.values())


def test_groups_of_one_name_stay_apart(load):
    def half(rank):
        members = [0, 1] if rank < 2 else [2, 3]
        return dump([entry("reduce", 1, group="0:split", pg_id=1)], {"0:split": members})

    run = load({rank: half(rank) for rank in range(4)})
    assert [group.members for group in run.groups][1:] == [(0, 1), (2, 3)]


def test_a_group_made_again_is_a_new_generation(load):
    both = [entry("reduce", 1), entry("broadcast", 1, pg_id=1)]
    run = load({0: dump(both), 1: dump(both[1:], first_id=1), 2: dump(both[:1])})
    assert [
        [run.groups[group].generation for group in rank.collectives["group"]] for rank in run
    ] == [[0, 1], [1], [0]]


@pytest.mark.parametrize(
    ("listed", "status", "expected"),
    [
        (["0", "7"], {0: (3, 3), 5: (20, 20)}, Progress(20, 20)),
        (["0", "7", "9"], {0: (3, 3), 4: (89, 89)}, Progress(89, 89)),
        (["0", "7", "9"], {0: (3, 3), 4: (20, 20)}, None),
        (["0"], {}, Progress(0, 0)),
        ([], {}, None),
    ],
    ids=["by order", "by a peer's pg_id", "no sound tie", "never used", "recorder off"],
)
def test_progress_of_a_rank_with_no_entry(load, listed, status, expected):
    waiting = [entry("all_reduce", 90, group="7", pg_id=4, state="scheduled")]
    run = load(
        {
            0: dump(waiting, {"0": [0, 1], "7": [0, 1]}, {0: (3, 3), 4: (90, 89)}, first_id=99),
            1: dump([], {name: [0, 1] for name in listed}, status),
        }
    )
    assert progress(run, 1).get("7") == expected


def old_entry(pg_id, seq):
    keys = ("frames", "profiling_name", "input_sizes", "output_sizes", "state")
    new = entry("all_reduce", seq)
    return {"record_id": seq - 1, "pg_id": pg_id, "seq_id": seq, **{key: new[key] for key in keys}}


def test_torch_2_2_dumps_a_bare_list(load):
    run = load({rank: [old_entry(0, 1), old_entry(0, 2), old_entry(1, 1)] for rank in (0, 1)})
    assert columns(run.ranks[1], "seq") == [(1,), (2,), (1,)]
    assert run.calls[run.ranks[1].collectives["call"][0]].inputs == (TensorSpec("", (8,)),)
    assert [group.comparable_from for group in groups(run).values()] == [0, None]


def test_format_1_4_knows_a_group_by_its_members(load):
    def content(pg_id):
        config = {0: [0, 1, 2], pg_id: [1, 2]}
        return {"entries": [old_entry(pg_id, 1)], "version": "1.4", "pg_config": config}

    run = load({1: content(1), 2: content(2)})
    assert [group.members for group in run.groups][1:] == [(1, 2)]
    assert run.missing_ranks == [0]


def test_shared_lists_cannot_ask_for_endless_work(tmp_path):
    heavy = entry("all_reduce", 1, input_sizes=[[1] * 1000] * 1000)
    with pytest.raises(InputError, match="expand"):
        rankscope.load(save(tmp_path, {0: {"entries": [heavy] * 1000}}))


ENTRIES = st.builds(
    entry,
    st.sampled_from(["all_reduce", "gloo:barrier", "send 0->1", "recv 0<-9", "coalesced", "new"]),
    st.integers(-1, 4),
    group=st.sampled_from(["0", "1", ""]),
    pg_id=st.integers(0, 2),
    state=st.sampled_from(["completed", "scheduled", "started", None]),
    p2p_seq_id=st.integers(0, 2),
)


@given(st.lists(st.lists(ENTRIES, max_size=8), min_size=1, max_size=3), st.integers(0, 1))
def test_any_entries_give_rows_that_point_into_the_run(tmp_path_factory, ranks, first_id):
    dumps = [dump(entries, {"0": range(3)}, first_id=first_id) for entries in ranks]
    run = rankscope.load(save(tmp_path_factory.mktemp("dumps"), dict(enumerate(dumps))))
    rankscope.analyze(run)
    assert sorted(run.ranks) == list(range(len(ranks)))
    for rank in run:
        for group, peer in columns(rank, "group", "peer"):
            assert rank.number in run.groups[group].members
            assert peer in (UNKNOWN, *run.groups[group].members)


@given(st.lists(st.tuples(st.integers(2, 999), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_dump_gives_a_run_or_a_named_error(tmp_path_factory, changes):
    content = bytearray(pickle.dumps(stalled_job()[0], 2))
    for offset, byte in changes:
        content[offset] = byte
    path = tmp_path_factory.mktemp("dumps") / "rank_0"
    path.write_bytes(content)
    try:
        assert list(rankscope.load(path).ranks) == [0]
    except InputError as error:
        assert error.name == str(path)


def test_real_nccl_dumps_agree_with_pythons_unpickler():
    folder = shared("data/flight/nccl_gpu_error_2nd")
    run = rankscope.load(folder)
    for rank in run:
        entries = pickle.loads((folder / f"_dump_{rank.number}").read_bytes())["entries"]
        assert [
            (run.groups[group].name, issued) for group, issued in columns(rank, "group", "issued")
        ] == [(one["process_group"][0], one["time_created_ns"]) for one in entries]
    assert columns(run.ranks[1], "op", "peer")[:2] == [(Op.SEND, 9), (Op.RECV, 9)]


def test_real_ranks_with_no_entry_have_their_progress():
    run = rankscope.load(shared("data/flight/nccl_lock_gil_1st"))
    assert progress(run, 9)["72"] == Progress(45264, 45264)
    assert progress(run, 8)["72"] == Progress(45267, 45264)


DUMPING_JOB = """
import os, torch, torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json
os.environ["TORCH_FR_BUFFER_SIZE"] = "10"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.zeros(2, 3, dtype=torch.bfloat16))
dist.barrier(dist.new_group([0]))
open("pickle_0", "wb").write(_dump_fr_trace())
open("json_0", "wb").write(_dump_fr_trace_json())
"""


def test_what_the_installed_torch_writes(tmp_path):
    assert run_script(tmp_path, DUMPING_JOB).status == 0
    paths = tmp_path / "pickle_0", tmp_path / "json_0"
    for path, line in zip(paths, (6, None), strict=True):
        run = rankscope.load(path)
        first, second = run.ranks[0].collectives
        assert (first["op"], second["op"]) == (Op.ALL_REDUCE, Op.BARRIER)
        assert run.calls[first["call"]].inputs == (TensorSpec("bfloat16", (2, 3)),)
        assert progress(run, 0) == {"0": Progress(1), "1": Progress(1)}
        frame = user_frame(run.stacks[first["stack"]])
        assert (frame and frame.line) == line
