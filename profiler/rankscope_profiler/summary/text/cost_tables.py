"""The tables of one rank: its GPU, collectives, top costs and memory."""

from dataclasses import astuple, replace

from rankscope.core.text import byte_size, counted, duration, shortened
from rankscope_profiler.summary.collectives import CollectiveCost
from rankscope_profiler.summary.gpu import Gpu
from rankscope_profiler.summary.module_tree import equal_layers
from rankscope_profiler.summary.overview import RankSummary
from rankscope_profiler.summary.streams import Stream
from rankscope_profiler.summary.tally import Cost
from rankscope_profiler.summary.text.memory import memory_section
from rankscope_profiler.summary.text.page import Page, share_cell, time_cell
from rankscope_profiler.summary.text.tree_tables import draw_python, draw_spans

_FEWEST_SAMPLES = 10
_MOST_OF_A_PARENT = 0.85


def draw(page: Page, rank: RankSummary, whose: str, top: int) -> None:
    steps = rank.steps
    sampled = ""
    if steps and steps.sampled < steps.count:
        sampled = f"from {steps.sampled:,} sampled of {counted(steps.count, 'step')}"
    if rank.spans:
        draw_spans(page, rank.spans, whose, top)
    if rank.gpu:
        _gpu(page, rank.gpu, f"GPU{whose}", sampled, top)
    if rank.collectives:
        _collectives(page, rank.collectives, f"Collectives{whose}", top)
    if rank.kernels:
        _kernels(page, rank.kernels, f"Top kernels{whose}", sampled, top)
    _host_tables(page, rank, whose, sampled, top)
    if rank.memory:
        memory_section(page, rank.memory, whose, top)


def _host_tables(page: Page, rank: RankSummary, whose: str, sampled: str, top: int) -> None:
    if rank.operators:
        _costs(page, f"Top operators{whose}", sampled, rank.operators[:top], has_calls=True)
    if rank.shapes:
        shapes = [replace(cost, name=compact_shapes(cost.name)) for cost in rank.shapes[:top]]
        remark = "of the calls with known shapes" if shapes[0].step_ns is None else ""
        title = f"Top operators{whose} by shape"
        _costs(page, title, remark, shapes, has_calls=True, has_total=False)
    of_operators = "their operators, backward included"
    if rank.modules:
        _costs(page, f"Top modules{whose}", of_operators, _telling_modules(rank.modules)[:top])
    if rank.lines:
        _costs(page, f"Top lines{whose}", of_operators, rank.lines[:top])
    if rank.stack_samples:
        title = f"Top lines{whose} by stack samples"
        _costs(page, title, "wall time, waits included", rank.stack_samples[:top])
    if rank.python:
        draw_python(page, rank.python, rank.steps.mean_ns if rank.steps else 0, whose, top)
    if rank.workers and (samples := sum(line.samples for line in rank.workers)) >= _FEWEST_SAMPLES:
        page.heading(f"DataLoader workers{whose}", f"from {counted(samples, 'stack sample')}")
        page.table(
            ("busy time", ""),
            ((share_cell(line.share, 1), line.name) for line in rank.workers[:top]),
        )


def _telling_modules(modules: list[Cost]) -> list[Cost]:
    """Equal layers share a row, and a parent that is little more than one child has none."""
    folded, merged = equal_layers(cost.name for cost in modules), dict[str, Cost]()
    for cost in modules:
        name = folded[cost.name]
        figures = list(astuple(cost)[1:])
        if name in merged:
            earlier = astuple(merged[name])[1:]
            figures = [
                None if new is None else old + new
                for old, new in zip(earlier, figures, strict=True)
            ]
        merged[name] = Cost(name, *figures)
    weights = {name: sum(_shown_figures(cost)[1:3]) for name, cost in merged.items()}
    for name, weight in weights.items():
        parent = name.rpartition(".")[0]
        if parent in merged and weight >= _MOST_OF_A_PARENT * weights[parent]:
            del merged[parent]
    return sorted(merged.values(), key=lambda cost: (-weights[cost.name], cost.name))


