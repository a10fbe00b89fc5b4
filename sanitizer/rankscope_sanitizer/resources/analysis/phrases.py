"""How resources and their growth are written for people."""

from typing import NamedTuple

from rankscope_sanitizer.memory.analysis.wording import piled_up, time_left
from rankscope_sanitizer.memory.growth import Growth
from rankscope_sanitizer.memory.history import History
from rankscope_sanitizer.resources.kinds import ResourceKind


class _Words(NamedTuple):
    one: str
    many: str
    left: str
    advice: str


WORDS = {
    ResourceKind.FILE: _Words("file", "files", "open", "Close it, or open it in a `with` block."),
    ResourceKind.SOCKET: _Words("socket", "sockets", "open", "Close it, or reuse one connection."),
    ResourceKind.TEMPORARY_DIRECTORY: _Words(
        "temporary directory",
        "temporary directories",
        "behind",
        "Remove it, or use a `with` block.",
    ),
    ResourceKind.SHARED_MEMORY: _Words(
        "block of shared memory",
        "blocks of shared memory",
        "behind",
        "Close and unlink a SharedMemory. Of a DataLoader's batch, keep only a `.clone()`.",
    ),
    ResourceKind.THREAD: _Words("thread", "threads", "running", "Stop and join it, or reuse one."),
    ResourceKind.PROCESS_GROUP: _Words(
        "process group",
        "process groups",
        "undestroyed",
        "Make each group once, and end with `destroy_process_group()`.",
    ),
    ResourceKind.WORK: _Words(
        "async collective",
        "async collectives",
        "without a wait",
        "Call `wait()` on its Work: until then its result is not ready and its errors are lost.",
    ),
}


def count_of(count: int, kind: ResourceKind) -> str:
    return f"{count:,} {WORDS[kind].one if count == 1 else WORDS[kind].many}"


def rate_of(per_turn: float, one: str, many: str, history: History) -> str:
    if per_turn < 0.67:
        return f"1 {one} every {1 / per_turn:,.0f} {history.unit}s"
    return f"{per_turn:,.0f} {one if round(per_turn) == 1 else many} a {history.unit}"


def trend(history: History, growth: Growth, many: str) -> str:
    return piled_up(f"{growth.amount:,.0f} {many}", history, growth)


def outlook(history: History, what: str) -> list[str]:
    growth = history.growth(what, 1)
    if not growth or (limit := history.latest(f"{what}_limit")) <= 0:
        return []
    left = time_left(history, max(limit - history.latest(what), 0) / growth.per_turn)
    return [f"At this rate it reaches its limit of {limit:,} {what} in {left}."]
