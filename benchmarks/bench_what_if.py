"""The gain that a hint predicts, against the gain of taking the slowdown out.

It trains examples/slow_transformer.py, so it needs `transformers` and two free cores.
"""

import functools
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import added_time, interleave, report

import rankscope

STEPS = 30
ROUNDS = 9  # short and many, since a shared machine's speed drifts
TOLERANCE = 0.2
# Each slowdown, the hint that should find it, and its number of ranks. `growth` needs longer runs.
CASES = (
    ("loader", "input", 1),
    ("loop", "python", 1),
    ("recompile", "recompiles", 1),
    ("lengths", "lengths", 2),
    ("sync", "small_collectives", 2),
)


def train(plant: str | None, rank: int, world: int, folder: str) -> None:
    import slow_transformer
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
    with rankscope.profile(f"{folder}/dumps"):
        if world > 1:
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
        slow_transformer.train(plant, STEPS)


def summary_of(plant: str | None, world: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=train, args=(plant, rank, world, folder)) for rank in range(world)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        return rankscope.summary(rankscope.load(f"{folder}/dumps"))


def compare(plant: str, hint_name: str, world: int) -> None:
    predictions = []

    def mean_step(planted: str | None) -> float:
        summary = summary_of(planted, world)
        if planted:
            savings = [hint["saving_ns"] for hint in summary["hints"] if hint["name"] == hint_name]
            predictions.append(max(savings, default=0))
        return summary["ranks"][0]["steps"]["mean_ns"]

    steps = interleave(
        ROUNDS, slow=functools.partial(mean_step, plant), fixed=functools.partial(mean_step, None)
    )
    measured = statistics.median(added_time(steps["slow"], steps["fixed"]))
    predicted = statistics.median(predictions)
    what = (
        f"{plant}: predicted gain ({predicted / 1e6:.1f} ms) / measured ({measured / 1e6:.1f} ms)"
    )
    ratio = predicted / measured
    report(what, f"{ratio:.2f}x", "0.8x to 1.2x", abs(ratio - 1) <= TOLERANCE)


def main() -> None:
    if importlib.util.find_spec("transformers") is None:
        report("predicted gains", "not run: needs transformers")
        return
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    os.environ.update(OMP_NUM_THREADS="1", RANKSCOPE_DISABLE="watcher")
    importlib.import_module("slow_transformer")  # once, for all the forked ranks
    for case in CASES:
        compare(*case)


if __name__ == "__main__":
    main()
