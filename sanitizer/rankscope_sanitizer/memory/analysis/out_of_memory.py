"""Says what held the memory when it ran out, or at the peak of a snapshot."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from rankscope.core.model.finding import Finding, Focus, Kind, known_step, locate, ranks_of
from rankscope.core.model.frames import user_frame
from rankscope.core.model.process import Fate
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import HOST_DEVICE, UNKNOWN
from rankscope.core.text import byte_size, capitalized, name_ranks
from rankscope_sanitizer.memory.analysis.wording import device_name, holder_table
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.memory.holders import by_line, recorded_holders
from rankscope_sanitizer.memory.states import DeviceSnapshot, Holder, MemoryState, OutOfMemory
from rankscope_sanitizer.memory.tables import OUT_OF_MEMORY

_SAYS_SO = re.compile(r"OutOfMemory|MemoryError|out of memory|allocate memory|bad_alloc", re.I)
_ENDED_BADLY = (Fate.EXCEPTION, Fate.SIGNAL, Fate.VANISHED)
_NEARLY_FULL = 0.9
_MANY_HOLES = 0.25
_TO_SEE_LINES = (
    "To see the lines, call `torch.cuda.memory._record_memory_history(max_entries=100_000)` "
    "before the model is built."
)


def analyze(run: Run) -> Iterator[Finding]:
    fatal: list[tuple[Rank, OutOfMemory]] = []
    survived: list[tuple[Rank, OutOfMemory]] = []
    peaks = []
    for rank in run:
        failure = _last_failure(run, rank)
        if failure is None:
            peaks += [(rank, snapshot.peak) for snapshot in rank.facts.of(DeviceSnapshot)]
        elif not _died_of_it(rank):
            (survived if failure.survived else fatal).append((rank, failure))
    if fatal:
        yield _crash(fatal)
    if survived:
        yield _close_call(survived)
    if peaks:
        yield _peak(*max(peaks, key=lambda pair: pair[1].allocated))


def explain(run: Run, finding: Finding) -> Iterator[str]:
    """For the crash of a rank whose own ending shows that it ran out."""
    named = finding.culprits or finding.suspects if finding.kind == Kind.CRASH else ()
    for rank in (run.ranks[number] for number in named if number in run.ranks):
        failure = _last_failure(run, rank) if _died_of_it(rank) else None
        account = _at_death(run, rank) or (_account(rank, failure) if failure else [])
        if lines := [*account, *_holes_in_heap(History(rank))]:
            yield from lines
            return


def ran_out_on_host(history: History) -> bool:
    """Whether the rank died for lack of host memory."""
    rank = history.rank
    if rank.ending.error_type == "MemoryError" or rank.ending.out_of_memory_kill:
        return True
    if _died_of_it(rank):
        return HOST_DEVICE in rank.table(OUT_OF_MEMORY)["device"][-1:]
    if rank.ending.fate is not Fate.VANISHED or not len(history.rows):
        return False
    return 0 < history.latest("resident_limit") * _NEARLY_FULL <= history.latest("resident")


def _holes_in_heap(history: History) -> Iterator[str]:
    if not history.knows("private") or not ran_out_on_host(history):
        return
    resident = history.latest("resident")
    holes = history.latest("private") - history.latest("anonymous")
    if holes > max(resident * _MANY_HOLES, history.latest("tensors")):
        yield (
            f"Its heap was fragmented: {byte_size(holes)} of the {byte_size(resident)} "
            "that it used were free holes."
        )


def _died_of_it(rank: Rank) -> bool:
    ending = rank.ending
    return ending.fate in _ENDED_BADLY and bool(_SAYS_SO.search(ending.error_type + ending.message))


def _last_failure(run: Run, rank: Rank) -> OutOfMemory | None:
    failures = [device.failure for device in rank.facts.of(DeviceSnapshot) if device.failure]
    for row in rank.table(OUT_OF_MEMORY)[-1:] if rank.has(OUT_OF_MEMORY) else ():
        device = int(row["device"])
        holders = recorded_holders(run, rank, device, "failure_")
        sizes = (int(row[column]) for column in ("reserved", "largest_free", "time"))
        state = MemoryState(device, int(row["allocated"]), tuple(holders), *sizes)
        # A dump shows how its rank ended, so if this killed it, there is a crash already.
        stack, step = run.stacks[row["stack"]], int(row["step"])
        free = int(row["device_free"])
        failures.append(OutOfMemory(state, int(row["requested"]), stack, free, step, survived=True))
    failure = max(failures, key=lambda failure: failure.state.time, default=None)
    if failure and rank.ending.fate is not Fate.UNKNOWN:
        return dataclasses.replace(failure, survived=True)
    return failure


def _at_death(run: Run, rank: Rank) -> list[str]:
    """The kernel's kill and a MemoryError fail no allocation of a tensor."""
    history = History(rank)
    is_killed = rank.ending.fate is Fate.VANISHED
    resident = limit = UNKNOWN
    if len(history.rows):
        resident, limit = history.latest("resident"), history.latest("resident_limit")
    holders = recorded_holders(run, rank, HOST_DEVICE, "" if is_killed else "sampled_")
    failed_in_torch = _died_of_it(rank) and rank.ending.error_type != "MemoryError"
    if not holders or failed_in_torch or not ran_out_on_host(history):
        return []
    state = MemoryState(HOST_DEVICE, sum(holder.bytes for holder in holders), tuple(holders))
    of_limit = f" of the {byte_size(limit)} open to it" if limit > 0 else ""
    size = [f"Rank {rank.number} was last seen using {byte_size(resident)}{of_limit}."]
    return [
        *(size if resident >= 0 else []),
        f"Tensors held {byte_size(state.allocated)}:",
        *holder_table(state, rank),
    ]


