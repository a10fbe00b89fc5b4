"""A hand-built run with something on every screen of the terminal UI, at any size.

In its last step the last rank but one calls all_gather where the others call all_reduce. It was
also slow, and it leaks. The findings are hand-built too, so no analyzer's wording gets in.
"""

import os
from pathlib import Path

import numpy as np

from rankscope.core.model import tables, values
from rankscope.core.model.collectives import Call, Group, Op, Progress, State, TensorSpec
from rankscope.core.model.finding import Finding, Focus, Machine, locate
from rankscope.core.model.frames import Frame
from rankscope.core.model.memory_tables import HOLDERS, PEAKS
from rankscope.core.model.phase import Phase
from rankscope.core.model.process import Ending, Fate, Process, ThreadState
from rankscope.core.model.run import Run
from rankscope.core.model.tables import HOST_DEVICE, SpanKind
from rankscope.core.text import name_ranks
from rankscope.core.timing.phases import PHASES
from rankscope_sanitizer.memory import tables as memory_tables

MS = 10**6
STEP = 100 * MS
BEGAN = 1_700_000_000 * 10**9
THREAD = 7
HAS_LOSS = 1

SOURCE = """\
import torch.distributed as dist


def sync_stats(stats, parts):
    if stats.isnan().any():
        dist.all_gather(parts, stats)
    else:
        dist.all_reduce(stats)


def main():
    for batch in loader:
        loss = model(batch)
        history.append(loss)
        loss.backward()
        sync_stats(stats, parts)


main()
"""
_TORCH = "/env/lib/python3.11/site-packages/torch"


