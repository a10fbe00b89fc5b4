"""Reports memory that grows steadily."""

from collections.abc import Iterator, Sequence

from rankscope.core.model.finding import Finding, Focus, Kind, Location, locate, ranks_of
from rankscope.core.model.frames import user_frame
from rankscope.core.model.run import Run
from rankscope.core.model.tables import HOST_DEVICE
from rankscope.core.text import byte_size, capitalized, columns, counted
from rankscope_sanitizer.memory.analysis import wording
from rankscope_sanitizer.memory.analysis.leaks import Leak, Place, leaks_of
from rankscope_sanitizer.memory.keeper_notes import Keeper, Keeping, keepers_of
from rankscope_sanitizer.resources.analysis.leftovers import LEAST_GROWTH, leftovers_of
from rankscope_sanitizer.resources.kinds import ResourceKind

_MOST_BYTES_OF_A_THREAD = 1 << 20
_ADVICE = {
    Place.TENSORS: "Bound what keeps them, or keep less: `.item()`, `.detach()` or a `.clone()`.",
    Place.OUTSIDE: "Look for objects or arrays that pile up, or a graph, as by `total += loss`.",
    Place.RESIDENT: "Look for tensors, arrays or other objects that are kept for each step.",
    Place.SHARED: "Batches from DataLoader workers live there: keep a `.clone()`, not the batch.",
}
_HOW_KEPT = {
    Keeping.DIRECT: "{path} keeps {size} of them alive, in {count}.",
    Keeping.GRAPH: "{path} keeps {size} of them alive through the autograd graph of {count}.",
    Keeping.CYCLE: "{size} in {count} hang on a cycle that only the collector frees: {path}.",
    Keeping.NATIVE: "{size} of them are held by no Python name, so C++ code keeps them.",
    Keeping.NODES: "{path} keeps an autograd graph of {count} alive.",
    Keeping.DATA: "{path} holds {size} in {count}.",
}


def analyze(run: Run) -> Iterator[Finding]:
    causes: dict[object, list[Leak]] = {}
    for rank in run:
        for leak in leaks_of(run, rank):
            if _comes_with_resources(run, leak):
                continue
            frame = leak.lines[0].frame if leak.lines else None
            line = frame and (frame.file_name, frame.line)
            causes.setdefault((leak.place, leak.device == HOST_DEVICE, line), []).append(leak)
    for leaks in sorted(causes.values(), key=lambda own: -max(one.bytes_per_ns for one in own)):
        yield _finding(leaks)


def _comes_with_resources(run: Run, leak: Leak) -> bool:
    """Then the `resource_leak` finding is the one that names the cause."""
    history = leak.history
    if leak.place is Place.SHARED:
        leftovers = leftovers_of(run, history)
        return any(one.growth and one.kind is ResourceKind.SHARED_MEMORY for one in leftovers)
    if leak.place is Place.TENSORS:
        return False
    threads = history.growth("threads", LEAST_GROWTH["threads"])
    return bool(threads and leak.growth.per_turn <= threads.per_turn * _MOST_BYTES_OF_A_THREAD)


def _finding(leaks: Sequence[Leak]) -> Finding:
    worst = max(leaks, key=lambda leak: leak.growth.per_turn)
    history, growth = worst.history, worst.growth
    ranks = ranks_of(leak.rank.number for leak in leaks)
    keepers = _keepers(worst)
    what = worst.place.value if worst.device == HOST_DEVICE else "GPU tensors"
    rate = byte_size(growth.per_turn)
    is_even = all(byte_size(leak.growth.per_turn) == rate for leak in leaks)
    frame = worst.lines[0].frame if worst.lines and worst.place is Place.TENSORS else None
    return Finding(
        Kind.LEAK,
        capitalized(
            f"{wording.ranks_leak(ranks)} "
            f"{'' if is_even else 'up to '}{rate} of {what} a {history.unit}"
            + (f", allocated at {frame}" if frame else "")
        ),
        step=history.step_at(growth.first_turn),
        culprits=ranks,
        locations=_locations(leaks, worst),
        evidence=(
            wording.piled_up(byte_size(growth.amount), history, growth),
            *_growing_lines(worst),
            *_growing_sums(worst),
            *map(_keeper_sentence, keepers),
            *_outlook(leaks, worst),
        ),
        advice=_advice(worst, keepers),
        _focus=Focus(history.time_at(growth.first_turn), worst.rank.number),
    )


