"""The live verdict on 16,384 ranks on 2,048 hosts, through a real TCPStore.

Real: the store, in a process of its own; the leader, a whole watcher in another; and for each other
host its connection, its lease, its pace and its messages, all in this process.
Simulated: the ranks, whose dumps are generated; and the network, which is loopback. The digests of
one ordinary host and of the guilty one are worked out beforehand, and the first is renumbered for
all the others. Excerpts are made when the leader asks for them.
"""

import copy
import json
import multiprocessing
import resource
import socket
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
from measuring import report

from rankscope.core.dump.attempts import sort_into_attempts
from rankscope.core.dump.excerpts import excerpt_of
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.model.collectives import Group
from rankscope.watch.clock import REAL_CLOCK
from rankscope.watch.exchange.link import Link
from rankscope.watch.exchange.messages import CallSum, Evidence
from rankscope.watch.exchange.own_host import OwnHost
from rankscope.watch.watcher import POLL_S
from rankscope_flight_recorder.witnesses.places import group_key

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.hand_clock import HandClock
from support.simulated_cluster import RANKS_ON_A_HOST, Cluster, Host

WORLD, CULPRIT = 16_384, 9_877
HANG_AFTER, HEALTHY_S = 60, 40
STEPS = 2_500  # so the rings are full
SUMS_FOR_EACH_GROUP = 5


def serve(ports) -> None:
    import torch.distributed as dist

    # The store looks each client's name up. On its own IPv6 socket that would ask a name server.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    server = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    ports.put(server.port)
    multiprocessing.parent_process().join()


def lead(cluster: Cluster, folder: Path, stops_at: float, results) -> None:
    host = Host(cluster, 0, folder, REAL_CLOCK)
    began, cpu_at_first, healthy_cpu = time.monotonic(), time.process_time(), None
    while not (saved := list(folder.glob("verdict-*.json"))):
        now = time.monotonic()
        if now < stops_at:
            host.show_activity(int(now * 1000))
            healthy_cpu = (time.process_time() - cpu_at_first) / max(now - began, 1)
        host.stand_still(max(0, now - stops_at))
        host.watcher.look()
        time.sleep(POLL_S)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    results.put((time.monotonic(), peak, healthy_cpu, json.loads(saved[0].read_text())))


def digest_at_standstill(cluster: Cluster, number: int, folder: Path):
    clock = HandClock()
    host = Host(cluster, number, folder, clock)
    local = host.watcher.local
    local.poll()
    own = OwnHost(local, clock, measures_waiting=False)
    own.follow(sort_into_attempts(rank.process for rank in local.all)[0])
    clock.sleep(5)
    host.stand_still(5)
    return own.digest(trouble=True)


class SimulatedHost:
    def __init__(self, cluster: Cluster, number: int, digest, folder: Path) -> None:
        self.cluster, self.folder, self.stops_at = cluster, folder, float("inf")
        self.ranks = cluster.ranks_of(number)
        self.still = copy.deepcopy(digest)
        self.still.dumps = [
            f"node{number}-{1000 + rank}-{hash(str(rank)):x}" for rank in self.ranks
        ]
        own_group = group_key(Group(f"tensor{number}", tuple(self.ranks)))
        members = {}
        for rank, each in zip(self.ranks, self.still.ranks, strict=True):
            each.rank = rank
            each.place.seats[0] = msgspec.structs.replace(each.place.seats[0], group=own_group)
            for seat in each.place.seats:
                members.setdefault(seat.group, []).append(rank)
        # Generated dumps keep no sums of calls. These have the number and the size of real ones.
        self.still.sums = [
            CallSum(group, seq, hash(f"{seq}") % 2**63, hash(f"{group} {seq}") % 2**63, ranks)
            for group, ranks in members.items()
            for seq in range(SUMS_FOR_EACH_GROUP)
        ]
        self.link = Link(f"127.0.0.1:{cluster.store_port}", WORLD, self, REAL_CLOCK)

    @property
    def idle_s(self) -> float:
        return max(0.0, time.monotonic() - self.stops_at)

    @property
    def is_in_trouble(self) -> bool:
        return self.idle_s >= HANG_AFTER / 2

    def digest(self, *, trouble: bool):
        idle_s, digest = self.idle_s, copy.copy(self.still)
        digest.ranks = [
            msgspec.structs.replace(
                rank,
                idle_s=idle_s,
                waited_s=idle_s if idle_s and rank.waited_s is not None else None,
                place=rank.place if idle_s else None,
            )
            for rank in digest.ranks
        ]
        return digest

    def evidence(self, ranks, *, whole_rings: bool):
        for rank in set(ranks).intersection(self.ranks):
            dump = self.cluster.dump_of(rank)
            dump.last_seen += int(self.idle_s * 1e9)
            process = RecordedProcess.at(dump.write(self.folder / "excerpted"))
            yield rank, Evidence(True, excerpt_of(process.dump, None if whole_rings else 1025))


