"""The section on one rank's memory."""

from rankscope.core.text import byte_size
from rankscope_profiler.summary.memory import Holders, Memory
from rankscope_profiler.summary.peak_memory import Peak
from rankscope_profiler.summary.text.page import Page, share_cell

NO_LINE = "(no line)"

_NOTABLE_HOST_SHARE = 0.25
"""Of the devices' peak. Below it, the host's tensors are only the batches on their way."""


def memory_section(page: Page, memory: Memory, whose: str, top: int) -> None:
    page.heading(f"Memory{whose}", "tensors on the host" if memory.on_host else "")
    reserved = f" of {byte_size(memory.reserved_bytes)} reserved" if memory.reserved_bytes else ""
    at_the_end = f"{byte_size(memory.allocated_bytes)} allocated{reserved} at the end"
    least_on_host = _NOTABLE_HOST_SHARE * memory.peak_allocated_bytes
    peaks = [
        peak for peak in memory.peaks if peak.device is not None or peak.bytes >= least_on_host
    ]
    for peak in peaks:
        _peak(page, peak, top, with_device=not memory.on_host)
    if peaks:
        page.say(f"{at_the_end}.")
    else:
        page.say(f"{at_the_end}; the peak was {byte_size(memory.peak_allocated_bytes)}.")
    if memory.holders:
        _holders(page, memory.holders, top, only_growing=bool(peaks))


def peak_sentence(peak: Peak, *, with_device: bool = True) -> str:
    """`The peak on GPU 0 was 3.20 GiB, in step 1 (backward).`"""
    where = " on the host" if peak.device is None else f" on GPU {peak.device}"
    when = ""
    if peak.step is not None:
        is_exact = peak.earliest_step in (None, peak.step)
        when = (
            f", in step {peak.step}" if is_exact else f", in steps {peak.earliest_step}-{peak.step}"
        )
    phase = f" ({peak.phase})" if peak.phase else ""
    return f"The peak{where if with_device else ''} was {byte_size(peak.bytes)}{when}{phase}."


def role_label(role: str) -> str:
    return role.replace("_", " ")


def _peak(page: Page, peak: Peak, top: int, *, with_device: bool) -> None:
    page.say(peak_sentence(peak, with_device=with_device))
    roles = {role: size for role, size in peak.bytes_by_role.items() if size}
    page.table([*map(role_label, roles), ""], [[*map(byte_size, roles.values()), ""]])
    if any(line.name for line in peak.lines):
        rows = (
            (
                byte_size(line.bytes),
                share_cell(line.bytes, peak.bytes),
                role_label(line.role),
                line.name or NO_LINE,
            )
            for line in peak.lines[:top]
            if line.bytes >= peak.bytes / 200
        )
        page.table(("size", "share", "kind", "allocated at"), rows)


def _holders(page: Page, holders: Holders, top: int, *, only_growing: bool) -> None:
    lines = [line for line in holders.lines if line.growth_bytes_per_step or not only_growing]
    several = len({line.device for line in lines}) > 1
    rows = []
    for line in lines[:top]:
        growth = byte_size(line.growth_bytes_per_step) if line.growth_bytes_per_step else ""
        device = "host" if line.device is None else str(line.device)
        rows.append(
            (
                byte_size(line.bytes),
                f"{line.blocks:,}",
                growth,
                device if several else "",
                line.name,
            )
        )
    title = "growing, allocated at" if only_growing else f"allocated at ({holders.moment})"
    page.table(("size", "blocks", "growth/step", "device", title), rows)