def _locations(leaks: Sequence[Leak], worst: Leak) -> tuple[Location, ...]:
    first = {leak.rank.number: leak.lines[0].stack for leak in leaks if leak.lines}
    callers = {rank: wording.calling_stack(stack) for rank, stack in first.items()}
    others = [{worst.rank.number: line.stack} for line in worst.lines[1 : wording.MOST_LINES]]
    sums = [{worst.rank.number: stack} for stack in worst.sums[: wording.MOST_LINES]]
    return tuple(dict.fromkeys(locate(first, *sums, callers, *others)))


def _growing_sums(leak: Leak) -> list[str]:
    if not leak.sums:
        return []
    shown = leak.sums[: wording.MOST_LINES]
    rows = columns(wording.place_cells(user_frame(stack), leak.rank) for stack in shown)
    return [
        "No backward pass runs these sums. If one is kept, so is the graph of all its terms:",
        *(f"  {row}" for row in rows),
    ]


def _growing_lines(leak: Leak) -> list[str]:
    if not any(line.frame for line in leak.lines):
        return []
    unit = leak.history.unit
    rows = columns(
        [f"+{byte_size(line.bytes_per_step)} a {unit}", *wording.place_cells(line.frame, leak.rank)]
        for line in leak.lines[: wording.MOST_LINES]
    )
    rows[1:1] = [f"  {text}" for text in wording.called_from(leak.lines[0].stack)]
    if rest := leak.lines[wording.MOST_LINES :]:
        rate = byte_size(sum(line.bytes_per_step for line in rest))
        rows.append(f"+{rate} a {unit} on {counted(len(rest), 'other line')}")
    small = ["Small tensors pile up too, and each may keep its autograd graph alive:"]
    return [*(small if leak.place is not Place.TENSORS else []), *(f"  {row}" for row in rows)]


def _keepers(leak: Leak) -> list[Keeper]:
    of_tensors = leak.place is Place.TENSORS
    return [
        keeper
        for keeper in keepers_of(leak.rank)
        if leak.place is not Place.SHARED
        and of_tensors == (keeper.how not in (Keeping.NODES, Keeping.DATA))
    ]


def _keeper_sentence(keeper: Keeper) -> str:
    noun = {Keeping.NODES: "node", Keeping.DATA: "object"}.get(keeper.how, "tensor")
    sentence = _HOW_KEPT[keeper.how].format(
        path=keeper.path, size=byte_size(keeper.bytes), count=counted(keeper.objects, noun)
    )
    return f"At step {keeper.step}, {sentence}"


def _outlook(leaks: Sequence[Leak], worst: Leak) -> list[str]:
    if worst.room < 0:
        return []
    if worst.device == HOST_DEVICE:
        host = worst.rank.process.host
        rivals = [leak for leak in leaks if leak.rank.process.host == host]
        limit = "shared memory" if worst.place is Place.SHARED else "memory"
    else:
        rivals, limit = [worst], f"GPU {worst.device}'s memory"
    room = worst.room * worst.bytes_per_ns / sum(leak.bytes_per_ns for leak in rivals)
    left = wording.time_left(worst.history, room / worst.growth.per_turn)
    return [f"At this rate the remaining {byte_size(worst.room)} of {limit} will last {left}."]


def _advice(leak: Leak, keepers: Sequence[Keeper]) -> str:
    ways = {keeper.how for keeper in keepers}
    if Keeping.CYCLE in ways:
        return "Break the cycle, for example with a weakref, or call `gc.collect()` now and then."
    if ways & {Keeping.GRAPH, Keeping.NODES}:
        return "Keep `.detach()` or `.item()` of the tensor, which lets its graph go."
    can_tell = not keepers and leak.place is not Place.SHARED
    more = "\nTo see what keeps it alive, run with `--sanitize leaks`." if can_tell else ""
    return _ADVICE[leak.place] + more
