"""Takes off the prefixes of launchers and log viewers, and keeps what they say of the writer."""

import re
from typing import NamedTuple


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

    @property
    def stream(self) -> "Origin":
        """torch names the rank only on the first line of a C++ message. This is the same on all."""
        return self if self.rank is None else Origin(*self[:3], None, self.pid)


_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T _]"
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_PREFIX = re.compile(
    "|".join(
        (
            r"\[rank(?P<torch>\d{1,6})\[?\]:(?P<traceback> |$)?",
            r"\[rank(?:: |=)(?P<rank>\d{1,6})\] (?!Child process)(?:\|\| )?",  # Lightning
            r"\[(?:\d+,(?:mpirank:)?)?(?P<mpi>\d{1,6})(?:,[\w-]+)?\]<std(?:out|err)>:",
            r"\[[A-Za-z_]+(?P<local>\d{1,3})\]:",  # torchrun --tee
            r" *(?P<task>\d{1,6}):(?: |$)",  # srun -l
            r"\([^()]{0,80}?pid=(?P<pid>\d{1,9})(?:, ip=(?P<ip>[\w.:]+))?\) ?",  # Ray, vLLM
            r"\[(?P<pod>pod/[^\] ]+)\] ?",
            r"(?P<job>[A-Za-z][\w.-]*/\d+)(?: |$)",  # TorchX, NeMo
            r"(?P<host>(?=[a-z.-]*\d)[a-z0-9.-]+)(?:: | +\| )",  # pdsh, docker compose
            rf"\[(?:{_DATE})?{_TIME}\](?: [0-9a-f]{{8}}(?= (?:\[rank=|\|\|)))? ?(?:\|\| )?",
            rf"(?:{_DATE}|[A-Z][a-z]{{2}} [ \d]\d )?{_TIME}(?: std(?:out|err) [FP])?(?: |$)",
            rf"ERROR \d\d-\d\d {_TIME} \[?[\w.]+:\d+\] ?",  # vLLM's logger
            r"\[\d+\] |> ",
        )
    ),
    re.ASCII,
)
_MOST_PREFIXES = 8


def strip_prefixes(text: str, origin: Origin) -> tuple[str, Origin, bool]:
    """Also tells whether torch's exception hook wrote the line, as it does for fatal ones only."""
    start, from_hook = 0, False
    for _ in range(_MOST_PREFIXES):
        if not (match := _PREFIX.match(text, start)):
            break
        start = match.end()
        from_hook = from_hook or match["traceback"] is not None
        origin = _with_prefix(origin, match) if match.lastgroup else origin
    return text[start:], origin, from_hook


def _with_prefix(origin: Origin, match: re.Match[str]) -> Origin:
    if rank := match["torch"] or match["rank"] or match["mpi"]:
        if match["torch"] and origin.rank is not None and origin.local_rank is None:
            origin = origin._replace(local_rank=origin.rank, doubled=True)
        return origin._replace(rank=int(rank))
    if match["local"]:
        return origin._replace(local_rank=int(match["local"]))
    if match["pid"]:
        return origin._replace(node=match["ip"] or origin.node, pid=int(match["pid"]))
    if origin.rank is not None or origin.local_rank is not None:
        return origin  # inside a process's own output, this is part of what it printed
    if match["task"]:
        return origin._replace(node=f"{origin.node}task {match['task']}", task=int(match["task"]))
    return origin._replace(node=origin.node + (match["pod"] or match["job"] or match["host"]))
