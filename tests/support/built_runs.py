"""Small hand-built runs, for situations that no CPU job produces or that are quicker stated."""

import os

import numpy as np

import rankscope
from rankscope.core.inputs.error_messages import with_cause
from rankscope.core.model.collectives import (
    Call,
    CollectiveFlag,
    Group,
    Op,
    Progress,
    State,
    TensorSpec,
)
from rankscope.core.model.frames import Frame
from rankscope.core.model.kernel_waits import KernelWait
from rankscope.core.model.process import Capability, Ending, Fate, Process, ThreadState
from rankscope.core.model.run import Run
from rankscope.core.model.tables import COLLECTIVES

SECOND = 10**9
NOW = 1000 * SECOND
IN_TORCH = Frame("/env/site-packages/torch/distributed/distributed_c10d.py", 1, "all_reduce")


def line(number):
    return Frame("/srv/train.py", number, "main")


def script(folder, source):
    """Writes it as older than any run, and returns a function from line numbers to its frames."""
    path = folder / "train.py"
    path.write_text(source)
    os.utime(path, (0, 0))
    return lambda number: Frame(str(path), number, "main")


def tensor(*shape, dtype="float32"):
    return TensorSpec(dtype, shape)


class BuiltRun:
    """A live job on one host, whose ranks have done nothing for the last 900 seconds."""

    def __init__(self, world_size):
        self.run = Run()
        self.run.world_size = world_size
        self.everyone = range(world_size)
        self._rows = {number: [] for number in self.everyone}
        for number in self.everyone:
            rank = self.run.rank(number)
            rank.capabilities = Capability.HEARTBEAT | Capability.SPLITS
            rank.process = Process(host="host", pid=100 + number, clock="host", last_seen=NOW)
            rank.ending = Ending(Fate.RUNNING)

    def issue(
        self,
        ranks,
        op=Op.ALL_REDUCE,
        *,
        at=10,
        state=State.DONE,
        call=None,
        members=None,
        on_device=False,
        captured=False,
        **fields,
    ):
        members = tuple(members or self.everyone)
        group = self.run.groups.intern(Group(str(members), members))
        for number in members:
            self.run.ranks[number].progress.setdefault(group, Progress(0))
        for number in ranks:
            rank, row = self.run.ranks[number], COLLECTIVES.rows(1)
            if "seq" not in fields and not captured:
                rank.progress[group] = Progress(rank.progress[group].issued + 1)
            values = {
                "issued": 100 * SECOND + len(self._rows[number]),
                "seq": -1 if captured else rank.progress[group].issued,
                "group": group,
                "op": op,
                "state": state,
                "call": self.run.calls.intern(call or Call((tensor(8),), (tensor(8),))),
                "stack": self.run.stacks.intern((IN_TORCH, line(at))),
                "flags": CollectiveFlag.ON_DEVICE * on_device | CollectiveFlag.CAPTURED * captured,
                **fields,
            }
            for name, value in values.items():
                row[name] = value
            self._rows[number].append(row)
        return self

    def stands_at(self, ranks, *frames, blocker=None, other_end=()):
        for number in ranks:
            pid = 100 + number
            wait = blocker and KernelWait(pid, 0, blocker, list(other_end))
            thread = ThreadState(pid, "", frames, True, 100 * SECOND, kernel_wait=wait)
            self.run.ranks[number].threads = [thread]
        return self

    def ends(self, ranks, fate, after, **details):
        """`after` seconds from its last call."""
        for number in ranks:
            rank = self.run.ranks[number]
            rank.process.last_seen = int((100 + after) * SECOND)
            rank.ending = Ending(fate, rank.process.last_seen, **details)
        return self

    def raises(self, ranks, message, *stack, after=0):
        error = {"error_type": "RuntimeError", "message": message, "stack": stack}
        return self.ends(ranks, Fate.EXCEPTION, after, **error)

    def findings(self):
        for rank in self.run:
            rank.ending = with_cause(rank.ending)
        for number, rows in self._rows.items():
            if number in self.run.ranks:
                self.run.ranks[number].provide(
                    "collectives", np.concatenate([COLLECTIVES.rows(), *rows])
                )
        return [one for one in rankscope.analyze(self.run) if one.severity != "info"]

    def verdicts(self):
        return [(one.kind, one.culprits, one.suspects) for one in self.findings()]