class Load:
    """Of the store, since this was made. Its process does nothing else."""

    def __init__(self, server: psutil.Process) -> None:
        self.server, self.began = server, time.monotonic()
        self.cpu, self.io = sum(server.cpu_times()[:2]), server.io_counters()

    def __str__(self) -> str:
        seconds, io = time.monotonic() - self.began, self.server.io_counters()
        cpu = (sum(self.server.cpu_times()[:2]) - self.cpu) / seconds
        inward, outward = io.read_chars - self.io.read_chars, io.write_chars - self.io.write_chars
        return (
            f"{cpu:.1%} of a core, {inward / seconds / 1e6:.2f} MB/s in, "
            f"{outward / seconds / 1e6:.2f} MB/s out"
        )


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    server_process = context.Process(target=serve, args=(queue,), daemon=True)
    server_process.start()
    cluster = Cluster(WORLD, queue.get(), HANG_AFTER, STEPS, stalled=CULPRIT)
    server = psutil.Process(server_process.pid)
    memory_at_first = server.memory_info().rss
    with tempfile.TemporaryDirectory() as scratch:
        folder, guilty = Path(scratch), CULPRIT // RANKS_ON_A_HOST
        usual, odd = (digest_at_standstill(cluster, at, folder / str(at)) for at in (1, guilty))
        hosts = [
            SimulatedHost(cluster, number, odd if number == guilty else usual, folder)
            for number in range(1, WORLD // RANKS_ON_A_HOST)
        ]
        stops_at = time.monotonic() + HEALTHY_S
        for host in hosts:
            host.stops_at = stops_at
        arguments = (cluster, folder / "leader", stops_at, queue)
        context.Process(target=lead, args=arguments, daemon=True).start()

        def play_until(has_ended) -> str:
            load = Load(server)
            while not has_ended():
                assert time.monotonic() < stops_at + 2 * HANG_AFTER, "no verdict"
                for host in hosts:
                    host.link.poll(host.ranks[0])
                time.sleep(0.02)
            return str(load)

        play_until(lambda: time.monotonic() > stops_at - HEALTHY_S / 2)
        healthy_load = play_until(lambda: time.monotonic() > stops_at)
        play_until(lambda: time.monotonic() > stops_at + HANG_AFTER / 2)
        troubled_load = play_until(lambda: not queue.empty())
        told_at, peak, leader_cpu, verdict = queue.get()
    (finding,) = verdict["findings"]
    assert (finding["kind"], finding["culprits"]) == ("stall", [CULPRIT]), finding["summary"]
    assert len(finding["victims"]) == WORLD - 1
    print(finding["summary"], *finding["evidence"], sep="\n  ")
    late_s = told_at - stops_at - HANG_AFTER
    report(
        "live verdict on 16,384 ranks, after --hang-after", f"{late_s:.1f} s", "10 s", late_s <= 10
    )
    report("  the leader's peak memory", f"{peak / 1e9:.2f} GB", "2 GB", peak <= 2e9)
    print(f"  the leader while all is well: {leader_cpu:.1%} of a core")
    print(f"  the store while all is well: {healthy_load}")
    print(f"  the store in the hang: {troubled_load}")
    print(f"  the store's memory: +{(server.memory_info().rss - memory_at_first) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
