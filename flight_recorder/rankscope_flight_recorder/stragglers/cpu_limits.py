"""What keeps a rank off the cores that does not bind its peers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from rankscope.core.model.notes import Note
from rankscope.core.text import rank_ranges

if TYPE_CHECKING:
    from rankscope.core.model.run import Rank

_LEAST_THROTTLED_NS = 200 * 10**6
_PEERS_COMPARED = 8


@dataclass(frozen=True, kw_only=True)
class CpuAllowance(Note):
    """Of the training thread. It is noted again when it changes."""

    KIND = "cpu_allowance"

    cores: list[int]
    """Those that it may run on."""
    niceness: int
    quota: float | None
    """The cores' worth of time that its control group may use."""
    throttled_ns: int
    """How long that limit has stopped the group since the recording began."""


class Confinement(NamedTuple):
    reason: str
    advice: str
    throttled_ns: int = 0


def confinement(rank: "Rank", peers: Sequence["Rank"]) -> Confinement | None:
    """None if nothing sets the rank apart, so that the scheduler's choice of it was chance."""
    allowance = _latest(rank)
    known = [(peer, theirs) for peer in peers[:_PEERS_COMPARED] if (theirs := _latest(peer))]
    if allowance is None or not known:
        return None
    neighbours = [theirs for peer, theirs in known if peer.process.host == rank.process.host]
    is_limited_alone = allowance.throttled_ns > 2 * min(theirs.throttled_ns for _, theirs in known)
    if allowance.quota and is_limited_alone and allowance.throttled_ns >= _LEAST_THROTTLED_NS:
        return Confinement(
            f"a CPU limit of {allowance.quota:g} cores throttles it",
            "Raise the CPU limit of its container, or use fewer threads and DataLoader workers.",
            allowance.throttled_ns,
        )
    cores = allowance.cores
    has_fewer = any(len(cores) < len(theirs.cores) for _, theirs in known)
    if has_fewer or any(theirs.cores != cores for theirs in neighbours):
        noun = "core" if len(cores) == 1 else "cores"
        return Confinement(
            f"it is pinned to {noun} {rank_ranges(cores)}, where it must wait for the CPU",
            "Give it more cores, or cores that nothing else uses: see taskset and --cpu-bind.",
        )
    if any(allowance.niceness > theirs.niceness for _, theirs in known):
        return Confinement(
            f"it runs at nice {allowance.niceness} and must wait for the CPU",
            "Start all ranks with the same priority.",
        )
    if len(neighbours) < len(known):
        return Confinement(
            "its host is crowded, so it must wait for the CPU",
            "Look for other processes on its host, or use fewer threads and DataLoader workers.",
        )
    return None


def _latest(rank: "Rank") -> CpuAllowance | None:
    notes = rank.notes_of(CpuAllowance)
    return notes[-1] if notes else None
