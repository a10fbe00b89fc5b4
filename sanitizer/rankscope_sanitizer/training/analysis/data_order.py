"""Each replica should read its own batches, and each epoch should have its own order."""

import collections
import functools
from collections.abc import Hashable, Iterator

import numpy as np

from rankscope.core.model.tables import Rows
from rankscope.core.text import capitalized, counted, name_ranks
from rankscope_sanitizer.training.analysis.bug import Bug, lines_in
from rankscope_sanitizer.training.analysis.history import EPOCHS, History, final_stretch, has
from rankscope_sanitizer.training.records import StepFlag

_FEWEST_STEPS, _STEPS_COMPARED = 4, 8
_FEWEST_INDICES = 8


def equal_batches(histories: dict[int, History]) -> Iterator[tuple[int, Bug]]:
    with_batch = {
        rank: history.steps[history.steps["batch"] != 0] for rank, history in histories.items()
    }
    with_batch = {rank: rows for rank, rows in with_batch.items() if len(rows)}
    if len(with_batch) < 2:
        return
    common = functools.reduce(np.intersect1d, (rows["step"] for rows in with_batch.values()))
    if len(common) < _FEWEST_STEPS:
        return
    steps = {rank: rows[np.isin(rows["step"], common)] for rank, rows in with_batch.items()}
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for rank, rows in steps.items():
        last = rows[-_STEPS_COMPARED:]
        alike[_replica_key(rank, last), last["batch"].tobytes()].append(rank)
    for ranks in alike.values():
        if len(ranks) < 2 or not _does_same_work(
            *(steps[rank][-_STEPS_COMPARED:] for rank in ranks[:2])
        ):
            continue
        first, second = steps[ranks[0]], steps[ranks[1]]
        since = final_stretch(first["batch"] == second["batch"])
        for rank in ranks:
            yield (
                rank,
                Bug(
                    "equal batches",
                    f"Data-parallel {name_ranks(ranks)} train on the same batches",
                    int(first["step"][since]),
                    lines_in(steps[rank][-1], "loader", "forward"),
                    [
                        "The model's inputs were equal, bit for bit, in"
                        f" {counted(len(first) - since, 'recorded step')} in a row.",
                        f"{capitalized(name_ranks(ranks[1:]))} only"
                        f" repeat{'s' if len(ranks) == 2 else ''} the work of rank {ranks[0]}.",
                    ],
                    "Use a DistributedSampler, or shard or seed the data by rank.",
                ),
            )


def _replica_key(rank: int, rows: Rows) -> Hashable:
    """Equal for ranks that average their gradients. Tensor-parallel ranks rightly share a batch."""
    if rows["group"][-1] >= 0:
        return "declared", int(rows["group"][-1])
    if (rows["local_gradient"] != -1).any() and not has(rows, StepFlag.EXCHANGED).any():
        return "equal weights", rows["after"].tobytes()
    return "alone", rank


def _does_same_work(first: Rows, second: Rows) -> bool:
    """Equal inputs may come with other targets, or be split up inside the model."""
    if has(first, StepFlag.EXCHANGED).any():
        return bool((first["local_hash"] == second["local_hash"]).all())
    if (first["loss"] == second["loss"]).all():
        return True
    has_other_noise = has(first, StepFlag.DREW) & (first["generators"] != second["generators"])
    return bool(has_other_noise.all() and len(np.unique(first["batch"])) > 1)


def repeated_order(history: History) -> Iterator[Bug]:
    epochs = history.rank.table(EPOCHS, keep=False)
    # The order of a validation set does not matter, and no step ends while it is read.
    epochs = epochs[(epochs["last_step"] > epochs["step"]) & (epochs["indices"] >= _FEWEST_INDICES)]
    for stack in np.unique(epochs["stack"]).tolist():
        rows = epochs[epochs["stack"] == stack]
        if rows["indices"][-1] < rows["indices"].max():
            rows = rows[:-1]  # the job ended early in it
        repeats = rows[final_stretch(rows["order"] == rows["order"][-1]) :]
        if len(repeats) > 1 and _is_one_training(history, repeats):
            yield Bug(
                "repeated order",
                "Every epoch reads the data in the same order, although the sampler shuffles",
                int(repeats["step"][1]),
                [("batches read", stack)],
                [
                    f"{counted(len(repeats), 'epoch')} in a row began with the same"
                    f" {repeats['indices'][-1]} samples."
                ],
                "Call sampler.set_epoch(epoch) before each epoch, and do not reset the seed"
                " for each.",
            )
            return


def _is_one_training(history: History, epochs: Rows) -> bool:
    """The trials of a sweep begin alike on purpose, each with a new model."""
    steps = history.steps[np.isin(history.steps["step"], epochs["step"][1:])]
    for row in steps:
        previous = history.row_at(int(row["step"]) - 1)
        if previous is not None and row["before"] != previous["after"] and row["states"] <= 0:
            return False
    return True