class Job:
    """`run` and `findings` are what the app is handed."""

    def __init__(self, folder, ranks=4, steps=40, operators=12, fate=Fate.VANISHED, names=""):
        """`operators` in each step. `names` is appended to every name that an input supplies."""
        self.script = Path(folder, "train.py")
        self.script.write_text(SOURCE)
        os.utime(self.script, (1, 1))
        self.steps, self.odd, self.names = steps, ranks - 2, names
        self.run = run = Run()
        run.world_size, run.formats = ranks, ["hand-built run"]
        self.group = run.groups.intern(Group("0", tuple(range(ranks)), 0, "default_pg" + names))
        self._operators = self._operator_rows(operators)
        for number in range(ranks):
            self._add_rank(number, fate)
        self.findings = self._findings()

    def __call__(self, progress):
        return self.run, self.findings

    def stack(self, line, *library):
        file = str(self.script)
        own = [Frame(file, line, "main" + self.names), Frame(file, 19, "<module>")]
        if line < 10:
            own[:1] = [Frame(file, line, "sync_stats" + self.names), own[0]._replace(line=16)]
        return (*(Frame(f"{_TORCH}/distributed/c10d.py", 90, name) for name in library), *own)

    def last_stack(self, number):
        line, op = (6, "all_gather") if number == self.odd else (8, "all_reduce")
        return self.stack(line, op, "wrapper", "dispatch")

    def _add_rank(self, number, fate):
        rank, is_odd = self.run.rank(number), number == self.odd
        now = BEGAN + (self.steps + 5) * STEP
        host = f"node{number // 8:03}{self.names}"
        rank.process = Process(
            host=host,
            pid=4000 + number,
            clock="clock",
            started=BEGAN,
            last_seen=now,
            step=self.steps,
        )
        rank.ending = Ending(fate, stopped_by_us=fate is not Fate.RUNNING)
        rank.threads = [ThreadState(THREAD, "MainThread", self.last_stack(number), True, now)]
        rank.thread_names = {THREAD: "MainThread" + self.names}
        rank.progress = {self.group: Progress(2 * self.steps + 1, 2 * self.steps)}
        steps = tables.STEPS.rows(self.steps)
        steps["step"], steps["detailed"] = np.arange(self.steps), 1
        steps["start"] = BEGAN + np.arange(self.steps) * STEP
        steps["end"] = steps["start"] + STEP
        rank.provide("steps", steps)
        rank.provide("collectives", self._collectives(number))
        rank.provide("operators", self._operators)
        rank.provide("samples", self._samples())
        self._add_memory(rank, steps, is_odd)

    def _collectives(self, number):
        run, index = self.run, np.arange(2 * self.steps + 1)
        rows = tables.COLLECTIVES.rows(len(index))
        rows["seq"], rows["step"], rows["group"] = index + 1, index // 2, self.group
        rows["op"], rows["state"], rows["thread"] = Op.ALL_REDUCE, State.DONE, THREAD
        is_late = (number == self.odd) & (index >= self.steps)
        began = BEGAN + index // 2 * STEP
        rows["start"] = began + np.where(index % 2, 92, np.where(is_late, 88, 55)) * MS
        rows["end"] = began + np.where(index % 2, 94, 90) * MS
        rows["issued"] = rows["start"]
        large, small = (TensorSpec("float32", (size,)) for size in (4096, 8))
        rows["call"] = run.calls.intern(Call((small,)))
        rows["call"][:-1:2] = run.calls.intern(Call((large,)))
        rows["stack"] = run.stacks.intern(self.stack(8, "all_reduce", "wrapper", "dispatch"))
        rows["stack"][:-1:2] = run.stacks.intern(self.stack(15, "backward"))
        rows["stack"][-1] = run.stacks.intern(self.last_stack(number))
        rows["state"][-1], rows["end"][-1] = State.STARTED, tables.UNKNOWN
        rows["op"][-1] = Op.ALL_GATHER if number == self.odd else Op.ALL_REDUCE
        return rows

    def _operator_rows(self, each):
        """Pairs of an outer operator and an inner one."""
        run, index = self.run, np.arange(self.steps * each)
        rows, slot = tables.OPERATORS.rows(len(index)), 100 * MS // each
        pair, is_inner = index % each // 2, index % 2
        rows["step"], rows["thread"], rows["kind"] = index // each, THREAD, SpanKind.OPERATOR
        rows["start"] = BEGAN + index // each * STEP + pair * slot + is_inner * slot // 8
        rows["end"] = rows["start"] + slot * (7 - 2 * is_inner - pair % 3) // 8
        names = ("linear", "addmm", "relu", "clamp_min", "dropout", "bernoulli_")
        ids = np.array([run.strings.intern(f"aten::{name}{self.names}") for name in names])
        modules = np.array([run.strings.intern(f"Net.{name}") for name in ("fc", "act", "drop")])
        rows["name"], rows["module"] = ids[index % each % 6], modules[pair % 3]
        rows["stack"] = run.stacks.intern(self.stack(13))
        return rows

    def _samples(self):
        stacks = [self.stack(13, "forward"), self.stack(15, "backward"), self.stack(8, "wrapper")]
        ids = np.array([self.run.stacks.intern(stack) for stack in stacks])
        index = np.arange(2 * self.steps)
        rows = tables.SAMPLES.rows(len(index))
        rows["start"] = rows["end"] = BEGAN + index * tables.SAMPLE_PERIOD_NS
        rows["count"], rows["thread"], rows["step"] = 1, THREAD, index // 2
        rows["stack"] = ids[np.array([0, 1, 0, 1, 0, 2])[index % 6]]
        return rows

    def _add_memory(self, rank, steps, leaks):
        growth = (steps["step"].astype(np.int64) << 21) * leaks
        rows = tables.MEMORY.rows(len(steps))
        rows["time"], rows["step"], rows["device"] = steps["end"], steps["step"], HOST_DEVICE
        rows["allocated"] = (32 << 20) + growth
        rank.provide("memory", rows)
        usage = memory_tables.USAGE.rows(len(steps))
        usage["time"], usage["step"], usage["turn"] = rows["time"], rows["step"], rows["step"] + 1
        usage["tensors"], usage["resident"] = rows["allocated"], (300 << 20) + growth
        usage["descriptors"], usage["threads"] = 20, 9
        rank.provide("usage", usage)
        stacks = [self.run.stacks.intern(self.stack(line)) for line in (13, 15)]
        holders = HOLDERS.rows(2)
        holders["stack"], holders["device"] = stacks, HOST_DEVICE
        holders["bytes"] = holders["sampled_bytes"] = [(2 << 20) + growth[-1], 30 << 20]
        holders["blocks"] = holders["sampled_blocks"] = [len(steps) if leaks else 1, 4]
        rank.provide("holders", holders)
        track = memory_tables.HOST_TRACKS.rows(len(steps))
        track["turn"], track["amount"], track["stack"] = usage["turn"], growth, stacks[0]
        rank.provide("host_tracks", track)

    def _findings(self):
        odd, others = self.odd, [number for number in self.run.ranks if number != self.odd]
        last = self.run.ranks[odd].collectives[-1]
        mismatch = Finding(
            "mismatch",
            f"Rank {odd} called all_gather where {name_ranks(others)} called all_reduce",
            self.steps,
            (odd,),
            victims=tuple(others),
            locations=locate(*({n: self.last_stack(n) for n in side} for side in ([odd], others))),
            evidence=(f"group default_pg, collective {last['seq']}", "", f"Evidence.{self.names}"),
            advice=f"Make the condition the same on every rank.{self.names}",
            machines=(Machine(odd, self.run.ranks[odd].process.host, 4000 + odd, None),),
            _focus=Focus(int(last["issued"]), odd, self.group, int(last["seq"])),
        )
        leak = Finding(
            "leak",
            f"Rank {odd} keeps 2 MiB more in each step",
            1,
            (odd,),
            locations=locate({odd: self.stack(13)}),
        )
        slow = Finding("straggler", f"Rank {odd} is slow", self.steps // 2, (odd,))
        hint = Finding(
            "hint",
            f"Dropout takes a quarter of the forward pass{self.names}",
            advice="Fuse it.",
            _focus=Focus(BEGAN + 3 * STEP + 20 * MS, odd),
        )
        return [mismatch, leak, slow, hint]


class Training(Job):
    """A job that is still running and has no fault, with spans, phases, values and a peak.

    Step 13 is slow, in line 15. Step 20 evaluates, step 30 saves, and from step 45 all take longer.
    """

    def __init__(self, folder, ranks=4, steps=70, waited=0):
        """The odd rank has yet to reach the last call, in which the others have `waited`."""
        super().__init__(folder, ranks, steps, fate=Fate.RUNNING)
        self.findings = []
        lengths = np.where(np.arange(steps + 9) < 45, 100, 160) + np.arange(steps + 9) * 7 % 5
        lengths[[0, 13, 20, 30]] = 2000, 900, 300, 400
        self._ends = np.append(0, np.cumsum(lengths)) * MS
        for rank in self.run:
            self._add_training(rank)
            self._stretch(rank)
            self._stop(rank, waited)

    def _add_training(self, rank):
        run, index = self.run, np.arange(self.steps)
        began = BEGAN + index * STEP
        rank.steps["detailed"] = index % 17 == 0
        operators = self._operators[self._operators["step"] % 17 == 0]
        layers = [
            f"Net.layers.{layer}.{name}" for layer in (0, 1) for name in ("fc", "act", "drop")
        ]
        modules = np.array([run.strings.intern(name) for name in layers])
        operators["module"] = modules[np.arange(len(operators)) % 12 // 2]
        operators["shapes"] = run.strings.intern("float32[16, 64]")
        rank.provide("operators", operators)
        spans = tables.SPANS.rows(2 * self.steps)
        spans["start"], spans["step"], spans["thread"] = began.repeat(2), index.repeat(2), THREAD
        spans["end"] = spans["start"] + np.tile([54, 48], self.steps) * MS
        spans["name"] = np.tile([*map(run.strings.intern, ("train", "forward"))], self.steps)
        rank.provide("spans", spans)
        phases = PHASES.rows(2)
        phases["step"], phases["kind"] = (20, 30), (Phase.EVALUATION, Phase.CHECKPOINT)
        phases["start"], phases["end"] = began[[20, 30]] + MS, began[[20, 30]] + 40 * MS
        rank.provide("phases", phases)
        recorded = values.STEP_VALUES.rows(self.steps)
        recorded["step"], recorded["flags"], recorded["scale"] = index, HAS_LOSS, -1
        recorded["loss"] = 9 / (3 + index) + 2 * (index == 52) * (rank.number == 1)
        recorded["gradient"], recorded["weight"], recorded["rate"] = 1 + index % 3, 40, 0.001
        recorded["update"] = -1
        rank.provide("training_steps", recorded)
        peak = PEAKS.rows(1)
        peak["time"], peak["step"], peak["device"] = began[60], 60, HOST_DEVICE
        peak["allocated"], peak["number"] = rank.memory["allocated"].max(), 1
        rank.provide("peaks", peak)

    def _stretch(self, rank):
        def stretched(times):
            even = np.arange(len(self._ends)) * STEP
            moved = BEGAN + np.interp(times - BEGAN, even, self._ends).astype(np.int64)
            return np.where(times > 0, moved, times)

        timed = (tables.STEPS, tables.COLLECTIVES, tables.OPERATORS, tables.SPANS, tables.MEMORY)
        for table in (*timed, PHASES, memory_tables.USAGE, PEAKS):
            rows = rank.table(table)
            for column in {"start", "end", "issued", "time"} & set(rows.dtype.names):
                rows[column] = stretched(rows[column])
        times = np.arange(0, self._ends[self.steps], tables.SAMPLE_PERIOD_NS)
        samples = tables.SAMPLES.rows(len(times))
        samples["start"] = samples["end"] = BEGAN + times
        samples["count"], samples["thread"] = 1, THREAD
        samples["step"] = self._ends.searchsorted(times, "right") - 1
        forward, backward = (self.run.stacks.intern(self.stack(line)) for line in (13, 15))
        samples["stack"] = np.where(samples["step"] == 13, backward, forward)
        rank.provide("samples", samples)

    def _stop(self, rank, waited):
        rows, stack = rank.collectives, self.stack(8, "all_reduce", "wrapper", "dispatch")
        since = int(rows["issued"][-1])
        if rank.number == self.odd:
            rank.provide("collectives", rows[:-1])
            rank.progress, stack = (
                {self.group: Progress(len(rows) - 1, len(rows) - 1)},
                self.stack(13),
            )
        rank.threads = [ThreadState(THREAD, "MainThread", stack, True, since)]
        rank.process.last_seen = since + waited + MS
