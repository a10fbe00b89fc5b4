"""The tables of one rank: its GPU, collectives, top costs and memory."""

from rankscope.core.text import byte_size, counted, duration
from rankscope_profiler.summary.collectives import CollectiveCost
from rankscope_profiler.summary.gpu import Gpu
from rankscope_profiler.summary.memory import Memory
from rankscope_profiler.summary.overview import RankSummary
from rankscope_profiler.summary.streams import Stream
from rankscope_profiler.summary.tally import Cost
from rankscope_profiler.summary.text.page import Page, share_cell, time_cell


def draw(page: Page, rank: RankSummary, whose: str, top: int) -> None:
    steps = rank.steps
    sampled = ""
    if steps and steps.sampled < steps.count:
        sampled = f"from {steps.sampled:,} sampled of {counted(steps.count, 'step')}"
    if rank.gpu:
        _gpu(page, rank.gpu, f"GPU{whose}", sampled, top)
    if rank.collectives:
        _collectives(page, rank.collectives, f"Collectives{whose}", top)
    if rank.kernels:
        _kernels(page, rank.kernels, f"Top kernels{whose}", sampled, top)
    # Parents have little time of their own, so the modules that matter show by their totals.
    modules = sorted(rank.modules or (), key=lambda one: (-one.gpu_ns - one.total_ns, one.name))
    for title, costs in (
        ("operators", rank.operators),
        ("modules", modules),
        ("lines", rank.lines),
    ):
        if costs:
            remark = "" if title == "operators" else "the time of their operators"
            page.heading(f"Top {title}{whose}", ", ".join(filter(None, (remark, sampled))))
            _costs(page, costs[:top], "calls" if title == "operators" else "operators")
    if rank.stack_samples:
        page.heading(f"Top lines{whose} by stack samples", "wall time, waits included")
        _costs(page, rank.stack_samples[:top], "samples")
    if rank.memory:
        _memory(page, rank.memory, whose, top)


def _gpu(page: Page, gpu: Gpu, title: str, remark: str, top: int) -> None:
    page.heading(title, remark)
    span = gpu.span_ns - gpu.unrecorded_ns
    extras = {
        "in CUDA graphs": gpu.kernels_in_graphs,
        "with no recorded launch": gpu.kernels - gpu.kernels_with_launch,
    }
    page.say(
        f"Busy for {duration(gpu.busy_ns)} of {duration(span)} ({gpu.busy_ns / max(span, 1):.0%}), "
        f"with {counted(gpu.kernels, 'kernel')}"
        f"{''.join(f', {count:,} {what}' for what, count in extras.items() if count)}."
    )
    if gpu.comm_ns:
        page.say(
            f"Compute {duration(gpu.compute_ns)}, communication {duration(gpu.comm_ns)}, of which "
            f"{duration(gpu.exposed_comm_ns)} ({gpu.exposed_comm_ns / gpu.comm_ns:.0%}) is exposed."
        )
    several = len({stream.device for stream in gpu.streams}) > 1
    header = ("device", "stream", "busy", "idle", "launch delay", "queue", "idle because of")
    page.table(header, (_stream_row(stream, several) for stream in gpu.streams[:top]))


def _stream_row(stream: Stream, show_device: bool) -> tuple[str, ...]:
    causes = {
        "the host": stream.idle.host_ns,
        "data": stream.idle.data_ns,
        "other streams": stream.idle.other_stream_ns,
        "launch latency": stream.idle.launch_ns,
        "unknown": stream.idle.unknown_ns,
    }
    idle = sum(causes.values())
    why = [
        f"{name} {time / idle:.0%}"
        for name, time in sorted(causes.items(), key=lambda cause: -cause[1])
        if time * 20 > idle
    ]
    depth = f"{stream.queue_depth_median} (max {stream.queue_depth_max})"
    return (
        str(stream.device) if show_device else "",
        str(stream.stream),
        time_cell(stream.busy_ns),
        time_cell(idle),
        time_cell(stream.launch_delay_median_ns),
        "" if stream.queue_depth_max is None else depth,
        ", ".join(why),
    )


def _collectives(page: Page, costs: list[CollectiveCost], title: str, top: int) -> None:
    error = sum(one.clock_error_ns or 0 for one in costs)
    page.heading(title, f"clocks may misplace {duration(error)} of waiting" if error else "")
    header = ("count", "size", "time", "waiting", "transfer", "bus bandwidth", "collective")
    page.table(header, map(_collective_row, costs[:top]))
    if any(one.total_ns and _is_partial(one) for one in costs[:top]):
        page.say(
            "Not all of a group's ranks are in the input, so a transfer may include waiting.", "dim"
        )


def _is_partial(one: CollectiveCost) -> bool:
    return one.ranks_seen < (one.group_size or 2)


def _collective_row(one: CollectiveCost) -> tuple[str, ...]:
    rate = one.bus_bytes_per_s
    at_least = ">" if _is_partial(one) or one.waiting_ns is None else ""
    return (
        f"{one.count:,}",
        byte_size(one.mean_bytes) if one.mean_bytes else "",
        time_cell(one.total_ns),
        time_cell(one.waiting_ns),
        time_cell(one.transfer_ns),
        f"{at_least}{byte_size(rate)}/s" if rate else "",
        f"{one.op} in {'group ' * one.group[:1].isdigit()}{one.group}",
    )


def _kernels(page: Page, costs: list[Cost], title: str, remark: str, top: int) -> None:
    page.heading(title, remark)
    whole = sum(one.total_ns for one in costs)
    rows = (
        (
            time_cell(one.step_ns),
            time_cell(one.total_ns),
            share_cell(one.total_ns, whole),
            f"{one.count:,}",
            time_cell(one.total_ns / one.count),
            one.name,
        )
        for one in costs[:top]
    )
    page.table(("per step", "total", "", "calls", "mean", "kernel"), rows)


def _costs(page: Page, costs: list[Cost], counts: str) -> None:
    rows = (
        (
            *map(time_cell, (one.step_ns, one.self_ns, one.total_ns, one.gpu_ns)),
            f"{one.count:,}" if one.count else "",
            one.name,
        )
        for one in costs
    )
    page.table(("self/step", "self", "total", "GPU", counts, ""), rows)


def _memory(page: Page, memory: Memory, whose: str, top: int) -> None:
    page.heading(f"Memory{whose}", "tensors on the host" if memory.on_host else "")
    reserved = f" of {byte_size(memory.reserved_bytes)} reserved" if memory.reserved_bytes else ""
    page.say(
        f"{byte_size(memory.allocated_bytes)} allocated{reserved} at the end; "
        f"the peak was {byte_size(memory.peak_allocated_bytes)}."
    )
    if holders := memory.holders:
        several = len({line.device for line in holders.lines}) > 1
        rows = (
            (
                byte_size(line.bytes),
                f"{line.blocks:,}",
                byte_size(line.growth_bytes_per_step) if line.growth_bytes_per_step else "",
                ("host" if line.device is None else str(line.device)) if several else "",
                line.name,
            )
            for line in holders.lines[:top]
        )
        page.table(("size", "blocks", "growth/step", "device", f"held {holders.moment} by"), rows)
