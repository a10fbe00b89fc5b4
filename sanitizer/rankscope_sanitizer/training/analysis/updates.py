"""A parameter should get a fresh gradient, be in an optimizer, and move."""

import functools
from collections.abc import Iterator

import numpy as np

from rankscope.core.model.tables import OPERATORS, Rows
from rankscope.core.text import counted
from rankscope_sanitizer.training.analysis.bug import Bug, lines_in, some_names, verb
from rankscope_sanitizer.training.analysis.history import History, Parameter, final_stretch, has
from rankscope_sanitizer.training.records import StepFlag, ValueFlag

_FEWEST_STEPS = 8
_LOW_PRECISION = {"bfloat16": 8, "float16": 11}
"""With the bits of each one's significand."""


class UpdateChecks:
    def __init__(self, histories: dict[int, History]) -> None:
        self._histories = histories

    def bugs(self, history: History) -> Iterator[Bug]:
        stepped = history.steps[history.steps["optimizer"] != 0]
        if not len(stepped):
            return
        parameters, last = history.parameters(), stepped[-1]
        idle = [parameter for parameter in parameters if _is_idle(parameter)]
        # An expert may get no token on one rank.
        idle = [parameter for parameter in idle if parameter.name not in self._ever_trained]
        if left_out := _left_out(parameters, idle, last):
            yield left_out
        elif idle:
            yield _without_gradient(history, idle, last)
        for check in (_never_cleared, _never_moved):
            if bug := check(parameters, last):
                yield bug

    @functools.cached_property
    def _ever_trained(self) -> set[str]:
        return {
            parameter.name
            for history in self._histories.values()
            for parameter in history.parameters()
            if has(parameter.rows, ValueFlag.GOT_GRADIENT).any()
        }


def _is_constant(rows: Rows) -> bool:
    return bool((rows["after"] == rows["after"][-1]).all())


def _is_idle(parameter: Parameter) -> bool:
    rows = parameter.rows
    is_stepped = np.count_nonzero(has(rows, ValueFlag.STEPPED)) >= _FEWEST_STEPS
    return bool(is_stepped and not has(rows, ValueFlag.GOT_GRADIENT).any() and _is_constant(rows))


def _left_out(parameters: list[Parameter], idle: list[Parameter], last: Rows) -> Bug | None:
    """A parameter that moves is updated by other means, such as a master weight."""
    has_masters = any(parameter.is_loose and not _is_idle(parameter) for parameter in parameters)
    since: dict[str, int] = {}
    for parameter in parameters:
        rows = parameter.rows[final_stretch(~has(parameter.rows, ValueFlag.HELD)) :]
        if len(rows) < _FEWEST_STEPS or (has_masters and parameter.dtype in _LOW_PRECISION):
            continue
        with_gradient = rows[rows["gradient"] > 0]
        if len(np.unique(with_gradient["gradient_hash"])) >= 3 and _is_constant(rows):
            since[parameter.name] = int(with_gradient["step"][0])
    if not since:
        return None
    names = list(since)
    evidence = [
        f"No optimizer that stepped holds {verb(names, 'it', 'them')}, and nothing changed"
        f" {verb(names, 'it', 'them')} up to step {last['step']}."
    ]
    advice = "Add them to an optimizer, or freeze them with requires_grad_(False)."
    if idle:
        evidence.append(
            f"The optimizer holds {some_names([parameter.name for parameter in idle])}"
            " instead, which never got a gradient."
        )
        advice = "Make the optimizer after the last line that replaces, copies or wraps a layer."
    summary = (
        f"{some_names(names)} {verb(names, 'gets gradients but is', 'get gradients but are')}"
        " in no optimizer"
    )
    return Bug(
        "left out",
        summary,
        min(since.values()),
        lines_in(last, "built", "optimizer", "backward"),
        evidence,
        advice,
    )


def _without_gradient(history: History, idle: list[Parameter], last: Rows) -> Bug:
    """A layer that ran was cut off from the loss. One that did not may be a spare part."""
    modules = np.unique(history.rank.table(OPERATORS, keep=False)["module"]).tolist()
    ran = {history.run.strings[module] for module in modules}
    cut_off = [parameter for parameter in idle if parameter.is_loose or parameter.module in ran]
    names = [parameter.name for parameter in cut_off or idle]
    are, get = verb(names, "is", "are"), verb(names, "gets", "get")
    summary = f"{some_names(names)} {are} in the optimizer but never {get} a gradient"
    advice = "If that is intended, freeze them with requires_grad_(False)."
    evidence = []
    if cut_off and cut_off[0].is_loose:
        evidence = ["No model holds them any more, or the loss does not depend on them."]
        advice = "Make the optimizer after the last line that replaces, copies or wraps a layer."
    elif cut_off:
        evidence = [f"{cut_off[0].module} runs, but the loss does not depend on its result."]
        advice = f"Look for detach(), .data or no_grad() between it and the loss.\n{advice}"
    lines = lines_in(last, "forward", "backward", "built")
    step = int(idle[0].rows["step"][0])
    return Bug(
        f"no gradient {bool(cut_off)}", summary, step, lines, evidence, advice, is_hint=not cut_off
    )


