"""How the verdict scales with the number of ranks, when every collective ring is full."""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import paired_ratio, process_cost, report, report_ratio

import rankscope
from rankscope.core.model.collectives import Op, State

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.synthetic_dumps import COLLECTIVE_COLUMNS, SECOND, SyntheticDump, record_type

COLLECTIVES = 20_000  # more than a ring holds
PER_STEP = 8
APART = 5 * 10**6
CULPRIT = 77


def write_job(folder: Path, world: int) -> Path:
    """Tensor-, data- and world-wide collectives on hosts of 8, until one rank stalls."""
    folder.mkdir()
    tensor = 2
    for rank in range(world):
        dump = SyntheticDump(rank, world, f"node{rank // 8}", offset=rank // 8 * 10**6)
        first = rank - rank % tensor
        shards = dump.group(f"tp{first}", range(first, first + tensor))
        replicas = dump.group(f"dp{rank % tensor}", range(rank % tensor, world, tensor))
        everyone = dump.group("0", range(world))
        index = np.arange(COLLECTIVES - (rank == CULPRIT))
        rows = np.zeros(len(index), record_type(COLLECTIVE_COLUMNS))
        place = index % PER_STEP
        rows["group"] = np.array([shards] * 4 + [replicas] * 3 + [everyone])[place]
        for group in (shards, replicas, everyone):
            dump.issued[group] = int((rows["group"] == group).sum())
            rows["seq"][rows["group"] == group] = np.arange(dump.issued[group]) + 1
        outer = [("/srv/train.py", line, f"level{line}") for line in range(20)]
        stacks = [
            dump.stack(*outer, ("/srv/model.py", line, "forward")) for line in range(PER_STEP)
        ]
        rows["stack"] = np.array(stacks)[place]
        rows["call"] = np.array(
            [dump.call("float32", (size + 1,), "sum") for size in range(PER_STEP)]
        )[place]
        jitter = np.random.default_rng(rank).integers(0, APART // 10, len(index))
        rows["issued"] = rows["start"] = SECOND + index * APART + jitter
        rows["end"] = SECOND + index * APART + APART // 2
        rows["step"], rows["peer"], rows["thread"] = index // PER_STEP, -1, dump.pid
        rows["op"], rows["state"] = Op.ALL_REDUCE, State.DONE
        if rank != CULPRIT:
            rows["state"][-1], rows["end"][-1] = State.STARTED, 0
        dump.collectives, dump.step = rows, int(rows["step"][-1])
        ends = SECOND + np.arange(dump.step + 1) * PER_STEP * APART
        dump.steps = [(ends[step], ends[step + 1], step, 0) for step in range(dump.step)]
        dump.last_seen = int(rows["issued"][-1]) + 60 * SECOND
        dump.main_stack = (stacks[0], int(rows["issued"][-1]))
        dump.write(folder / f"{rank}.rsdump")
    return folder


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (write_job(Path(scratch, str(world)), world) for world in (102, 1024))
        pairs = [
            [
                process_cost([sys.executable, "-m", "rankscope", "analyze", job], ok=[1])
                for job in (small, large)
            ]
            for _ in range(3)
        ]
        assert rankscope.analyze(rankscope.load(small))[0].culprits == (CULPRIT,)
    few, many = ([cost.seconds for cost in costs] for costs in zip(*pairs, strict=True))
    ratio = paired_ratio(many, few)
    what = (
        f"verdict on 1,024 ranks ({statistics.median(many):.1f} s) / on 102 "
        f"({statistics.median(few):.1f} s)"
    )
    report_ratio(what, ratio, 12)
    peak = max(large.peak_bytes for _, large in pairs) / 1e9
    report("  peak memory on 1,024 ranks", f"{peak:.2f} GB", "< 2 GB", peak < 2)


if __name__ == "__main__":
    main()
