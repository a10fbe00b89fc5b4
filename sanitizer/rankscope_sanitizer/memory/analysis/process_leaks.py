"""Finds growth that no tensor explains: objects, holes in the heap, shared memory and workers."""

from collections.abc import Iterator, Sequence

from rankscope.core.model.memory_tables import PEAKS
from rankscope.core.model.run import Run
from rankscope.core.model.tables import HOST_DEVICE, UNKNOWN, Rows
from rankscope_sanitizer.memory.analysis import by_design
from rankscope_sanitizer.memory.analysis.leak import (
    LEAST_IN_PROCESS,
    Leak,
    Place,
    matters,
    piling_objects,
    room_for,
    traced_lines,
)
from rankscope_sanitizer.memory.analysis.out_of_memory import ran_out_on_host
from rankscope_sanitizer.memory.analysis.unused_graphs import sums_with_unused_graphs
from rankscope_sanitizer.memory.growth import Growth, steady_growth
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.memory.holders import HoldingLine
from rankscope_sanitizer.memory.notes import Keepers, Keeping, TracedGrowth, WorkerGrowth

_LEAST_IN_HOLES = 128 << 20
"""Any heap in which tensors come and go gains some tens of MiB of holes before it settles."""


def outside_leak(run: Run, history: History, small_tensors: Sequence[HoldingLine]) -> Leak | None:
    if not history.growth("anonymous", LEAST_IN_PROCESS):
        return None
    rows = history.rows[history.rows["anonymous"] >= 0]
    tensors = rows["tensors"].clip(0)
    growth = _growth_of(rows, rows["anonymous"] - tensors, LEAST_IN_PROCESS)
    if not growth or by_design.follows_the_work(history, growth):
        return None
    mapped = rows["writable"] - rows["free_heap"] - tensors
    if history.knows("writable") and by_design.fills_a_buffer(rows["turn"], mapped, growth):
        return None
    rank = history.rank
    traces = rank.notes_of(TracedGrowth)
    lines = traced_lines(run, traces, growth)
    search = (rank.notes_of(Keepers) or [Keepers(found=[])])[-1]
    return Leak(
        history,
        Place.OUTSIDE if history.latest("tensors") >= 0 else Place.RESIDENT,
        growth,
        room_for(history, "resident"),
        lines=lines,
        small_tensors=small_tensors,
        sums=sums_with_unused_graphs(run, rank),
        keepers=[keeper for keeper in search.found if keeper.how in (Keeping.NODES, Keeping.DATA)],
        searched_at_step=search.step,
        objects=() if lines else piling_objects(run, traces),
        was_traced=bool(traces),
    )


def fragmentation(history: History, small_tensors: Sequence[HoldingLine]) -> Leak | None:
    """The process grows, and most of what it gains is memory that malloc holds free."""
    rows = history.rows[history.rows["private"] >= 0]
    growth = _growth_of(rows, rows["private"], LEAST_IN_PROCESS)
    if not growth or by_design.follows_the_work(history, growth):
        return None
    # All that a step frees is a hole until the next step takes it again.
    peaks = history.rank.table(PEAKS)
    peak = peaks["allocated"][peaks["device"] == HOST_DEVICE].max(initial=0)
    least = max(_LEAST_IN_HOLES, 2 * (int(peak) - history.latest("tensors")))
    holes = min(history.gain("free_heap", growth), growth.amount)
    if holes < growth.amount / 2 or (holes < least and not ran_out_on_host(history)):
        return None
    growth = Growth(growth.first_turn, growth.last_turn, holes)
    room = room_for(history, "resident")
    return Leak(history, Place.HOLES, growth, room, small_tensors=small_tensors)


def shared_leak(history: History) -> Leak | None:
    growth = history.growth("shared", LEAST_IN_PROCESS + history.latest("own_shared"))
    if not growth or by_design.follows_the_work(history, growth):
        return None
    # Without the private mappings, whose growth is another matter.
    rows = history.rows
    mapped = rows["mapped"] - rows["writable"]
    if history.knows("mapped") and by_design.fills_a_buffer(rows["turn"], mapped, growth):
        return None
    return Leak(history, Place.SHARED, growth, room_for(history, "shared"))


def worker_leaks(run: Run, history: History) -> Iterator[Leak]:
    for rows in history.loaders():
        # Workers run ahead of the rank, so they stand still during an epoch's last steps.
        rows = rows[rows["turn"] <= rows["turn"][-1] - max(rows["batches_ahead"][-1], 0)]
        growth = _growth_of(rows, rows["resident"], LEAST_IN_PROCESS)
        if not growth or by_design.follows_the_work(history, growth):
            continue
        if by_design.fills_a_buffer(rows["turn"], rows["mapped"], growth):
            continue
        stack = int(rows["stack"][0])
        traces = [
            note for note in history.rank.notes_of(WorkerGrowth) if note.loader_stack == stack
        ]
        lines = traced_lines(run, traces, growth)
        search = next((note for note in reversed(traces) if note.keepers), None)
        yield Leak(
            *(history, Place.WORKERS, growth, room_for(history, "resident")),
            lines=lines,
            objects=() if lines else piling_objects(run, traces),
            loader=run.stacks[stack],
            keepers=search.keepers if search else (),
            searched_at_step=search.step if search else UNKNOWN,
            was_traced=bool(traces),
        )


def _growth_of(rows: Rows, levels: Rows, least: int) -> Growth | None:
    growth = steady_growth(rows["turn"].astype(float), levels.astype(float), least)
    return growth if growth and matters(growth, least) else None
