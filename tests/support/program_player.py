"""Plays a random program with CUDA's timing, and gives the `Run` that its dumps would hold."""

import collections
import random
from dataclasses import dataclass

import numpy as np

from rankscope.core.inputs.error_messages import with_cause
from rankscope.core.model import collectives as model
from rankscope.core.model.collectives import CollectiveFlag, Op, State
from rankscope.core.model.device_marks import MarkKind
from rankscope.core.model.frames import Frame
from rankscope.core.model.kernel_waits import Blocker, KernelWait
from rankscope.core.model.process import Capability, Ending, Fate, Process, ThreadState
from rankscope.core.model.run import Run
from rankscope.core.model.tables import COLLECTIVES, DEVICE_MARKS
from support.random_programs import Call, Instruction, Join

SECOND = 10**9
_C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"
_TIMED_OUT = "Watchdog caught collective operation timeout: WorkNCCL ran for 70000 milliseconds"
_FAULTED = "Process group watchdog thread terminated with exception: CUDA error: illegal access"


@dataclass(eq=False)
class _Issued:
    call: Call
    meeting: tuple
    stack: tuple
    step: int
    seq: int
    issued: int
    start: int = -1
    end: int = -1


@dataclass(eq=False)
class _Mark:
    kind: MarkKind
    stream: int
    stack: tuple
    step: int
    queued: int
    reached: int = -1


def _at(line, *inner):
    return (*inner, Frame("/srv/train.py", line, "main"))


class _Rank:
    def __init__(self, player, number):
        self.player, self.number = player, number
        self.code = collections.deque(player.program.code[number])
        self.streams = collections.defaultdict(collections.deque)
        self.calls, self.marks, self.counts = [], [], collections.Counter()
        self.by_line, self.awaited = {}, None
        self.step, self.stack, self.moved_at = 0, _at(1), 0
        self.fate, self.ended_at = None, -1

    def mark(self, kind, stream):
        mark = _Mark(kind, stream, self.stack, self.step, self.player.now)
        self.marks.append(mark)
        self.streams[stream].append(mark)
        return mark

    def move_host(self):
        if self.fate or (self.awaited and self.awaited.end < 0):
            return False
        if not self.code:
            return self._end("finished")
        item, self.awaited = self.code[0], None
        self.stack, self.moved_at = _at(item.line), self.player.now
        is_sync = isinstance(item, Instruction) and item.name == "sync"
        if len(self.streams[0]) >= (1 if is_sync else self.player.program.queue_length):
            return False
        self.code.popleft()
        if isinstance(item, Call):
            self._issue(item)
        elif isinstance(item, Join):
            self._join(self.by_line.pop(item.call_line, None))
        elif item.name == "step":
            self.step += 1
            self.player.program.has_devices and self.mark(MarkKind.STEP, 0)
        elif item.name in ("kernel", "stuck kernel", "device error"):
            self.streams[0].extend([item.name] * self.player.program.has_devices)
        elif item.name != "sync":
            self._end(item.name)
        return True

    def _end(self, fate):
        self.fate, self.ended_at = fate, self.player.now
        return True

    def _issue(self, call):
        lane = (call.members, call.on_device, call.op in (Op.SEND, Op.RECV))
        self.counts[lane] += 1
        name = call.op.name.lower() if call.mode == "blocking" else "issue"
        self.stack = _at(call.line, Frame(_C10D, 9, name))
        seq = self.counts[lane]
        issued = _Issued(call, (lane, seq), self.stack, self.step, seq, self.player.now)
        self.calls.append(issued)
        self.by_line[call.line] = issued
        if not call.on_device:
            self.player.arrive(self, issued)
        elif call.mode == "side":
            self.streams[1].append(("after", self.mark(MarkKind.BEGIN, 0)))
            self.mark(MarkKind.CALL_BEGIN, 1)
            self.streams[1].append(issued)
            self.mark(MarkKind.CALL_END, 1)
        elif lane[2] or call.mode == "async":
            stream = 2 + hash(lane) % 10**6
            self.streams[stream].extend([("after", self.mark(MarkKind.CALL_BEGIN, 0)), issued])
            self.mark(MarkKind.BACKEND_END, stream)
        else:
            self.mark(MarkKind.CALL_BEGIN, 0)
            self.streams[0].append(issued)
            self.mark(MarkKind.CALL_END, 0)
        if call.mode == "blocking":
            self._join(issued)

    def _join(self, issued):
        if issued and issued.call.on_device:
            self.streams[0].append(("after", issued))
        else:
            self.awaited = issued

    def move_device(self):
        has_moved = False
        for stream in self.streams.values() if self.fate in (None, "stall") else ():
            while stream and self._run(stream[0]):
                stream.popleft()
                has_moved = True
        return has_moved

    def _run(self, work):
        if isinstance(work, _Mark):
            work.reached = self.player.now
        elif isinstance(work, _Issued):
            work.start < 0 and self.player.arrive(self, work)
            return work.end > 0
        elif isinstance(work, tuple):
            return (work[1].reached if isinstance(work[1], _Mark) else work[1].end) > 0
        elif work == "device error" and self.fate is None:
            self._end(work)
        return work not in ("stuck kernel", "device error")


