"""Builds the timeline of a run by hand. Times are microseconds from a fixed moment."""

from collections import defaultdict

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.collectives import Call, CollectiveFlag, Group, Op, State, TensorSpec
from rankscope.core.model.frames import Frame
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, DeviceKind, SpanKind

ORIGIN = 1_700_000_000 * 10**9
US = 1000
MAIN_THREAD = 100


class RankBuilder:
    def __init__(self, run, number, clock, skew):
        self.run, self.rank, self.skew = run, run.rank(number), skew
        self.rank.process.pid, self.rank.process.clock = MAIN_THREAD, clock
        self.rows = defaultdict(list)

    def time(self, microseconds):
        return ORIGIN + round((microseconds + self.skew) * US)

    def add(self, table, start, end, **columns):
        self.rows[table].append({"start": self.time(start), "end": self.time(end), **columns})

    def step(self, number, start, end, detailed=True):
        self.add(tables.STEPS, start, end, step=number, detailed=detailed)

    def stack(self, *lines):
        """Lines of train.py, innermost first."""
        return self.run.stacks.intern(tuple(Frame("/job/train.py", at, "main") for at in lines))

    def host(self, name, start, end, kind=SpanKind.OPERATOR, lines=(), module="", **columns):
        self.add(
            tables.SPANS if kind < SpanKind.OPERATOR else tables.OPERATORS,
            start,
            end,
            name=self.run.strings.intern(name),
            module=self.run.strings.intern(module),
            stack=self.stack(*lines),
            kind=kind,
            **{"thread": MAIN_THREAD, **columns},
        )

    def sample(self, start, end, count, *lines, function="main"):
        """Stack samples of the training thread."""
        frames = tuple(Frame("/job/train.py", line, function) for line in lines)
        stack = self.run.stacks.intern(frames)
        self.add(tables.SAMPLES, start, end, count=count, thread=MAIN_THREAD, stack=stack)

    def launch(self, at, name="cudaLaunchKernel", takes=2):
        """Returns the correlation id."""
        correlation = len(self.rows[tables.OPERATORS]) + 1
        self.host(name, at, at + takes, SpanKind.RUNTIME, correlation=correlation)
        return correlation

    def kernel(self, name, start, end, launched=None, stream=7, **columns):
        if launched is not None:
            columns["correlation"] = self.launch(launched)
        columns = {"kind": DeviceKind.KERNEL, "stream": stream, **columns}
        self.add(tables.DEVICE_EVENTS, start, end, name=self.run.strings.intern(name), **columns)

    def collective(self, start, end, op=Op.ALL_REDUCE, floats=1 << 20, gpu=False, **columns):
        """With `gpu`, also its kernel on stream 20."""
        tensors = (TensorSpec("float32", (floats,)),)
        index = len(self.rows[tables.COLLECTIVES])
        issued = columns.pop("issued", start - 5)
        usual = {"seq": index + 1, "group": 1, "state": State.DONE, "thread": MAIN_THREAD}
        self.add(
            tables.COLLECTIVES,
            start,
            end,
            issued=self.time(issued),
            op=op,
            call=self.run.calls.intern(Call(tensors, tensors)),
            flags=CollectiveFlag.ON_DEVICE if gpu else 0,
            **usual | columns,
        )
        if gpu:
            self.kernel("ncclDevKernel_AllReduce", start, end, issued, 20, collective=index)

    def finish(self):
        for table, events in self.rows.items():
            rows = table.rows(len(events))
            for index, event in enumerate(sorted(events, key=lambda event: event.get("start", 0))):
                for column, value in event.items():
                    rows[column][index] = value
            self.rank.provide(table.name, rows)
        operators, events, steps = self.rank.operators, self.rank.device_events, self.rank.steps
        calls = np.flatnonzero(operators["kind"] == SpanKind.RUNTIME)
        launches = dict(zip(operators["correlation"][calls].tolist(), calls.tolist(), strict=True))
        launches.pop(UNKNOWN, None)
        events["launch"] = [launches.get(one, UNKNOWN) for one in events["correlation"].tolist()]
        for rows in (self.rank.spans, operators) if len(steps) else ():
            rows["step"] = steps["step"][
                np.searchsorted(steps["start"], rows["start"], "right") - 1
            ]
        everything = [
            event for events in self.rows.values() for event in events if "start" in event
        ]
        self.rank.process.started = min(event["start"] for event in everything)
        self.rank.process.last_seen = max(event["end"] for event in everything)


def build_run(*fillers, skews=None):
    """Each function fills one rank. With `skews`, each rank has a clock that is so far ahead."""
    run = Run()
    run.world_size = len(fillers)
    run.groups.intern(Group("default_pg", tuple(range(len(fillers)))))
    for number, fill in enumerate(fillers):
        builder = RankBuilder(
            run, number, None if skews else "shared", skews[number] if skews else 0
        )
        fill(builder)
        builder.finish()
    return run


def each_step(fill, lengths, detailed=lambda step: True):
    """A filler that calls `fill(rank, start, step)` in steps of these lengths, from step 1."""

    def fill_steps(rank):
        start = 0
        for step, length in enumerate(lengths, 1):
            rank.step(step, start, start + length, detailed(step))
            fill(rank, start, step)
            start += length

    return fill_steps
