"""A job on hosts of eight ranks, as generated dumps that look alive to a real watcher."""

import fcntl
import io
import os
import socket
import struct
from dataclasses import dataclass, field

import numpy as np

from rankscope.core.capture.identity import boot_id
from rankscope.core.model.collectives import Op, State
from rankscope.watch.announcer import Announcer
from rankscope.watch.watcher import Watcher
from support.synthetic_dumps import COLLECTIVE_COLUMNS, SECOND, SyntheticDump, record_type

RANKS_ON_A_HOST = 8
_APART_NS, _DELAY_NS = 5 * 10**6, 40 * 10**6
_HEARTBEAT_AT, _STEP_AT, _ACTIVITY_AT = 48, 56, 112
# A step: four calls within the host, three among the ranks of one position, and one of all.
_PER_STEP, _FIRST_ACROSS_HOSTS, _OF_ALL = 8, 4, 7


@dataclass
class Cluster:
    """It stands still in its last step. With no fault, all ranks are in the call of all."""

    world: int
    store_port: int
    hang_after: float = 60
    steps: int = 20
    stalled: int | None = None
    """Before the step's first call."""
    odd_sizes: dict = field(default_factory=dict)
    """What these ranks pass to the call of all."""
    is_running: bool = False
    """Its last call has ended too."""
    slow: int | None = None
    """The others wait for it in every call of all."""
    restarts: int = 0

    def dump_of(self, rank):
        host, position = divmod(rank, RANKS_ON_A_HOST)
        dump = SyntheticDump(rank, self.world, f"node{host}", offset=host * 10**6)
        dump.started += self.restarts
        dump.identity = {
            "run": f"run{host}",
            "attempt": f"attempt{self.restarts}",
            "rendezvous": f"127.0.0.1:{self.store_port}",
            "hang_after": self.hang_after,
        }
        groups = [
            dump.group(f"tensor{host}", self.ranks_of(host)),
            dump.group(f"data{position}", range(position, self.world, RANKS_ON_A_HOST)),
            dump.group("0", range(self.world)),
        ]
        index = np.arange(self.steps * _PER_STEP + self._calls_in_last_step(rank))
        place = index % _PER_STEP
        rows = np.zeros(len(index), record_type(COLLECTIVE_COLUMNS))
        rows["group"] = np.repeat(groups, [4, 3, 1])[place]
        for group in groups:
            dump.issued[group] = int((rows["group"] == group).sum())
            rows["seq"][rows["group"] == group] = np.arange(dump.issued[group]) + 1
        outer = [("/srv/train.py", line, f"level{line}") for line in range(1, 20)]
        stacks = [dump.stack(*outer, ("/srv/model.py", 10 + at, "step")) for at in range(_PER_STEP)]
        calls = [dump.call("float32", (1 + at,), "sum") for at in range(_PER_STEP)]
        rows["stack"], rows["call"] = np.array(stacks)[place], np.array(calls)[place]
        if rank in self.odd_sizes:
            rows["call"][-1] = dump.call("float32", (self.odd_sizes[rank],), "sum")
        jitter = np.random.default_rng(rank).integers(0, _APART_NS // 10, len(index))
        rows["issued"] = SECOND + index * _APART_NS + jitter
        rows["end"] = SECOND + index * _APART_NS + _APART_NS // 2
        delay = 0 if self.slow is None else _DELAY_NS
        delayed_after = ((index + 1) // _PER_STEP * delay).astype("u8")
        delayed_before = (index // _PER_STEP * delay).astype("u8")
        rows["end"] += delayed_after
        rows["issued"] += delayed_after if rank == self.slow else delayed_before
        rows["start"] = rows["issued"]
        rows["step"], rows["peer"], rows["thread"] = index // _PER_STEP, -1, dump.pid
        rows["op"], rows["state"] = Op.ALL_REDUCE, State.DONE
        if rank == self.stalled:
            stack = dump.stack(*outer, ("/srv/data.py", 7, "load"))
            waits = [{"thread": dump.pid, "stack": stack, "blocker": "sleep", "other_end": []}]
            dump.step = self.steps
            dump.note("kernel_waits", int(rows["end"][-1]), by_watcher=True, threads=waits)
        elif self.is_running:
            stack = dump.stack(*outer)
            edges = (SECOND + np.arange(self.steps + 1) * (_PER_STEP * _APART_NS + delay)).tolist()
            dump.steps = [(edges[step], edges[step + 1], step, 0) for step in range(self.steps)]
            seq, total = dump.issued[groups[-1]], self.odd_sizes.get(rank, 0)
            dump.digests = [(seq, seq, total, total * seq, groups[-1], self.steps, 0)]
        else:
            rows["state"][-1], rows["end"][-1] = State.STARTED, 0
            waiting = ("/lib/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce")
            stack = dump.stack(*outer, ("/srv/model.py", 10 + int(place[-1]), "step"), waiting)
        dump.collectives, dump.step = rows, self.steps
        dump.last_seen = int(rows["issued"][-1])
        dump.main_stack = (stack, dump.last_seen)
        return dump

    def ranks_of(self, host):
        return range(host * RANKS_ON_A_HOST, (host + 1) * RANKS_ON_A_HOST)

    def _calls_in_last_step(self, rank):
        if self.stalled is None:
            return _OF_ALL + 1
        if rank // RANKS_ON_A_HOST == self.stalled // RANKS_ON_A_HOST:
            return int(rank != self.stalled)
        return _FIRST_ACROSS_HOSTS + 1


class Host:
    """Its dumps lie in a folder of its own, and hold their locks as living ranks do."""

    def __init__(self, cluster, number, folder, clock, on_hang=None, monitoring=None):
        folder.mkdir()
        self.folder, self.said = folder, io.StringIO()
        self._number, self._files, self._restarts = number, {}, cluster.restarts
        self.become(cluster)
        announcer = Announcer(folder, on_hang, stream=self.said)
        self.watcher = Watcher(folder, f"run{number}", folder, announcer, clock, monitoring)

    def become(self, cluster):
        """Its ranks jump to where that cluster's stand. They are new ones after a restart."""
        for rank in cluster.ranks_of(self._number):
            if cluster.restarts != self._restarts:
                self.kill(rank)
            path = self.folder / f"{rank}-{cluster.restarts}.rsdump"
            file = self._files[rank][0] if rank in self._files else path.open("w+b", buffering=0)
            fcntl.flock(file, fcntl.LOCK_EX)
            status, dump = os.fstat(file.fileno()), cluster.dump_of(rank)
            here = {"host": socket.gethostname(), "boot": boot_id()}
            dump.identity |= {"inode": [status.st_dev, status.st_ino], **here}
            dump.write(path)
            (heartbeat,) = struct.unpack("<Q", os.pread(file.fileno(), 8, _HEARTBEAT_AT))
            self._files[rank] = file, heartbeat
        self._restarts = cluster.restarts

    def kill(self, rank):
        self._files.pop(rank)[0].close()

    def show_step(self, step):
        for file, _ in self._files.values():
            os.pwrite(file.fileno(), struct.pack("<q", step), _STEP_AT)

    def show_activity(self, count):
        """For the time before it stands still. The rings show no more than that they are in use."""
        for file, _ in self._files.values():
            os.pwrite(file.fileno(), struct.pack("<Q", count), _ACTIVITY_AT)

    def stand_still(self, seconds):
        for file, heartbeat in self._files.values():
            os.pwrite(
                file.fileno(), struct.pack("<Q", heartbeat + int(seconds * 1e9)), _HEARTBEAT_AT
            )

    def close(self):
        for file, _ in self._files.values():
            file.close()
        self.watcher.finish()
