"""Plays a tensor-, pipeline- and data-parallel job with blocking collectives, and faults in it."""

import collections
import random
from dataclasses import dataclass, field
from typing import NamedTuple

from rankscope.core.model.collectives import Op, State
from support.synthetic_dumps import SECOND, SyntheticDump

MILLISECOND = 10**6
FAULTS = (
    "stall",
    "raise",
    "segfault",
    "kill",
    "exit",
    "op",
    "dtype",
    "shape",
    "reduce_op",
    "skip",
    "swap",
    "slow",
)
_ENDS_THE_RANK = ("stall", "raise", "segfault", "kill", "exit")
_LOST = "[gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:4000"


class Call(NamedTuple):
    op: Op
    group: str
    members: range
    line: int
    peer: int = -1
    dtype: str = "float32"
    size: int = 64
    reduce_op: str = "sum"


class Fault(NamedTuple):
    kind: str
    rank: int
    step: int
    position: int = 0
    """Which of the step's calls it strikes."""


@dataclass
class Simulation:
    tensor: int = 1
    pipeline: int = 1
    data: int = 4
    steps: int = 12
    faults: tuple = ()
    seed: int = 0
    ranks_per_host: int = 8
    ring_capacity: tuple = (1 << 14, 1 << 14)
    clock_errors: dict = field(default_factory=dict)
    """For each host's number, its offset and drift."""
    work: int = 20 * MILLISECOND
    connections_break: bool = True
    """As on gloo. On NCCL, ranks go on waiting for one that has died."""
    hides_errors: bool = False
    """The job answers a broken connection with an error of its own."""

    def write(self, folder, *, without=()):
        folder.mkdir(exist_ok=True)
        chooser = random.Random(self.seed)
        for dump in self.play():
            if dump.rank not in without:  # under names that sort in no useful order
                dump.write(folder / f"{chooser.getrandbits(48):012x}.rsdump")
        return folder

    def play(self):
        self.world = self.tensor * self.pipeline * self.data
        self._random = random.Random(self.seed)
        self._arrived = collections.defaultdict(dict)
        self._ranks = [_SimulatedRank(self, number) for number in range(self.world)]
        ready = collections.deque(self._ranks)
        while ready:
            ready.extend(self._advance(ready.popleft()))
        return self._conclude()

    @property
    def has_finished(self):
        return all(rank.fate == "finished" for rank in self._ranks)

    def _advance(self, rank):
        """Issues its next call, and returns the ranks that this lets go on."""
        call = rank.next_call(self._random)
        if call is None:
            return []
        key, size = rank.issue(call)
        meeting = self._arrived[key]
        meeting[rank] = call
        agreed = len({(one.op, one.size) for one in meeting.values()}) == 1 or call.peer >= 0
        if len(meeting) < size or not agreed:
            return []
        end = max(one.time for one in meeting) + MILLISECOND
        for one in meeting:
            one.finish(end + self._random.randrange(MILLISECOND // 10))
        return list(self._arrived.pop(key))

    def _conclude(self):
        fates = {rank.fate for rank in self._ranks} & set(_ENDS_THE_RANK[1:])
        breaks = bool(fates) and self.connections_break
        loses = [self._random.random() < 0.5 and breaks for _ in self._ranks]
        # A launcher stops the others after a failure, which an exit with status 0 is not.
        is_cut_off = any(rank.waiting and loses[at] for at, rank in enumerate(self._ranks))
        is_stopped = breaks and (is_cut_off or fates != {"exit"})
        end = max(rank.time for rank in self._ranks) + (2 if is_stopped else 15) * SECOND
        for rank, loses_connection in zip(self._ranks, loses, strict=True):
            rank.conclude(end, loses_connection)
        return [rank.dump for rank in self._ranks]

    def calls_of_a_step(self, number):
        tensor, stride = self.tensor, self.tensor * self.data
        first, stage = number - number % tensor, number // stride
        everyone = range(self.world)
        replicas = range(stage * stride + number % tensor, (stage + 1) * stride, tensor)
        shards = Call(Op.ALL_REDUCE, f"tp{first}", range(first, first + tensor), 11)
        before, after = stage > 0, stage < self.pipeline - 1
        calls = [
            before and Call(Op.RECV, "0", everyone, 10, number - stride),
            tensor > 1 and shards,
            after and Call(Op.SEND, "0", everyone, 12, number + stride),
            after and Call(Op.RECV, "0", everyone, 13, number + stride),
            tensor > 1 and shards._replace(line=14, size=32),
            before and Call(Op.SEND, "0", everyone, 15, number - stride),
            self.data > 1 and Call(Op.ALL_REDUCE, f"dp{replicas[0]}", replicas, 16, size=4096),
            Call(Op.ALL_REDUCE, "0", everyone, 17, size=1),
        ]
        return [call for call in calls if call]


class _SimulatedRank:
    def __init__(self, job, number):
        self.job, self.number, self.time, self.fate, self.waiting = job, number, SECOND, None, False
        host = number // job.ranks_per_host
        offset, drift = job.clock_errors.get(host, (0, 0.0))
        capacity = job._random.randint(*job.ring_capacity)
        self.dump = SyntheticDump(
            number, job.world, f"node{host}", offset, drift, ring_capacity=capacity
        )
        self._faults = [fault for fault in job.faults if fault.rank == number]
        self._counts = collections.Counter()
        self._usual = job.calls_of_a_step(number)
        for call in self._usual:
            self.dump.group(call.group, call.members)
        self._calls = self._program()

    def next_call(self, chooser):
        call = next(self._calls, None)
        # Later stages do more work, which is no fault.
        stage = self.number // (self.job.tensor * self.job.data)
        self.time += int(
            self.job.work * (1 + stage % 3) * chooser.uniform(0.9, 1.1) / len(self._usual)
        )
        return call

    def _program(self):
        for step in range(self.job.steps):
            began, calls = self.time, list(self._usual)
            for fault in self._faults:
                if fault.kind == "slow" and step >= fault.step:
                    self.time += self.job.work * 8 * self.job.pipeline
                elif fault.step == step:
                    calls = _struck(calls, fault)
            for call in calls:
                if isinstance(call, Fault):
                    self.fate = call.kind
                    return
                yield call
            self.dump.steps.append((began, self.time, step, 0))
            self.dump.step += 1
        yield Call(Op.BARRIER, "0", range(self.job.world), 20)
        self.fate = "finished"

    def issue(self, call):
        dump, is_message = self.dump, call.peer >= 0
        group = dump.group(call.group, call.members)
        counter = (call.op, call.peer) if is_message else group
        self._counts[counter] += 1
        seq = dump.issued[counter] = self._counts[counter]
        arguments = dump.call(call.dtype, (call.size,), "" if is_message else call.reduce_op)
        stack = self._stack(
            call.line,
            ("/lib/site-packages/torch/distributed/distributed_c10d.py", 9, call.op.label),
        )
        row = (self.time, self.time, 0, seq, group, arguments, stack, dump.step, dump.pid)
        dump.collectives.append((*row, call.peer, 0, call.op, State.STARTED, 0))
        dump.main_stack, self.waiting = (stack, self.time), True
        if not is_message:
            return (call.group, seq), len(call.members)
        return (
            *((self.number, call.peer) if call.op is Op.SEND else (call.peer, self.number)),
            seq,
        ), 2

    def finish(self, time):
        row = self.dump.collectives[-1]
        self.dump.collectives[-1] = (*row[:2], time, *row[3:-2], State.DONE, 0)
        self.time, self.waiting = time, False

    def conclude(self, end, loses_connection):
        dump = self.dump
        dump.last_seen = end if self.waiting or self.fate == "stall" else self.time
        if not self.waiting:
            dump.main_stack = (self._stack(30), self.time)
        if self.fate in ("finished", "exit"):
            dump.exit = (self.time, 0, self._stack(30) if self.fate == "exit" else 0)
        elif self.fate == "raise":
            dump.note(
                "exception", self.time, type="KeyError", message="'label'", stack=self._stack(30)
            )
        elif self.fate == "segfault":
            dump.signal = (self.time, 11, 0, self._stack(30))
        elif self.fate == "kill":
            dump.note("ended", self.time, by_watcher=True)
        elif self.waiting and loses_connection:
            self.finish(end)
            hidden = self.job.hides_errors
            message, stack = ("failed", self._stack(35)) if hidden else (_LOST, dump.main_stack[0])
            dump.note("exception", end, type="RuntimeError", message=message, stack=stack)
        else:
            dump.signal = (end, 15, 1, 0)

    def _stack(self, line, *inner):
        return self.dump.stack(
            ("/srv/train.py", 40, "<module>"), ("/srv/train.py", line, "train"), *inner
        )


def _struck(calls, fault):
    at = fault.position % len(calls)
    if fault.kind in _ENDS_THE_RANK:
        return [*calls[:at], fault, *calls[at:]]
    if fault.kind == "swap":
        at = min(at, len(calls) - 2)
        return calls if at < 0 else [*calls[:at], calls[at + 1], calls[at], *calls[at + 2 :]]
    collectives = [index for index, call in enumerate(calls) if getattr(call, "peer", 0) < 0]
    if not collectives:
        return calls
    at = collectives[fault.position % len(collectives)]
    changes = {
        "op": {"op": Op.BROADCAST, "line": 31},
        "dtype": {"dtype": "int32"},
        "shape": {"size": 7},
        "reduce_op": {"reduce_op": "max"},
    }
    changed = [calls[at]._replace(**changes[fault.kind])] if fault.kind in changes else []
    return [*calls[:at], *changed, *calls[at + 1 :]]


def random_job(seed, fault_count):
    chooser = random.Random(f"{seed} {fault_count}")
    largest = 512 if seed % 100 == 0 else 64 if seed % 10 == 0 else 16
    while True:
        sizes = (
            chooser.choice([1, 1, 2, 4, 8]),
            chooser.choice([1, 1, 2, 3, 4]),
            chooser.choice([1, 2, 3, 4, 8, 16]),
        )
        world = sizes[0] * sizes[1] * sizes[2]
        if 2 <= world <= largest and (largest < 512 or world == 512):
            break
    faults = tuple(
        Fault(chooser.choice(FAULTS), rank, chooser.randint(4, 9), chooser.randrange(8))
        for rank in chooser.sample(range(world), fault_count)
    )
    errors = {
        host: (chooser.randint(-5000, 5000) * MILLISECOND, chooser.uniform(-50e-6, 50e-6))
        for host in range(64)
    }
    job = Simulation(
        *sizes,
        steps=20,
        faults=faults,
        seed=seed,
        ring_capacity=chooser.choice([(200, 200), (24, 90)]),
        clock_errors=errors,
        connections_break=chooser.random() < 0.5,
        hides_errors=seed % 3 == 1,
    )
    missing = chooser.sample(range(world), chooser.choice([0, 0, 1, world // 4]))
    return job, missing