def _never_cleared(parameters: list[Parameter], last: Rows) -> Bug | None:
    carried_in: dict[str, Rows] = {}
    for parameter in parameters:
        rows = parameter.rows[has(parameter.rows, ValueFlag.STEPPED)]
        carried = np.flatnonzero(has(rows, ValueFlag.CARRIED))
        if len(carried) >= max(3, (len(rows) - carried[:1].sum()) / 3):
            carried_in[parameter.name] = rows["step"][carried]
    if not carried_in:
        return None
    steps = np.unique(np.concatenate(list(carried_in.values())))
    trained = sum(has(parameter.rows, ValueFlag.STEPPED).any() for parameter in parameters)
    which = "" if len(carried_in) == trained else f" of {some_names(list(carried_in))}"
    return Bug(
        "never cleared",
        f"The gradients{which} are not cleared between optimizer steps",
        int(steps[0]),
        lines_in(last, "backward", "optimizer"),
        [
            f"In {counted(len(steps), 'recorded step')}, backward added to gradients that the"
            " optimizer had already applied."
        ],
        "Call optimizer.zero_grad() after each step of every optimizer.",
    )


def _never_moved(parameters: list[Parameter], last: Rows) -> Bug | None:
    pushed = []
    for parameter in parameters:
        rows = parameter.rows[
            has(parameter.rows, ValueFlag.STEPPED) & (parameter.rows["gradient"] > 0)
        ]
        if len(rows) >= _FEWEST_STEPS:
            pushed.append(parameter._replace(rows=rows))
    if not pushed:
        return None
    return (
        _rate_is_zero(pushed, last) or _cleared_early(pushed, last) or _rounded_away(pushed, last)
    )


def _rate_is_zero(pushed: list[Parameter], last: Rows) -> Bug | None:
    """A rate of 0 for only some parameters is a way to freeze them."""
    tails = [parameter.rows[final_stretch(parameter.rows["rate"] == 0) :] for parameter in pushed]
    if not all(len(rows) >= _FEWEST_STEPS and _is_constant(rows) for rows in tails):
        return None
    step = max(int(rows["step"][0]) for rows in tails)
    return Bug(
        "zero rate",
        f"The learning rate is 0 from step {step} on, so no weight changes",
        step,
        lines_in(last, "optimizer", "built"),
        [f"The job went on to step {last['step']}."],
        "Give the schedule the real number of steps, and step it once for each update.",
    )


def _cleared_early(pushed: list[Parameter], last: Rows) -> Bug | None:
    """A gradient that was zeroed in place shows as a sample in which no element has one."""
    cleared = []
    for parameter in pushed:
        rows = parameter.rows
        is_zeroed = (rows["moved"] == -1).all() and _is_constant(rows) and rows["rate"].any()
        if (has(rows, ValueFlag.CLEARED_EARLY).all() and _is_constant(rows)) or (
            is_zeroed and (rows["update"] == 0).any()
        ):
            cleared.append(parameter)
    # Clearing the gradients of a few layers is a way to freeze them.
    if len(cleared) < len(pushed):
        return None
    return Bug(
        "cleared early",
        "The gradients are cleared before the optimizer steps, so no weight changes",
        int(cleared[0].rows["step"][0]),
        lines_in(last, "optimizer", "backward"),
        [],
        "Call zero_grad() after optimizer.step() or before backward(), never between them.",
    )


def _rounded_away(pushed: list[Parameter], last: Rows) -> Bug | None:
    stuck: list[tuple[Parameter, float]] = []
    for parameter in pushed:
        rows = parameter.rows
        moved = rows["moved"][(rows["rate"] != 0) & (rows["moved"] >= 0)]
        most = 1 / 3 if parameter.dtype in _LOW_PRECISION else 0.01
        if len(moved) >= _FEWEST_STEPS and np.quantile(moved, 0.9) <= most:
            stuck.append((parameter, float(np.median(moved))))
    elements = sum(parameter.elements for parameter, _ in stuck)
    is_most = 2 * elements > sum(parameter.elements for parameter in pushed)
    if not is_most:
        stuck = [
            (parameter, moved)
            for parameter, moved in stuck
            if parameter.dtype in _LOW_PRECISION and not moved
        ]
    if not stuck:
        return None
    largest = max((parameter for parameter, _ in stuck), key=lambda parameter: parameter.elements)
    moved = np.average(
        [share for _, share in stuck], weights=[parameter.elements for parameter, _ in stuck]
    )
    which = (
        "Most updates"
        if is_most
        else f"The updates of {some_names([parameter.name for parameter, _ in stuck])}"
    )
    evidence = [f"In a typical step, {moved:.1%} of the weights that had a gradient changed."]
    advice = "Raise the learning rate, or scale the loss up."
    if bits := _LOW_PRECISION.get(largest.dtype):
        evidence.append(
            f"{largest.dtype} loses a change of less than about 1/{2 ** (bits + 1)} of the weight."
        )
        advice = (
            "Keep the weights in float32 and use autocast, or use an optimizer with master weights."
        )
    if (rate := largest.rows["rate"].max()) > 0:
        evidence.append(f"The learning rate was at most {rate:.3g}.")
    is_hint = not is_most or bool(last["flags"] & StepFlag.FOREIGN_OPTIMIZER)
    summary = f"{which} round away in {largest.dtype}"
    return Bug(
        f"rounded {is_hint}",
        summary,
        int(largest.rows["step"][0]),
        lines_in(last, "optimizer", "built"),
        evidence,
        advice,
        is_hint,
    )
