"""Takes off the prefixes of launchers and log viewers, and keeps what they say of the writer.

The named groups of a dialect's prefix are `rank`, `local`, `task`, `pid`, `ip`, `node` and:

    torch_rank   the global rank, unless torchrun's role is called `rank` too
    hook         torch's hook for uncaught exceptions wrote the line
    actor        the writer is one of many actors, each of which may hold an engine
    engine_rank  counts within an inference engine
"""

import functools
import re
from typing import NamedTuple

from rankscope_flight_recorder.readers.logs.dialects import DIALECTS

_CACHED = 1 << 14


class Origin(NamedTuple):
    """Who wrote a line, as far as its prefixes tell."""

    node: str = ""
    """A pod, a host or a Slurm task: anything that may hold several ranks."""
    task: int | None = None
    local_rank: int | None = None
    rank: int | None = None
    pid: int | None = None
    doubled: bool = False
    """It had two `[rankN]:`, because torchrun's role is called `rank` too. The outer is local."""
    in_actor: bool = False
    """An engine's ranks are then not the job's."""

    @property
    def stream(self) -> "Origin":
        """Some writers name the rank only on a message's first line. This is the same on all."""
        return self if self.rank is None else _without_rank(self)


@functools.lru_cache(maxsize=_CACHED)
def _without_rank(origin: Origin) -> Origin:
    return origin._replace(rank=None, doubled=False)


_MOST_PREFIXES = 8
_GROUP = re.compile(r"\(\?P<(\w+)>")
_PATTERNS = {
    f"prefix{index}": pattern
    for index, pattern in enumerate(prefix for dialect in DIALECTS for prefix in dialect.prefixes)
}
_FIELDS = {name: _GROUP.findall(pattern) for name, pattern in _PATTERNS.items()}
_GROUPS = {name: [name + field for field in fields] for name, fields in _FIELDS.items()}


def _alternative(name: str) -> str:
    """One expression for all prefixes is fastest, and in it no two groups may have one name."""
    renamed = _GROUP.sub(rf"(?P<{name}\1>", _PATTERNS[name])
    return f"{renamed}(?P<{name}>)" if _FIELDS[name] else renamed


_PREFIX = re.compile("|".join(map(_alternative, _PATTERNS)), re.ASCII)


def strip_prefixes(text: str, origin: Origin) -> tuple[str, Origin, bool]:
    """Also tells whether torch's exception hook wrote the line, as it does for fatal ones only."""
    start, from_hook = 0, False
    for _ in range(_MOST_PREFIXES):
        if not (match := _PREFIX.match(text, start)):
            break
        start = match.end()
        if name := match.lastgroup:
            origin, is_hook = _after_prefix(origin, name, match.group(name, *_GROUPS[name]))
            from_hook = from_hook or is_hook
    return text[start:], origin, from_hook


@functools.lru_cache(maxsize=_CACHED)
def _after_prefix(origin: Origin, name: str, groups: tuple[str | None, ...]) -> tuple[Origin, bool]:
    fields = dict(zip(_FIELDS[name], groups[1:], strict=True))
    return _with_prefix(origin, fields), fields.get("hook") is not None


def _with_prefix(origin: Origin, fields: dict[str, str | None]) -> Origin:
    if rank := fields.get("torch_rank"):
        if origin.rank is not None and origin.local_rank is None and origin.pid is None:
            origin = origin._replace(local_rank=origin.rank, doubled=True)
        return origin._replace(rank=int(rank))
    if rank := fields.get("rank"):
        return origin._replace(rank=int(rank))
    if local_rank := fields.get("local"):
        return origin._replace(local_rank=int(local_rank))
    if (rank := fields.get("engine_rank")) and not origin.in_actor:
        origin = origin._replace(rank=int(rank))
    if pid := fields.get("pid"):
        in_actor = origin.in_actor or "actor" in fields
        return origin._replace(
            node=fields.get("ip") or origin.node, pid=int(pid), in_actor=in_actor
        )
    if origin.rank is not None or origin.local_rank is not None:
        return origin  # inside a process's own output, this is part of what it printed
    if task := fields.get("task"):
        return origin._replace(node=f"{origin.node}task {task}", task=int(task))
    return origin._replace(node=origin.node + (fields.get("node") or ""))
