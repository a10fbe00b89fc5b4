"""Dumps of a job with many ranks whose rings are full, written in a few milliseconds each."""

import numpy as np

from rankscope.core.model.collectives import Op, State
from support.synthetic_dumps import COLLECTIVE_COLUMNS, SECOND, SyntheticDump, record_type

PER_STEP = 8
APART = 5 * 10**6
DELAY = 10 * 10**6
CULPRIT = 77
TENSOR_PARALLEL = 2


def write_job(folder, world, fault=None, *, calls=20_000, ring_capacity=1 << 14):
    """Tensor-, data- and world-wide collectives on hosts of 8.

    With a `fault`, CULPRIT does one thing. "stall": it never makes the last call. "straggler": it
    is late for the last call of each step. "mismatch": it passes another size, long before the end.
    """
    folder.mkdir()
    for rank in range(world):
        host = rank // 8
        dump = SyntheticDump(rank, world, f"node{host}", offset=host * 10**6)
        dump.ring_capacity = ring_capacity
        is_culprit = rank == CULPRIT
        rows = _collectives(dump, calls - (is_culprit and fault == "stall"))
        step_length = PER_STEP * APART
        if fault == "straggler":
            step_length += DELAY
            is_last = np.arange(len(rows)) % PER_STEP == PER_STEP - 1
            for name in ("issued", "start", "end"):
                is_delayed = is_last & (is_culprit or name == "end")
                rows[name] += ((rows["step"] + is_delayed).astype(int) * DELAY).astype(np.uint64)
        elif fault == "mismatch" and is_culprit:
            rows["call"][PER_STEP * (calls // PER_STEP // 2) - 1] = dump.call(
                "float32", (99,), "sum"
            )
        dump.collectives, dump.step = rows, int(rows["step"][-1])
        ends = SECOND + np.arange(dump.step + 1) * step_length
        dump.steps = [(ends[step], ends[step + 1], step, 0) for step in range(dump.step)]
        _end(dump, rows, is_stuck=fault == "stall")
        dump.write(folder / f"{rank}.rsdump")
    return folder


def _collectives(dump, count):
    rank, world = dump.rank, dump.world_size
    shard = rank % TENSOR_PARALLEL
    shards = dump.group(f"tp{rank - shard}", range(rank - shard, rank - shard + TENSOR_PARALLEL))
    replicas = dump.group(f"dp{shard}", range(shard, world, TENSOR_PARALLEL))
    everyone = dump.group("0", range(world))
    index = np.arange(count)
    place = index % PER_STEP
    rows = np.zeros(count, record_type(COLLECTIVE_COLUMNS))
    rows["group"] = np.array([shards] * 4 + [replicas] * 3 + [everyone])[place]
    for group in (shards, replicas, everyone):
        dump.issued[group] = int((rows["group"] == group).sum())
        rows["seq"][rows["group"] == group] = np.arange(dump.issued[group]) + 1
    outer = [("/srv/train.py", line, f"level{line}") for line in range(20)]
    stacks = [dump.stack(*outer, ("/srv/model.py", line, "forward")) for line in range(PER_STEP)]
    rows["stack"] = np.array(stacks)[place]
    sizes = range(1, PER_STEP + 1)
    rows["call"] = np.array([dump.call("float32", (size,), "sum") for size in sizes])[place]
    jitter = np.random.default_rng(rank).integers(0, APART // 10, count)
    rows["issued"] = rows["start"] = SECOND + index * APART + jitter
    rows["end"] = SECOND + index * APART + APART // 2
    rows["step"], rows["peer"], rows["thread"] = index // PER_STEP, -1, dump.pid
    rows["op"], rows["state"] = Op.ALL_REDUCE, State.DONE
    return rows


def _end(dump, rows, is_stuck):
    last_call = int(rows["issued"][-1])
    dump.main_stack = (int(rows["stack"][0]), last_call)
    dump.last_seen = last_call + (60 if is_stuck else 1) * SECOND
    if not is_stuck:
        dump.exit = (dump.last_seen, 0)
    elif dump.rank != CULPRIT:
        rows["state"][-1], rows["end"][-1] = State.STARTED, 0