def _gpu(page: Page, gpu: Gpu, title: str, remark: str, top: int) -> None:
    page.heading(title, remark)
    span = gpu.recorded_ns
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
    header = ("device", "stream", "busy", "idle", "delay", "queue", "idle because of")
    page.table(
        header, (_stream_row(stream, several) for stream in gpu.streams[:top]), fit=shortened
    )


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
    """A table for each group, since 80 columns have no room for its name in the rows."""
    header = ("count", "size", "time", "waiting", "transfer", "bus rate", "collective")
    for group in dict.fromkeys(cost.group for cost in costs[:top]):
        shown = [cost for cost in costs[:top] if cost.group == group]
        remark = f"group {group}"
        if error := sum(cost.clock_error_ns or 0 for cost in shown):
            remark += f"; clock error ±{duration(error)}"
        page.heading(title, remark)
        page.table(header, map(_collective_row, shown), fit=shortened)
    if any(cost.total_ns and _is_partial(cost) for cost in costs[:top]):
        page.say(
            "Not all of a group's ranks are in the input, so a transfer may include waiting.", "dim"
        )


def _is_partial(cost: CollectiveCost) -> bool:
    return cost.ranks_seen < (cost.group_size or 2)


def _collective_row(cost: CollectiveCost) -> tuple[str, ...]:
    rate = cost.bus_bytes_per_s
    at_least = ">" if _is_partial(cost) or cost.waiting_ns is None else ""
    return (
        f"{cost.count:,}",
        byte_size(cost.mean_bytes) if cost.mean_bytes else "",
        time_cell(cost.total_ns),
        time_cell(cost.waiting_ns),
        time_cell(cost.transfer_ns),
        f"{at_least}{byte_size(rate)}/s" if rate else "",
        cost.op,
    )


def _kernels(page: Page, costs: list[Cost], title: str, remark: str, top: int) -> None:
    page.heading(title, remark)
    whole = sum(cost.total_ns for cost in costs)
    rows = (
        (
            time_cell(cost.step_ns),
            time_cell(cost.total_ns),
            share_cell(cost.total_ns, whole),
            f"{cost.count:,}",
            time_cell(cost.total_ns / cost.count),
            cost.name,
        )
        for cost in costs[:top]
    )
    page.table(("per step", "total", "", "calls", "mean", "kernel"), rows)


def _costs(
    page: Page,
    title: str,
    remark: str,
    costs: list[Cost],
    *,
    has_calls: bool = False,
    has_total: bool = True,
) -> None:
    unit = "in all" if costs[0].step_ns is None else "per step"
    rows = []
    for cost in costs:
        self_time, total, gpu, calls = _shown_figures(cost)
        if not (self_time or total or gpu or calls):
            continue  # it ran only outside the steps
        times = (time_cell(self_time), time_cell(total * has_total), time_cell(gpu))
        rows.append((*times, f"{calls:,.10g}" if calls and has_calls else "", cost.name))
    if rows:
        page.heading(title, ", ".join(filter(None, (unit, remark))))
        page.table(("self", "total", "GPU", "calls", ""), rows)


def _shown_figures(cost: Cost) -> tuple[int, int, int, float]:
    """Self, total and GPU time, and calls: per step, if the input has steps."""
    if cost.step_ns is None:
        return cost.self_ns, cost.total_ns, cost.gpu_ns, cost.count
    return cost.step_ns, cost.step_total_ns or 0, cost.step_gpu_ns or 0, cost.step_count or 0


def compact_shapes(name: str) -> str:
    """`aten::mm float32[8,16] [16,4]`: a dtype is not repeated."""
    words, dtype = [], None
    for word in name.replace(", ", ",").split(" "):
        prefix, bracket, rest = word.partition("[")
        words.append(bracket + rest if bracket and prefix == dtype else word)
        dtype = prefix if bracket else None
    return " ".join(words)
