"""Dropout and batch statistics belong to training, and to nothing else."""

from collections.abc import Iterator

import numpy as np

from rankscope.core.model.tables import Rows
from rankscope.core.text import counted
from rankscope_sanitizer.training.analysis.bug import Bug, lines_in
from rankscope_sanitizer.training.analysis.history import EVALUATIONS, History, has
from rankscope_sanitizer.training.records import EvaluationFlag, StepFlag

_FEWEST_STEPS = 3


def bugs(history: History) -> Iterator[Bug]:
    evaluations = history.rank.table(EVALUATIONS, keep=False)
    for stack in np.unique(evaluations["stack"]).tolist():
        rows = evaluations[evaluations["stack"] == stack]
        if _is_evaluation(rows, history.steps) and (bug := _evaluated_wrongly(history, rows)):
            yield bug
    if bug := _trained_in_evaluation_mode(history.steps, evaluations):
        yield bug


def _is_evaluation(rows: Rows, steps: Rows) -> bool:
    """A teacher, a generator or a rollout runs without gradients too, as a part of most steps."""
    rows = rows[rows["step"] > steps["step"][0]]  # a model is often tried before its training
    at = np.unique(rows["step"])
    if not len(at):
        return False
    if len(at) < 2 or np.median(np.diff(at)) > 2:
        return True
    # Even in every step, it is an evaluation if it always reads one batch that is not trained on.
    batches = np.unique(rows["batch"])
    return len(batches) == 1 and batches[0] != 0 and batches[0] not in steps["batch"]


def _evaluated_wrongly(history: History, rows: Rows) -> Bug | None:
    in_training_mode = has(rows, EvaluationFlag.TRAINING_MODE)
    has_dropout = has(rows, EvaluationFlag.DROPOUT_LAYERS | EvaluationFlag.DROPPED_OUT)
    has_statistics = has(rows, EvaluationFlag.BATCH_STATISTICS)
    # Dropout layers that were switched on again after `eval` sample on purpose.
    ignores_mode = has(rows, EvaluationFlag.DROPPED_OUT) & ~has(rows, EvaluationFlag.DROPOUT_LAYERS)
    is_wrong = np.where(in_training_mode, has_dropout | has_statistics, ignores_mode)
    is_wrong &= rows["step"] > history.steps["step"][0]
    if not is_wrong.any():
        return None
    first, model = rows[is_wrong][0], history.run.strings[rows["model"][0]]
    times = f"It ran without gradients in {counted(len(np.unique(rows['step'][is_wrong])), 'step')}"
    lines = [("evaluation", int(first["stack"]))]
    if not first["flags"] & EvaluationFlag.TRAINING_MODE:
        return Bug(
            "dropout ignores mode",
            f"{model} applies dropout although it is in eval mode",
            int(first["step"]),
            lines,
            [f"{times}, and its results were noisy."],
            "Pass training=self.training to F.dropout, or keep an nn.Dropout as an attribute.",
        )
    active = {
        "dropout": has_dropout[is_wrong].any(),
        "batch statistics": has_statistics[is_wrong].any(),
    }
    evidence = [f"{times}, and its results were noisy."]
    if active["batch statistics"]:
        evidence.append("Those batches also changed its running statistics.")
    return Bug(
        "evaluated in training mode",
        f"{model} is evaluated in training mode, with"
        f" {' and '.join(name for name in active if active[name])} on",
        int(first["step"]),
        lines,
        evidence,
        "Call model.eval() before that line, and model.train() after it.",
    )


def _trained_in_evaluation_mode(steps: Rows, evaluations: Rows) -> Bug | None:
    steps = steps[steps["forward"] != 0]
    if not len(steps):
        return None
    is_evaluating, drew = has(steps, StepFlag.EVALUATION_MODE), has(steps, StepFlag.DREW)
    # Dropout that is a function call shows only in the generator.
    lost_dropout = is_evaluating & ~drew & np.logical_or.accumulate(drew & ~is_evaluating)
    is_wrong = (is_evaluating & (steps["idle"] > 0)) | lost_dropout
    # A part of the model that an evaluation left behind. Batch statistics are frozen on purpose.
    has_idle_dropout = has(steps, StepFlag.IDLE_DROPOUT)
    began = np.flatnonzero(has_idle_dropout[1:] & ~has_idle_dropout[:-1]) + 1
    after_evaluation = began[np.isin(steps["step"][began], evaluations["step"])]
    if len(after_evaluation):
        is_wrong[after_evaluation[0] :] |= has_idle_dropout[after_evaluation[0] :]
    in_a_row = np.convolve(is_wrong, np.ones(_FEWEST_STEPS, int), "full")
    if in_a_row.max() < _FEWEST_STEPS:
        return None
    position = int(in_a_row.argmax()) - _FEWEST_STEPS + 1
    first = steps[position]
    what = (
        "dropout is off"
        if has_idle_dropout[position] or lost_dropout[position]
        else "its batch statistics are not updated"
    )
    subject = "The model" if is_evaluating[position] else "A part of the model"
    evidence = f"That holds for {counted(int(is_wrong.sum()), 'recorded step')}."
    if position:
        evidence += f" Step {steps['step'][position - 1]} still ran in training mode."
    return Bug(
        "trained in eval mode",
        f"{subject} is trained in eval mode, so {what}",
        int(first["step"]),
        lines_in(first, "eval", "forward", "backward"),
        [evidence],
        "Call model.train() before training, and again after each evaluation.",
    )
