"""Reports memory that grows steadily."""

from collections.abc import Iterator, Sequence

from rankscope.core.model.finding import Finding, Focus, Kind, Location, locate, ranks_of
from rankscope.core.model.frames import Stack, user_frame
from rankscope.core.model.run import Run
from rankscope.core.model.tables import HOST_DEVICE
from rankscope.core.quoting import quote_stack
from rankscope.core.text import byte_size, capitalized, columns, counted, name_ranks
from rankscope_sanitizer.memory.analysis import wording
from rankscope_sanitizer.memory.analysis.leak import Leak, Place
from rankscope_sanitizer.memory.analysis.leaks import leaks_of
from rankscope_sanitizer.memory.analysis.out_of_memory import ran_out_on_host
from rankscope_sanitizer.memory.holders import HoldingLine
from rankscope_sanitizer.memory.notes import Keeper, Keeping
from rankscope_sanitizer.resources.analysis.leftovers import LEAST_GROWTH, leftovers_of
from rankscope_sanitizer.resources.kinds import ResourceKind

_MOST_BYTES_OF_A_THREAD = 1 << 20
_ADVICE = {
    Place.TENSORS: "Stop storing these tensors, or cap the list. Of a loss, keep only `.item()`.",
    Place.OUTSIDE: "Look for objects or arrays that pile up, or a graph, as by `total += loss`.",
    Place.RESIDENT: "Look for tensors, arrays or other objects that are kept for each step.",
    Place.SHARED: "Batches from DataLoader workers live there: keep a `.clone()`, not the batch.",
    Place.WORKERS: "Look for a list or a cache that the dataset or collate_fn fills, and cap it.",
    Place.HOLES: (
        "Keep fewer small blocks from step to step, or write them into one buffer.\n"
        "MALLOC_MMAP_THRESHOLD_=131072 in the job's environment keeps large blocks off the heap."
    ),
}
_SMALL_TENSORS = "Small tensors pile up too, and each may keep its autograd graph alive:"
_BETWEEN_HOLES = "What these lines allocate stays alive, and keeps the holes from merging:"
_SUMS = "No backward pass runs these sums. If one is kept, so is the graph of all its terms:"
_OBJECTS = "Objects from these lines pile up, and may own that memory:"
_HOLES = "The job has freed that memory, but malloc can neither reuse it nor give it back."
_UNTRACEABLE = "No Python object or array grows with it, so native code allocates it."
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
            frame = user_frame(leak.stack)
            line = frame and (frame.file_name, frame.line)
            causes.setdefault((leak.place, leak.device == HOST_DEVICE, line), []).append(leak)
    for leaks in sorted(causes.values(), key=_fastest_rate, reverse=True):
        yield _finding(leaks)


def _fastest_rate(leaks: Sequence[Leak]) -> float:
    return max(leak.bytes_per_ns for leak in leaks)


def _comes_with_resources(run: Run, leak: Leak) -> bool:
    """Then the `resource_leak` finding is the one that names the cause."""
    history = leak.history
    if leak.place is Place.SHARED:
        leftovers = leftovers_of(run, history)
        return any(left.growth and left.kind is ResourceKind.SHARED_MEMORY for left in leftovers)
    if leak.place in (Place.TENSORS, Place.WORKERS):
        return False
    threads = history.growth("threads", LEAST_GROWTH["threads"])
    return bool(threads and leak.growth.per_turn <= threads.per_turn * _MOST_BYTES_OF_A_THREAD)


def _finding(leaks: Sequence[Leak]) -> Finding:
    worst = max(leaks, key=lambda leak: leak.growth.per_turn)
    history, growth = worst.history, worst.growth
    ranks = ranks_of(leak.rank.number for leak in leaks)
    what = worst.place.value if worst.device == HOST_DEVICE else "GPU tensors"
    rate = byte_size(growth.per_turn)
    is_even = all(byte_size(leak.growth.per_turn) == rate for leak in leaks)
    frame = worst.lines[0].frame if worst.lines else None
    amount = rate if is_even else f"up to {rate}"
    summary = f"{wording.ranks_leak(ranks)} {amount} of {what} a {history.unit}"
    if worst.place is Place.HOLES:
        summary = f"heap fragmentation takes {amount} a {history.unit} on {name_ranks(ranks)}"
    return Finding(
        Kind.LEAK,
        capitalized(f"{summary}, allocated at {frame}" if frame else summary),
        step=history.step_at(growth.first_turn),
        culprits=ranks,
        locations=_locations(leaks, worst),
        evidence=(
            wording.piled_up(byte_size(growth.amount), history, growth),
            *_evidence(worst),
            *_outlook(leaks, worst),
        ),
        advice=_advice(worst),
        _focus=Focus(history.time_at(growth.first_turn), worst.rank.number),
    )