def _crash(failures: Sequence[tuple[Rank, OutOfMemory]]) -> Finding:
    rank, failure = min(failures, key=lambda pair: pair[1].state.time)
    ranks = ranks_of(rank.number for rank, _ in failures)
    largest = by_line(failure.state.holders, failure.state.device)[:2]
    return Finding(
        Kind.CRASH,
        capitalized(f"{name_ranks(ranks)} ran out of GPU memory{_where(failure)}"),
        culprits=ranks,
        locations=locate(
            {rank.number: failure.stack for rank, failure in failures},
            *({rank.number: line.stack} for line in largest),
        ),
        evidence=tuple(_account(rank, failure)),
        advice="Shrink what the first lines hold: a smaller batch, checkpointing, or sharding.",
        _focus=Focus(failure.state.time, rank.number),
    )


def _close_call(failures: Sequence[tuple[Rank, OutOfMemory]]) -> Finding:
    rank, failure = failures[0]
    ranks = name_ranks(rank.number for rank, _ in failures)
    return Finding(
        Kind.HINT,
        capitalized(f"{ranks} ran out of memory{_where(failure)}, and went on"),
        step=known_step(failure.step),
        locations=locate({rank.number: failure.stack for rank, failure in failures}),
        evidence=tuple(_account(rank, failure)),
        _focus=Focus(failure.state.time, rank.number),
    )


def _peak(rank: Rank, state: MemoryState) -> Finding:
    lines = by_line(state.holders, state.device)
    return Finding(
        Kind.HINT,
        f"Rank {rank.number} peaked at {byte_size(state.allocated)} of tensors on "
        f"{device_name(state.device)}, with {byte_size(state.reserved)} reserved",
        locations=locate(*({rank.number: line.stack} for line in lines[:3])),
        evidence=(*holder_table(state, rank), *_how_to_see_lines(state)),
        _focus=Focus(state.time, rank.number),
    )


def _where(failure: OutOfMemory) -> str:
    frame = user_frame(failure.stack)
    return f" at {frame}" if frame else ""


def _account(rank: Rank, failure: OutOfMemory) -> list[str]:
    state = failure.state
    unlisted = state.allocated - sum(holder.bytes for holder in state.holders)
    if unlisted > state.allocated // 100:
        state = dataclasses.replace(state, holders=(*state.holders, Holder((), unlisted, 1)))
    free = f", which had {byte_size(failure.device_free)} free" if failure.device_free >= 0 else ""
    return [
        f"Rank {rank.number} asked for {byte_size(failure.requested)} on "
        f"{device_name(state.device)}{free}. Tensors held {byte_size(state.allocated)}:",
        *holder_table(state, rank),
        *_fragmentation(failure),
        *_how_to_see_lines(state),
    ]


def _fragmentation(failure: OutOfMemory) -> list[str]:
    state = failure.state
    if state.reserved == UNKNOWN:
        return []
    unused = max(state.reserved - state.allocated, 0)
    pieces = (
        f", in pieces of at most {byte_size(state.largest_free)}" if state.largest_free > 0 else ""
    )
    fact = f"Another {byte_size(unused)} were reserved and unused{pieces}"
    if unused and unused + max(failure.device_free, 0) >= failure.requested:
        return [
            f"{fact}: without this fragmentation the request would have fitted.",
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True usually cures that.",
        ]
    return [f"{fact}, too little for fragmentation to be the cause."]


def _how_to_see_lines(state: MemoryState) -> list[str]:
    unseen = sum(holder.bytes for holder in state.holders if not holder.stack)
    return [_TO_SEE_LINES] if state.device != HOST_DEVICE and unseen > state.allocated / 2 else []