class Player:
    def __init__(self, program, seed):
        self.program, self.now = program, 100 * SECOND
        self._chooser = random.Random(seed)
        self._present = collections.defaultdict(dict)
        self._arrivals = 0
        self.ranks = [_Rank(self, number) for number in range(program.world)]
        moves = [move for rank in self.ranks for move in (rank.move_host, rank.move_device)]
        has_moved = True
        while has_moved:
            arrivals, has_moved = self._arrivals, False
            for move in self._chooser.sample(moves, len(moves)):
                self.now += 10_000
                for _ in range(self._chooser.choice([1, 3, 40])):
                    if not move():
                        break
                    has_moved = True
            has_moved |= arrivals != self._arrivals

    @property
    def has_finished(self):
        return all(rank.fate == "finished" for rank in self.ranks)

    def arrive(self, rank, issued):
        issued.start = self.now
        self._arrivals += 1
        present = self._present[issued.meeting]
        present[rank] = issued
        calls = [each.call for each in present.values()]
        agree = issued.meeting[0][2] or len({(call.op, call.size) for call in calls}) == 1
        are_alive = all(member.fate in (None, "stall") for member in present)
        if len(present) == len(issued.call.members) and agree and are_alive:
            for each in present.values():
                each.end = self.now

    def run(self, *, without=(), rows_kept=None, watchdog=False, asks_kernel=True):
        """The job 70 s later: still there, or just ended by its watchdogs and its launcher."""
        run = Run()
        run.world_size = self.program.world
        for rank in self.ranks:
            if rank.number not in without:
                self._add_rank(run, rank, watchdog, asks_kernel)
                self._add_calls(run, rank, rows_kept)
        for index, group in enumerate(run.groups):
            for number in run.ranks.keys() & group.members:
                run.ranks[number].progress.setdefault(index, model.Progress(0))
        return run

    def _add_rank(self, run, rank, watchdog, asks_kernel):
        end, stack = self.now + 70 * SECOND, rank.stack
        is_watched = any(each.call.on_device and each.end < 0 for each in rank.calls)
        ending = {
            "finished": Ending(Fate.EXITED, rank.ended_at, exit_code=0),
            "exit": Ending(Fate.EXITED, rank.ended_at, stack, exit_code=0),
            "raise": Ending(Fate.EXCEPTION, rank.ended_at, stack, error_type="KeyError"),
            "kill": Ending(Fate.VANISHED, rank.ended_at, stack),
            "device error": Ending(Fate.SIGNAL, rank.ended_at, stack, signal=6, message=_FAULTED),
        }.get(rank.fate, Ending(Fate.RUNNING))
        if watchdog and ending.fate is Fate.RUNNING and rank.fate != "freeze":
            end += self._chooser.randrange(SECOND)
            ending = Ending(Fate.SIGNAL, end, stack, signal=15, sent_by_parent=True)
            if is_watched and self._chooser.random() < 0.7:
                ending = Ending(Fate.SIGNAL, end, stack, signal=6, message=_TIMED_OUT)
        elif watchdog and rank.fate == "freeze":
            ending = Ending(Fate.VANISHED, rank.ended_at, stack)
        last_seen = end if rank.fate in (None, "stall") else rank.ended_at
        added = run.rank(rank.number)
        added.process = Process(
            host="host", pid=100 + rank.number, clock="host", last_seen=last_seen, step=rank.step
        )
        added.capabilities = Capability.HEARTBEAT | Capability.SPLITS
        if self.program.has_devices:
            added.capabilities |= Capability.DEVICE_PROGRESS
        added.ending = with_cause(ending)
        blocker = Blocker.LOCK if rank.awaited else Blocker.NOTHING
        blocker = Blocker.SLEEP if rank.fate == "stall" else blocker
        wait = KernelWait(added.process.pid, 0, blocker, []) if asks_kernel else None
        added.threads = [
            ThreadState(
                added.process.pid,
                "",
                stack,
                True,
                rank.ended_at if rank.fate else self.now,
                kernel_wait=wait,
            )
        ]
        if rank.streams[0] and rank.fate in (None, "stall"):
            rank.marks.append(_Mark(MarkKind.PROBE, 0, (), rank.step, self.now))
        marks = [
            (
                mark.queued,
                mark.reached,
                0,
                mark.stream,
                run.stacks.intern(mark.stack),
                mark.step,
                mark.kind,
            )
            for mark in rank.marks
        ]
        added.provide(DEVICE_MARKS.name, np.array(marks, DEVICE_MARKS.dtype))

    def _add_calls(self, run, rank, rows_kept):
        rows, added = [], run.ranks[rank.number]
        for each in rank.calls:
            call, is_message = each.call, each.meeting[0][2]
            members = tuple(range(self.program.world)) if is_message else call.members
            group = run.groups.intern(model.Group(f"{members}{call.on_device}", members))
            peer = sum(call.members) - rank.number if is_message else -1
            if not is_message:
                added.progress[group] = model.Progress(each.seq)
            tensors = (model.TensorSpec("float32", (call.size,)),)
            state = (
                State.DONE if each.end > 0 else State.STARTED if each.start > 0 else State.QUEUED
            )
            flags = CollectiveFlag.ON_DEVICE | CollectiveFlag.MARKED | CollectiveFlag.END_MARKED
            if call.mode != "async" and not is_message:
                flags |= CollectiveFlag.HOLDS_STREAM
            arguments, stack = (
                run.calls.intern(model.Call(tensors, tensors)),
                run.stacks.intern(each.stack),
            )
            times = (each.issued, each.start, each.end)
            where = (group, arguments, stack, each.step, added.process.pid, peer, 0)
            rows.append((*times, each.seq, *where, call.op, state, flags * call.on_device))
        table = np.array(rows, COLLECTIVES.dtype)
        # A ring drops its oldest rows, apart from those that are still open.
        is_recent = np.arange(len(table)) >= len(table) - (rows_kept or len(table))
        added.provide(COLLECTIVES.name, table[is_recent | (table["state"] != State.DONE)])