def _locations(leaks: Sequence[Leak], worst: Leak) -> tuple[Location, ...]:
    first = {leak.rank.number: leak.stack for leak in leaks}
    with_lines = [leak for leak in leaks if leak.lines or leak.small_tensors]
    callers = {leak.rank.number: wording.calling_stack(leak.stack) for leak in with_lines}
    suspects = [*worst.sums, *worst.objects][: wording.MOST_LINES]
    piling = [{worst.rank.number: stack} for stack in suspects]
    lines = [*worst.lines, *worst.small_tensors][1 : wording.MOST_LINES]
    others = [{worst.rank.number: line.stack} for line in lines]
    loaders = {leak.rank.number: leak.loader for leak in leaks}
    return tuple(dict.fromkeys(locate(first, *piling, callers, *others, loaders)))


def _evidence(leak: Leak) -> Iterator[str]:
    if leak.place is Place.HOLES:
        yield _HOLES
    yield from _line_table(leak, leak.lines)
    if leak.small_tensors:
        yield _BETWEEN_HOLES if leak.place is Place.HOLES else _SMALL_TENSORS
        yield from _line_table(leak, leak.small_tensors)
    yield from _quoted(_SUMS, leak.sums, leak)
    yield from _quoted(_OBJECTS, leak.objects, leak)
    yield from (_keeper_sentence(keeper, leak.searched_at_step) for keeper in leak.keepers)
    if leak.was_traced and not leak.keepers and leak.stack == leak.loader:
        yield _UNTRACEABLE
    yield from _quoted("The workers belong to this loop:", [leak.loader], leak)


def _quoted(title: str, stacks: Sequence[Stack], leak: Leak) -> list[str]:
    rows = columns(quote_stack(stack, leak.rank) for stack in stacks[: wording.MOST_LINES] if stack)
    return [title, *(f"  {row}" for row in rows)] if rows else []


def _line_table(leak: Leak, lines: Sequence[HoldingLine]) -> list[str]:
    if not any(line.stack for line in lines):
        return []
    unit = leak.history.unit
    rows = columns(
        [
            f"+{byte_size(line.bytes_per_step)} a {unit}",
            *wording.holder_cells(line.stack, leak.rank),
        ]
        for line in lines[: wording.MOST_LINES]
    )
    rows[1:1] = [f"  {text}" for text in wording.called_from(lines[0].stack)]
    if rest := lines[wording.MOST_LINES :]:
        rate = byte_size(sum(line.bytes_per_step for line in rest))
        rows.append(f"+{rate} a {unit} on {counted(len(rest), 'other line')}")
    return [f"  {row}" for row in rows]


def _keeper_sentence(keeper: Keeper, step: int) -> str:
    noun = {Keeping.NODES: "node", Keeping.DATA: "object"}.get(keeper.how, "tensor")
    sentence = _HOW_KEPT[keeper.how].format(
        path=keeper.path, size=byte_size(keeper.bytes), count=counted(keeper.objects, noun)
    )
    return f"At step {step}, {sentence}"


def _outlook(leaks: Sequence[Leak], worst: Leak) -> list[str]:
    if worst.room < 0 or ran_out_on_host(worst.history):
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


def _advice(leak: Leak) -> str:
    ways = {keeper.how for keeper in leak.keepers}
    if Keeping.CYCLE in ways:
        return "Break the cycle, for example with a weakref, or call `gc.collect()` now and then."
    if ways & {Keeping.GRAPH, Keeping.NODES}:
        return "Keep `.detach()` or `.item()` of the tensor, which lets its graph go."
    was_searched = leak.keepers or leak.searched_at_step >= 0 or leak.was_traced
    if was_searched or leak.place in (Place.SHARED, Place.HOLES):
        return _ADVICE[leak.place]
    wanted = "what keeps it alive" if leak.lines else "the line, and what keeps it alive"
    return f"{_ADVICE[leak.place]}\nTo see {wanted}, run with `--sanitize leaks`."
