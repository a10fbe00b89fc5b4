"""Ways to save time that are worth the reader's attention, each with how much it could save."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rankscope.core.model.finding import Finding, Focus, Kind, locate
from rankscope.core.model.frames import Frame, line_of, user_frame
from rankscope.core.model.run import Run
from rankscope.core.quoting import quote_frame
from rankscope.core.text import duration, name_ranks
from rankscope_profiler import library_lines
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.hints import communication, gpu, host, python
from rankscope_profiler.summary.hints.loss import Loss
from rankscope_profiler.summary.hints.slowdown import slowdown
from rankscope_profiler.summary.hints.small_collectives import small_collectives

_CHECKS = (
    host.starved_input,
    host.garbage_collection,
    host.recompiles,
    gpu.host_syncs,
    gpu.syncs_without_kernels,
    gpu.tiny_kernels,
    communication.exposed_communication,
)
_SEARCHES = (slowdown, small_collectives, python.operator_loops, python.slow_python)
"""Of two that find the same function, the first is the better explanation."""


@dataclass(frozen=True)
class Hint:
    name: str
    ranks: tuple[int, ...]
    saving_ns: int
    """At most this much, on the median of those ranks."""
    per_step: bool
    """If not, the input has no steps, and the saving is over all of it."""
    share: float
    summary: str
    line: str | None
    evidence: tuple[str, ...]
    advice: str
    _finding: Finding = field(repr=False, compare=False)

    @property
    def finding(self) -> Finding:
        return self._finding


def losses_of(activity: Activity) -> list[Loss]:
    losses = [loss for check in _CHECKS if (loss := check(activity))]
    for search in _SEARCHES:
        explained = {_function_of(loss) for loss in losses}
        losses += [
            loss
            for loss in search(activity)
            if loss.name != "python" or _function_of(loss) not in explained
        ]
    return losses


def merged(run: Run, losses: Mapping[int, list[Loss]]) -> list[Hint]:
    """One hint for each cause, however many ranks it hit. The largest saving first."""
    by_cause: dict[tuple[str, Frame | None], dict[int, Loss]] = {}
    for number, rank_losses in losses.items():
        for loss in rank_losses:
            by_cause.setdefault((loss.name, loss.place), {})[number] = loss
    hints = [_hint(run, ranks, len(losses) > 1) for ranks in by_cause.values()]
    return sorted(hints, key=lambda hint: -hint.share)


def _function_of(loss: Loss) -> object:
    """At the top level of a script, which is one long function, it is the line."""
    line = line_of(loss.stack)
    if line is None:
        return None
    frame = line.library or line.user
    return frame if frame.function == "<module>" else frame._replace(line=0)


def _hint(run: Run, ranks: dict[int, Loss], has_peers: bool) -> Hint:
    number = sorted(ranks, key=lambda rank: ranks[rank].saving.share)[len(ranks) // 2]
    loss, rank = ranks[number], run.ranks[number]
    saving = loss.saving
    where = f" on {name_ranks(ranks)}" if has_peers else ""
    amount = f"{duration(saving.ns)} {'per step' if saving.per_step else 'in all'}"
    summary = f"{loss.title}{where}: up to {amount} ({saving.share:.0%}) could be saved"
    line = line_of(loss.stack)
    place = []
    if line:
        source = quote_frame(line.user, rank).source
        place = [f"At {line.user}:", f"  {source}"] if source else [f"At {line.user}."]
    stacks = {peer: peer_loss.stack for peer, peer_loss in ranks.items()}
    alike = {
        peer: stack for peer, stack in stacks.items() if user_frame(stack) == user_frame(loss.stack)
    }
    finding = Finding(
        Kind.HINT,
        summary,
        locations=locate(alike, {peer: stacks[peer] for peer in stacks.keys() - alike.keys()}),
        evidence=(*place, *loss.evidence),
        advice=loss.advice,
        _focus=Focus(loss.time, number),
    )
    below = library_lines.describe(run, rank, loss.stack)  # a finding gets it from the explainer
    return Hint(
        name=loss.name,
        ranks=tuple(sorted(ranks)),
        saving_ns=saving.ns,
        per_step=saving.per_step,
        share=round(saving.share, 4),
        summary=summary,
        line=line and str(line),
        evidence=(*place, *below, *loss.evidence),
        advice=loss.advice,
        _finding=finding,
    )
