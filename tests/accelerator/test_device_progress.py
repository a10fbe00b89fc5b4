"""What a dump says of a device that runs behind its host."""

import numpy as np
import pytest
from support.accelerator import record_on_device
from support.samples import ROOT

from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope.core.model.device_marks import DEVICE_TIME_ERROR_NS, MarkKind
from rankscope.core.model.process import Capability, Fate
from rankscope.core.model.tables import DEVICE_MARKS
from rankscope.core.timing.alignment import alignment

KILLED_WHILE_AHEAD = """
import signal, rankscope
from rankscope.core.model.collectives import State

def has_settled(rank):
    rows = rankscope.load("dumps").ranks[rank].collectives
    return rows["end"][2] > 0 and (rank == 1 or rows["state"][3] == State.STARTED)

def main(rank, world):
    join(rank, world)
    tensor = torch.ones(4, device=device)
    dist.all_reduce(tensor)
    kernel(0.2 * rank)
    dist.all_reduce(tensor, async_op=True).wait()
    (dist.send if rank else dist.recv)(tensor, 1 - rank, tag=7 * rank)
    kernel(3600 * rank)
    dist.all_reduce(tensor)
    dist.all_reduce(tensor)
    while not has_settled(rank):
        time.sleep(0.05)
    open(f"ready{rank}", "w").close()
    while not os.path.exists(f"ready{1 - rank}"):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    return record_on_device(tmp_path_factory.mktemp("killed"), KILLED_WHILE_AHEAD).load()


def test_after_a_kill_the_dump_says_which_calls_the_device_reached_and_finished(killed):
    done = [State.DONE] * 3
    assert killed.ranks[0].collectives["state"].tolist() == [*done, State.STARTED, State.QUEUED]
    assert killed.ranks[1].collectives["state"].tolist() == [*done, State.QUEUED, State.QUEUED]
    assert Fate.VANISHED in {rank.ending.fate for rank in killed}


def test_the_times_are_the_devices_and_not_the_hosts(killed):
    early, late = (rank.collectives[1] for rank in killed)
    before_the_kernel = killed.ranks[1].collectives["end"][0]
    assert late["start"] - before_the_kernel >= 0.2e9 - 2 * DEVICE_TIME_ERROR_NS
    assert early["issued"] <= early["start"] < early["end"]
    assert early["end"] - before_the_kernel >= 0.1e9


def test_an_asynchronous_call_ends_on_the_backends_stream(killed):
    rank = killed.ranks[0]
    holds_stream = rank.collectives["flags"][:3] & CollectiveFlag.HOLDS_STREAM != 0
    marks = rank.table(DEVICE_MARKS)
    assert holds_stream.tolist() == [True, False, False]
    assert 0 not in marks["stream"][marks["kind"] == MarkKind.BACKEND_END]


def test_messages_on_a_device_pair_up_whatever_their_tags(killed):
    messages = [rank.collectives[2][["op", "seq", "tag"]].item() for rank in killed]
    assert messages == [(Op.RECV, 1, 0), (Op.SEND, 1, 0)]


def test_hosts_are_aligned_by_their_devices_times(killed):
    ahead = 7 * 10**9
    far = killed.ranks[1]
    rows = far.collectives.copy()
    for column in ("issued", "start", "end"):
        rows[column] += ahead * (rows[column] > 0)
    far.provide("collectives", rows)
    far.process.clock = "another host's"
    clock, time = alignment(killed)[1], int(rows["end"][1])
    assert abs(time - int(clock.to_common(time)) - ahead) <= clock.error_at(time) < 10**9


def test_a_query_that_blocks_stops_neither_training_nor_the_heartbeat(tmp_path):
    source = """
import rankscope

def main(rank, world):
    join(rank, world)
    tensor = torch.ones(4, device=device)
    dist.all_reduce(tensor)
    accelerator.block_queries()
    for _ in range(20):
        dist.all_reduce(tensor)
    rows = rankscope.load("dumps").ranks[0].collectives
    while rankscope.load("dumps").ranks[0].process.last_seen < rows["issued"][-1] + 2.5e9:
        time.sleep(0.3)
    print("trained")
"""
    job = record_on_device(tmp_path, source, "--hang-after", "600", ranks=1)
    rank = job.load().ranks[0]
    assert (job.status, job.stdout, job.findings()) == (0, "trained\n", [])
    assert Capability.DEVICE_PROGRESS not in rank.capabilities
    assert np.isin(rank.collectives["state"], [State.ISSUED, State.DONE]).all()


def test_nothing_is_recorded_or_queried_while_a_graph_is_captured(tmp_path):
    source = f"""
sys.path.append({str(ROOT / "tests")!r})
from support.pretend_cuda import pretend_graphs_on
from rankscope import sessions

def main(rank, world):
    join(rank, world)
    pretend_graphs_on(accelerator)
    dist.all_reduce(torch.ones(4, device=device))
    kernel(3600)
    sessions.current.finish_step()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    before = accelerator.event_calls()
    sessions.current.finish_step()
    time.sleep(0.6)
    print(accelerator.event_calls() - before)
    graph.capture_end()
    while accelerator.event_calls() == before:
        time.sleep(0.01)
    sys.stdout.flush()
    os._exit(0)
"""
    assert record_on_device(tmp_path, source, ranks=1).stdout == "0\n"
