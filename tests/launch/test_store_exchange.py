"""Real watchers on generated dumps, with no shared folder, around a real TCPStore."""

import contextlib
import json
import socket
import zlib

import pytest
import torch.distributed as dist
from support.simulated_cluster import RANKS_ON_A_HOST, Cluster, HandClock, Host

from rankscope.core.dump.excerpts import Excerpt, excerpt_of
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.watch.exchange import inquiry
from rankscope.watch.exchange.store import Store

WORLD, HANG_AFTER, TICK_S = 48, 8, 1.0


def new_server(**options):
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, **options)


@pytest.fixture
def server():
    return new_server()


@pytest.fixture(params=[20, pytest.param(128, marks=pytest.mark.full)], ids=["some", "all ranks"])
def most_witnesses(request, monkeypatch):
    monkeypatch.setattr(inquiry, "MOST_WITNESSES", request.param)


class Job:
    def __init__(self, folder, server, **faults):
        self.clock, self.still_for = HandClock(), 0.0
        cluster = Cluster(WORLD, server.port, HANG_AFTER, **faults)
        numbers = range(WORLD // RANKS_ON_A_HOST)
        self.hosts = [Host(cluster, at, folder / str(at), self.clock) for at in numbers]

    def close(self):
        for host in self.hosts:
            host.close()

    def tick(self, hosts=None, *, is_moving=False):
        """The hosts that would abort the job."""
        self.clock.sleep(TICK_S)
        self.still_for += 0 if is_moving else TICK_S
        for host in self.hosts:
            host.show_activity(int(self.clock.now() * 10)) if is_moving else None
            host.stand_still(self.still_for)
        return [host for host in hosts or self.hosts if host.watcher.look()]

    def verdict(self, hosts=None):
        """The first, and the host that gave it."""
        while self.still_for < 6 * HANG_AFTER:
            self.tick(hosts)
            for host in self.hosts:
                for path in host.folder.glob("verdict-*.json"):
                    return json.loads(path.read_text())["findings"], host
        pytest.fail("no verdict: " + "".join(host.said.getvalue() for host in self.hosts))


def job_with(folder, server, **faults):
    return contextlib.closing(Job(folder, server, **faults))


@pytest.mark.parametrize("use_libuv", [True, False])
def test_the_client_shares_its_keys_with_torchs(use_libuv):
    server = new_server(use_libuv=use_libuv)
    server.set("ours/theirs", "from torch")
    with contextlib.closing(Store(f"127.0.0.1:{server.port}", "ours")) as store:
        large = bytes(range(256)) * 8192
        store.write({"large": large, "empty": b""})
        for part in (b"a", b"b"):
            store.append("list", part)
        assert [store.count_up("count") for _ in range(2)] == [1, 2]
        keys = ["theirs", "absent", "empty", "list", *["large"] * 3, *["absent"] * 200]
        assert list(store.read_each(keys)) == [
            b"from torch",
            b"",
            b"",
            b"ab",
            *[large] * 3,
            *[b""] * 200,
        ]
    assert server.get("ours/list") == b"ab" and not server.check(["ours/absent"])


def test_a_server_that_is_no_store_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        store = Store(f"127.0.0.1:{listener.getsockname()[1]}", "ours")
        with listener.accept()[0] as peer, contextlib.closing(store):
            peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            with pytest.raises(ConnectionError, match="not a store"):
                store.read("key")


def test_an_excerpt_is_a_dump_with_the_newest_records(tmp_path):
    dump = Cluster(8, 1, steps=2500).dump_of(0)  # its ring has wrapped
    whole = RecordedProcess.at(dump.write(tmp_path / "0")).dump
    for calls, kept in ((100, 100), (None, dump.ring_capacity)):
        excerpt = Excerpt(excerpt_of(whole, calls), "excerpt", is_alive=True)
        rows = excerpt.dump.records("collectives")
        assert rows.tolist() == whole.records("collectives")[-kept:].tolist()
        assert excerpt.rank == 0 and not any(excerpt.dump.torn.values())


@pytest.mark.parametrize("stalled", [pytest.param(0, marks=pytest.mark.full), 29])
def test_a_stall_is_named_in_time_and_every_host_hears_of_it(
    tmp_path, server, most_witnesses, stalled
):
    with job_with(tmp_path, server, stalled=stalled) as job:
        (finding,), leader = job.verdict()
        assert HANG_AFTER <= job.still_for <= HANG_AFTER + 5 and leader is job.hosts[0]
        assert (finding["kind"], finding["culprits"], finding["suspects"]) == (
            "stall",
            [stalled],
            [],
        )
        assert finding["victims"] == sorted(set(range(WORLD)) - {stalled})
        leader.watcher.announce_abort()
        assert job.tick(job.hosts[1:]) == job.hosts[1:]
        assert all(
            f"ank {stalled} is stuck at data.py:7" in host.said.getvalue() for host in job.hosts
        )
        assert not any(server.get(key) for key in server.list_keys() if "evidence" in key)


def test_a_majority_is_counted_in_ranks_and_not_in_witnesses(tmp_path, server, most_witnesses):
    """Each odd rank is a side of its own, so they fill the witnesses."""
    odd_sizes = {rank: 100 + rank % 2 for rank in range(10, 28)}
    with job_with(tmp_path, server, odd_sizes=odd_sizes) as job:
        (finding,), _ = job.verdict()
    assert job.still_for < HANG_AFTER and finding["kind"] == "mismatch"
    assert finding["culprits"] and set(finding["culprits"]) <= odd_sizes.keys()
    assert "ranks 0-9, 28-47 passed" in finding["summary"].replace(",28", ", 28")


def test_a_collective_that_all_have_entered_blames_nobody(tmp_path, server, most_witnesses):
    with job_with(tmp_path, server) as job:
        (finding,), _ = job.verdict()
    assert (finding["kind"], finding["culprits"], finding["suspects"]) == ("hang", [], [])
    assert finding["victims"] == list(range(WORLD))


def test_a_host_that_stops_reporting_is_only_a_suspect(tmp_path, server, most_witnesses):
    with job_with(tmp_path, server, stalled=29) as job:
        for _ in range(4):
            job.tick(is_moving=True)
        (finding,), _ = job.verdict([host for at, host in enumerate(job.hosts) if at != 3])
    assert not finding["culprits"] and set(finding["suspects"]) <= set(range(24, 32))
    assert finding["suspects"]


@pytest.mark.full
def test_another_watcher_takes_over_from_that_of_rank_0(tmp_path, server):
    with job_with(tmp_path, server, stalled=29) as job:
        for _ in range(4):
            job.tick(is_moving=True)
        (finding,), leader = job.verdict(job.hosts[1:])
    assert finding["culprits"] == [29] and leader is not job.hosts[0]
    assert len(list(tmp_path.glob("*/verdict-*"))) == 1


def test_a_healthy_job_exchanges_only_digests_and_ignores_junk(tmp_path, server):
    with job_with(tmp_path, server) as job:
        for count in range(12):
            assert not job.tick(is_moving=True)
            if count == 4:
                prefix = f"rankscope/watch1/{WORLD}"
                server.append(f"{prefix}/hosts", "x" * 12 + "y" * 12)
                server.set(f"{prefix}/digest/{'x' * 12}", b"\xff junk")
                server.set(f"{prefix}/digest/{'y' * 12}", zlib.compress(b"\x94\xc0\x01\x02\x03"))
                server.set(f"{prefix}/leader", "{")
        sizes = {key: len(server.get(key)) for key in server.list_keys()}
        assert not any(host.said.getvalue() for host in job.hosts)
    assert sum("digest" in key for key in sizes) == len(job.hosts) + 2
    assert not any("evidence" in key for key in sizes) and max(sizes.values()) < 1000
