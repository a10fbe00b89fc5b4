"""The finding for a spike."""

import collections
import math
from collections.abc import Iterator

import numpy as np

from rankscope.core.model.finding import Finding, Kind, locate, ranks_of
from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope.core.quoting import quote_stack
from rankscope.core.text import capitalized, columns, name_ranks
from rankscope_sanitizer.training.analysis.history import History, Parameter
from rankscope_sanitizer.training.analysis.spikes import Seen, Spike, find_spikes, rate_rose

_LABELS = {"loss": "loss", "local_gradient": "own gradient norm", "gradient": "gradient norm"}
_MOST_STEPS_NAMED = 5


def spike_findings(run: Run) -> list[Finding]:
    return [_finding(run, spike) for spike in find_spikes(run)]


def _finding(run: Run, spike: Spike) -> Finding:
    origins = {rank: spike.ranks[rank] for rank in spike.origins}
    column, rank = _what_jumped(spike)
    seen = spike.ranks[rank]
    named = spike.origins if column != "gradient" and rank in origins else [rank]
    where = "" if len(run.ranks) == 1 else f" on {name_ranks(named)}"
    what = "loss" if column == "loss" else "gradient norm"
    summary = f"The {what} jumped from {seen.usual(column):.3g} to {seen.row[column]:.3g}{where}"
    lines = {"forward": "forward pass", "backward": "backward pass"}
    if column != "loss":
        lines = dict(reversed(lines.items()))
    first = spike.ranks[spike.origins[0]]
    if first.batch_ratio is not None:
        lines["loader"] = "batches read"
    table = [
        (label, *quote_stack(run.stacks[int(first.row[name])], first.series.history.rank))
        for name, label in lines.items()
        if first.row[name]
    ]
    sides = [
        {number: run.stacks[int(origin.row[name])] for number, origin in origins.items()}
        for name in lines
    ]
    return Finding(
        Kind.SPIKE,
        summary,
        spike.step,
        culprits=spike.origins if spike.is_certain else (),
        suspects=() if spike.is_certain else spike.origins,
        victims=ranks_of(
            number
            for number, other in spike.ranks.items()
            if number not in origins and other.jumped("gradient")
        ),
        locations=tuple(dict.fromkeys(locate(*sides))),
        evidence=(*columns(table), *([""] if table else []), *_evidence(spike, seen, column)),
        advice=_advice(spike, seen, column),
    )


def _what_jumped(spike: Spike) -> tuple[str, int]:
    for column in _LABELS:
        if jumped := [rank for rank, seen in spike.ranks.items() if seen.jumped(column)]:
            return column, max(
                jumped, key=lambda rank: (rank in spike.origins, spike.ranks[rank].rise(column))
            )
    return "gradient", spike.origins[0]


def _evidence(spike: Spike, seen: Seen, column: str) -> Iterator[str]:
    first = spike.ranks[spike.origins[0]]
    who = name_ranks(spike.origins[:1])
    if first.batch_ratio is not None:
        yield (
            f"The batch of {who} was unusual: its values were {first.batch_ratio:.3g} times"
            " their usual size."
        )
    elif first.row["batch_rms"] != -1:
        yield f"The model's inputs on {who} were of their usual size. The targets are not checked."
    if first.has_altered_weights:
        yield f"The weights of {who} had changed since the last update."
    if module := _first_module(first.series.history, spike.step, column == "loss"):
        yield module
    if rate_rose(seen):
        rates = seen.series.history.steps["rate"][max(seen.position - 4, 0) : seen.position]
        yield f"The learning rate had just risen from {rates[0]:.3g} to {rates[-1]:.3g}."
    calm = [
        rank
        for rank, other in spike.ranks.items()
        if rank not in spike.origins and other.rise("loss") < 0.5
    ]
    if calm and column == "loss":
        yield f"{capitalized(name_ranks(calm))} had no jump in the loss at that step."
    yield _outcome(seen, column)
    if later := spike.later_steps:
        more = ", ..." if len(later) > _MOST_STEPS_NAMED else ""
        yield f"More spikes began at step {', '.join(map(str, later[:_MOST_STEPS_NAMED]))}{more}."


def _first_module(history: History, step: int, is_in_forward: bool) -> str:
    """A jump in the forward pass enters at the input, and one in the backward pass at the end."""
    parameters = history.parameters()
    for column in ("weight", "gradient"):
        ratios = _ratios_by_module(parameters, step, column)
        least = max(3.0, math.sqrt(max(ratios.values(), default=0)))
        if jumped := [module for module, ratio in ratios.items() if ratio >= least]:
            module = jumped[0] if is_in_forward or column == "weight" else jumped[-1]
            return (
                f"The first module to show it is {module}, with {ratios[module]:.3g} times"
                f" its usual {column} norm."
            )
    return ""


def _ratios_by_module(parameters: list[Parameter], step: int, column: str) -> dict[str, float]:
    """The norm with which the step worked, over that of the steps before."""
    squares: dict[str, Rows] = collections.defaultdict(lambda: np.zeros(2))
    for parameter in parameters:
        now, earlier = parameter.row_at(step), parameter.rows[parameter.rows["step"] < step][-5:]
        if now is None or len(earlier) < 2 or min(now[column], earlier[column].min()) < 0:
            continue
        # A weight's norm is taken after the update, which is the spike's effect and not its cause.
        if column == "weight" and now["before"] == earlier["after"][-1]:
            now = earlier[-1]
        norms = [float(np.median(earlier[column])), float(now[column])]
        squares[parameter.module] += np.square(norms)
    return {
        module: math.sqrt(square / usual)
        for module, (usual, square) in squares.items()
        if usual > 0 and math.isfinite(square)
    }


def _outcome(seen: Seen, column: str) -> str:
    later = seen.series.history.steps[seen.position + 1 :]
    usual = seen.usual(column)
    recovered = later[later[column] <= usual + 0.5 * abs(usual)]
    if len(recovered):
        return f"The {_LABELS[column]} was back to its level at step {recovered['step'][0]}."
    return f"The {_LABELS[column]} had not come back when the record ends."


def _advice(spike: Spike, seen: Seen, column: str) -> str:
    if spike.ranks[spike.origins[0]].batch_ratio is not None:
        return (
            f"Look at the samples of step {spike.step} on {name_ranks(spike.origins)}, and at"
            " how they are decoded and normalised."
        )
    if spike.ranks[spike.origins[0]].has_altered_weights:
        return "Look for code that loads or writes weights at that step, and then at the hardware."
    if not np.isfinite(seen.row[column]):
        return "--sanitize nan names the operator that made it."
    if len(spike.origins) == len(spike.ranks) > 1 or rate_rose(seen):
        return "Lower the learning rate, warm it up for longer, or clip the gradients."
    return (
        f"Check the targets of step {spike.step}. If a rerun does not repeat the spike,"
        " suspect the hardware."
    )
