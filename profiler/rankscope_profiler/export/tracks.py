"""The tracks of one rank: its steps, threads, streams and groups."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from rankscope.core.model.collectives import Op, State
from rankscope.core.model.columns import rows_by_key
from rankscope.core.model.frames import line_of
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import UNKNOWN, DeviceKind, Rows, SpanKind, TimeFlag
from rankscope.core.text import duration
from rankscope_profiler.export.model import Look, Track, look, slices_between
from rankscope_profiler.export.selection import Chosen
from rankscope_profiler.summary.step_view import StepView

_MOST_LINES = 3
_STATES = {
    State.ISSUED: "issued; the input does not say if it finished",
    State.UNFINISHED: "never finished",
    State.QUEUED: "never started",
    State.STARTED: "started and never finished",
    State.FAILED: "failed",
    State.RETIRED: "finished or timed out",
}
_FAULTS = {
    TimeFlag.UNTIMED: "not measured",
    TimeFlag.ENDS_BEFORE_START: "ended before it began",
    TimeFlag.BEFORE_LAUNCH: "began before its launch",
    TimeFlag.REPAIRED: "moved so that it can be drawn",
}


def step_tracks(
    steps: Chosen, view_of: Callable[[int], StepView | None] = lambda _: None
) -> Iterator[Track]:
    def describe(step: int) -> Look:
        view = view_of(step)
        return look(f"step {step}", "step", **(_step_details(view) if view else {}))

    slices, looks = slices_between(steps.start, steps.end), list[Look]()
    slices["look"] = _looks(looks, describe, steps.rows["step"])
    yield Track("steps", slices, looks)


def _step_details(view: StepView) -> dict[str, str]:
    details = {"typical step": duration(view.typical_ns), "holds": ", ".join(view.phases)}
    for part in view.parts:
        details[part.name] = f"{duration(part.time_ns)} (typical {duration(part.usual_ns)})"
    if view.late:
        details["late rank"] = f"{view.late.rank}, by {duration(view.late.time_ns)}"
    for number, line in enumerate(view.lines[:_MOST_LINES], 1):
        times = f"{duration(line.time_ns)} (typical {duration(line.usual_ns)})"
        details[f"line {number}"] = f"{line.name}: {times}"
    return details | {value.name: str(value.value) for value in view.values}


def thread_tracks(
    run: Run, rank: Rank, spans: Chosen, operators: Chosen, calls: Rows
) -> Iterator[Track]:
    """`calls` are the slices of `operators`."""

    def describe(name: int, kind: int, stack: int, module: int, shapes: int) -> Look:
        category = SpanKind(kind).name.lower()
        details = {"module": run.strings[module], "shapes": run.strings[shapes]}
        return look(run.strings[name], category, **_lines_of(run, stack), **details)

    looks: list[Look] = []
    parts = [(spans.rows, slices_between(spans.start, spans.end)), (operators.rows, calls)]
    for rows, slices in parts:
        columns = (rows[column] for column in ("name", "kind", "stack", "module", "shapes"))
        slices["look"] = _looks(looks, describe, *columns)
    threads = np.concatenate([rows["thread"] for rows, _ in parts])
    slices = np.concatenate([slices for _, slices in parts])
    for thread, rows in rows_by_key(threads):
        yield Track(thread_label(rank, thread), slices.take(rows), looks)


def stream_tracks(run: Run, events: Chosen, work: Rows) -> Iterator[Track]:
    """`work` are the slices of `events`."""

    def describe(name: int, kind: int, size: int, graph: int, flags: int) -> Look:
        faults = "; ".join(text for flag, text in _FAULTS.items() if flag & flags)
        category = DeviceKind(kind).name.lower()
        details = {"bytes": size if size > 0 else None, "graph": graph or None, "time": faults}
        return look(run.strings[name], category, **details)

    looks: list[Look] = []
    columns = (events.rows[column] for column in ("name", "kind", "bytes", "graph", "flags"))
    work["look"] = _looks(looks, describe, *columns)
    # What is not work gets tracks of its own, so that a busy stream looks busy and no other does.
    extras = np.where(events.rows["kind"] < DeviceKind.SYNC, 0, events.rows["kind"])
    places, place = _distinct(events.rows["device"], events.rows["stream"], extras)
    for number, rows in rows_by_key(place):
        device, stream, extra = places[number]
        name = f"GPU {device}" + ("" if stream == UNKNOWN else f" stream {stream}")
        suffix = {0: "", DeviceKind.SYNC: " waits", DeviceKind.ANNOTATION: " annotations"}[extra]
        yield Track(name + suffix, work.take(rows), looks)


def group_tracks(run: Run, collectives: Chosen, slices: Rows) -> Iterator[Track]:
    """`slices` has the flows of `collectives`."""

    @functools.cache
    def unnumbered(op: int, state: int, call: int, stack: int, peer: int) -> Look:
        arguments = run.calls[call]
        return look(
            "collective" if op == Op.UNKNOWN else Op(op).label,
            "collective",
            state=_STATES.get(State(state)),
            inputs=", ".join(map(str, arguments.inputs)),
            outputs=", ".join(map(str, arguments.outputs)),
            reduce_op=arguments.reduce_op,
            peer=None if peer == UNKNOWN else peer,
            **_lines_of(run, stack),
        )

    def describe(group: int, seq: int, *kind: int) -> Look:
        name, category, details = unnumbered(*kind)
        has_number = run.groups[group].comparable_from is not None
        return Look(name, category, (("seq", seq), *details) if has_number else details)

    rows, looks = collectives.rows, list[Look]()
    slices["start"], slices["end"] = collectives.start, collectives.end
    names = ("group", "seq", "op", "state", "call", "stack", "peer")
    slices["look"] = _looks(looks, describe, *(rows[name] for name in names))
    groups, which = np.unique(rows["group"], return_inverse=True)
    labels = [run.groups[group].label for group in groups.tolist()]
    ordered = sorted(set(labels))
    for number, members in rows_by_key(
        np.array([ordered.index(label) for label in labels], int)[which]
    ):
        yield Track(f"group {ordered[number]}", slices.take(members), looks)


def thread_label(rank: Rank, thread: int) -> str:
    name = rank.thread_names.get(thread)
    return f"thread {thread} ({name})" if name else f"thread {thread}"


def _lines_of(run: Run, stack: int) -> dict[str, str]:
    line = line_of(run.stacks[stack])
    frames = {"line": line.user, "library_line": line.library} if line else {}
    return {key: f"{at.file}:{at.line} in {at.function}" for key, at in frames.items() if at}


def _looks(looks: list[Look], describe: Callable[..., Look], *columns: Rows) -> Rows:
    """Adds a look for each distinct row of the columns, and returns each row's."""
    distinct, which = _distinct(*columns)
    which += len(looks)
    looks += [describe(*values) for values in distinct]
    return which


def _distinct(*columns: Rows) -> tuple[list[tuple[int, ...]], Rows]:
    """As `np.unique` over rows, which is ten times slower."""
    order = np.lexsort(columns[::-1])
    is_new = np.arange(len(order)) == 0
    for column in columns:
        is_new[1:] |= np.diff(column[order]) != 0
    which = np.empty(len(order), np.int32)
    which[order] = np.cumsum(is_new) - 1
    return list(zip(*(column[order[is_new]].tolist() for column in columns), strict=True)), which
