"""Ways to save time that are worth the reader's attention, each with how much it could save."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rankscope.core.model.finding import Finding, Focus, Kind, locate
from rankscope.core.text import duration, name_ranks
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.hints import communication, gpu, host
from rankscope_profiler.summary.hints.loss import Loss

_CHECKS = (
    host.starved_input,
    host.garbage_collection,
    host.recompiles,
    gpu.host_syncs,
    gpu.tiny_kernels,
    communication.exposed_communication,
)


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
    evidence: tuple[str, ...]
    advice: str
    _finding: Finding = field(repr=False, compare=False)

    @property
    def finding(self) -> Finding:
        return self._finding


def losses_of(activity: Activity) -> list[Loss]:
    return [loss for check in _CHECKS if (loss := check(activity))]


def merged(losses: Mapping[int, list[Loss]]) -> list[Hint]:
    """One hint for each cause, however many ranks it hit. The largest saving first."""
    by_name: dict[str, dict[int, Loss]] = {}
    for number, own in losses.items():
        for loss in own:
            by_name.setdefault(loss.name, {})[number] = loss
    hints = [_hint(ranks, len(losses) > 1) for ranks in by_name.values()]
    return sorted(hints, key=lambda hint: -hint.share)


def _hint(ranks: dict[int, Loss], has_peers: bool) -> Hint:
    number = sorted(ranks, key=lambda rank: ranks[rank].saving.share)[len(ranks) // 2]
    loss = ranks[number]
    saving = loss.saving
    where = f" on {name_ranks(ranks)}" if has_peers else ""
    amount = f"{duration(saving.ns)} {'per step' if saving.per_step else 'in all'}"
    summary = f"{loss.title}{where}: up to {amount} ({saving.share:.0%}) could be saved"
    locations = locate({rank: one.stack for rank, one in ranks.items()})
    evidence = (*loss.evidence, *(f"At {location.frame}." for location in locations[:1]))
    finding = Finding(
        Kind.HINT,
        summary,
        locations=locations,
        evidence=evidence,
        advice=loss.advice,
        _focus=Focus(loss.time, number),
    )
    return Hint(
        name=loss.name,
        ranks=tuple(sorted(ranks)),
        saving_ns=saving.ns,
        per_step=saving.per_step,
        share=round(saving.share, 4),
        summary=summary,
        evidence=evidence,
        advice=loss.advice,
        _finding=finding,
    )
