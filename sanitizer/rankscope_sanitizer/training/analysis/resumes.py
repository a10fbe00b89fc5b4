"""An attempt that starts from the weights of an earlier one should go on where that one was."""

from collections.abc import Iterator

import numpy as np

from rankscope.core.dump.other_attempt import JobsInFolder, OtherAttempt
from rankscope.core.dump.reader import run_of
from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope_sanitizer.training.analysis.bug import Bug, lines_in
from rankscope_sanitizer.training.analysis.history import History, histories

_MOST_ATTEMPTS = 5
_STEPS_COMPARED = 4


def lost_state(run: Run, resumed: dict[int, History]) -> Iterator[tuple[int, Bug]]:
    if not resumed:
        return
    began = min(history.rank.process.started for history in resumed.values())
    others = [*run.facts.of(OtherAttempt)]
    for folder in run.facts.of(JobsInFolder):
        others = [OtherAttempt(None, attempt) for attempt in folder.read()] or others
    earlier = [other for other in others if other.attempt.started < began]
    for other in reversed(earlier[-_MOST_ATTEMPTS:]):
        saved = histories(run_of(other.attempt))
        name = f"attempt {other.number}" if other.number else "an earlier attempt"
        is_origin = False
        for rank in sorted(resumed.keys() & saved.keys()):
            position = saved_at(saved[rank], resumed[rank])
            is_origin |= position is not None
            if position is not None and (
                bug := _compare(saved[rank], position, resumed[rank], name)
            ):
                yield rank, bug
        if is_origin:
            return


def saved_at(saved: History, resumed: History) -> int | None:
    """The position of the step that left the weights with which the later run began."""
    weights = resumed.steps["before"][0]
    matches = np.flatnonzero(saved.steps["after"] == weights)
    # In a warm-up from 0, the first step leaves the initial weights as they are.
    if not weights or not len(matches) or weights == saved.steps["before"][0]:
        return None
    return int(matches[-1])


def _compare(saved: History, position: int, resumed: History, attempt: str) -> Bug | None:
    old, new = saved.steps[: position + 1], resumed.steps[:_STEPS_COMPARED]
    if _is_new_stage(saved, old, resumed, new):
        return None
    lost, evidence = (
        [],
        [f"It began with the weights that {attempt} had after step {old['step'][-1]}."],
    )
    if old["states"][-1] > 0 and new["states"][0] == 0:
        lost.append("optimizer")
        evidence.append(
            f"The optimizer had state for {old['states'][-1]} parameters then, and now for none."
        )
    elif 0 <= new["state_steps"][0] < old["state_steps"][-1]:
        lost.append("optimizer")
        evidence.append(
            f"The optimizer had counted {old['state_steps'][-1] + 1} steps then, and now"
            f" {new['state_steps'][0]}."
        )
    if _schedule_restarted(saved.steps, position, resumed.steps):
        lost.append("scheduler")
        rates = ", ".join(f"{rate:.3g}" for rate in new["rate"])
        evidence.append(
            f"The learning rate was {old['rate'][-1]:.3g} then. Its schedule began again: {rates}."
        )
    if not lost:
        return None
    what = {"optimizer": "the optimizer's state", "scheduler": "the learning rate schedule"}
    calls = " and ".join(f"{name}.state_dict()" for name in lost)
    return Bug(
        "lost state",
        f"The resume lost {' and '.join(what[name] for name in lost)}",
        int(new["step"][0]),
        lines_in(new[0], "built", "optimizer"),
        evidence,
        f"Save {calls} in the checkpoint, and load it after the optimizer and scheduler are made.",
    )


def _is_new_stage(saved: History, old: Rows, resumed: History, new: Rows) -> bool:
    """Fine-tuning starts afresh on purpose, with another optimizer or another learning rate."""
    kinds = {
        history.run.strings[rows["options"][0]].partition(" ")[0]
        for history, rows in ((saved, old), (resumed, new))
    }
    rate = new["rate"][np.argmax(new["rate"] != 0)]  # any warm-up may begin at 0
    repeats = np.isclose(rate, saved.steps["rate"], rtol=1e-6, atol=0).any()
    goes_on = np.isclose(rate, old["rate"][-1], rtol=0.25, atol=0)
    # Distributed checkpointing gives a new optimizer the state of one step.
    has_state = new["states"][0] > 0 and new["state_steps"][0] != 1
    has_counted_on = new["schedule_steps"][-1] > old["schedule_steps"][-1] > 0 or has_state
    return len(kinds) > 1 or not (repeats or goes_on or has_counted_on)


def _schedule_restarted(saved: Rows, position: int, resumed: Rows) -> bool:
    if len(np.unique(np.concatenate([saved["rate"], resumed["rate"]]))) == 1:
        return False
    counted_then = saved["schedule_steps"][position]
    counts = resumed["schedule_steps"][resumed["schedule_steps"] >= 0]
    if counted_then > 0 and len(counts):
        return bool(counts[0] < counted_then)
    return _replays(saved, position, resumed)


def _replays(saved: Rows, position: int, resumed: Rows) -> bool:
    """Whether the rates are those of the first steps. The very first may be the optimizer's own."""
    count = min(len(resumed), position, _STEPS_COMPARED)
    if count < 2:
        return False
    again = np.allclose(resumed["rate"][1:count], saved["rate"][1:count], rtol=1e-6, atol=0)
    return bool(
        again and not np.isclose(resumed["rate"][1], saved["rate"][position], rtol=0.1, atol=0)
    )
