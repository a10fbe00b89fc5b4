"""How many bytes of tensors a rank holds."""

from dataclasses import dataclass

from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.run import Rank
from rankscope.core.model.tables import HOST_DEVICE, MEMORY


@dataclass(frozen=True)
class MemoryLine:
    name: str
    device: int | None
    bytes: int
    blocks: int
    growth_bytes_per_step: int


@dataclass(frozen=True)
class Holders:
    moment: str
    """Such as "at the peak"."""
    lines: list[MemoryLine]


@dataclass(frozen=True)
class Memory:
    """Summed over the accelerators; the host's tensors if there is no accelerator."""

    allocated_bytes: int
    reserved_bytes: int | None
    peak_allocated_bytes: int
    on_host: bool
    holders: Holders | None = None


def memory_figures(rank: Rank) -> Memory | None:
    rows = rank.table(MEMORY, keep=False)
    if not len(rows):
        return None
    own_rows = dict(rows_by_key(rows["device"]))
    on_host = own_rows.keys() == {HOST_DEVICE}
    devices = [own for device, own in own_rows.items() if on_host or device != HOST_DEVICE]
    last = rows[[own[-1] for own in devices]]
    reserved = last["reserved"][last["reserved"] >= 0]
    return Memory(
        allocated_bytes=int(last["allocated"].sum()),
        reserved_bytes=int(reserved.sum()) if len(reserved) else None,
        peak_allocated_bytes=sum(int(rows["allocated"][own].max()) for own in devices),
        on_host=on_host,
    )
