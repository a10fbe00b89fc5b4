"""Which rank each trace belongs to, and which traces make up one run."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rankscope.core.inputs.file_names import MOST_RANKS, rank_in_name
from rankscope_profiler.readers.timeline.collective_arguments import whole_number
from rankscope_profiler.readers.timeline.timeline import Timeline

_SAME_RUN_WITHIN_NS = 600_000_000_000


@dataclass(eq=False)
class Window:
    """A stretch of time in one process, from one file."""

    name: str
    timeline: Timeline
    distributed: dict[str, Any]
    caveats: list[str]
    """Each goes on from the file's name."""
    session: int = 0
    """Tells apart processes of the same pid, which is common in containers."""
    shares_file: bool = False
    first_step: int | None = None

    @property
    def world_size(self) -> int | None:
        return whole_number(self.distributed.get("world_size"), MOST_RANKS) or None

    @property
    def stated_rank(self) -> int | None:
        rank = whole_number(self.distributed.get("rank"), MOST_RANKS)
        if rank is None and not self.shares_file:
            return rank_in_name(self.name)
        return rank

    @property
    def start(self) -> int:
        return self.timeline.process.started

    @property
    def end(self) -> int:
        return self.timeline.process.last_seen

    @property
    def process(self) -> tuple[str | None, int | None, int]:
        return self.timeline.process.host, self.timeline.process.pid, self.session


def select(windows: list[Window]) -> tuple[dict[int, list[Window]], list[tuple[str, str]]]:
    """The windows of each rank of the newest run, in order, and the files left out with why."""
    newest = max(windows, key=lambda window: window.end)
    sizes = [window.world_size for window in sorted(windows, key=lambda window: -window.end)]
    size = next(filter(None, sizes), None)
    of_rank: dict[int, list[Window]] = defaultdict(list)
    fitting = [window for window in windows if window.world_size in (None, size)]
    for window, rank in zip(fitting, _ranks(fitting), strict=True):
        of_rank[rank].append(window)
    chosen = {rank: _last_process(found) for rank, found in of_rank.items()}
    if sum(map(len, chosen.values())) < len(windows):
        # There are several runs, so a rank that the newest lacks must not come from an older one.
        began = min((own[0].start for own in chosen.values() if newest in own), default=0)
        chosen = {
            rank: own for rank, own in chosen.items() if own[-1].end >= began - _SAME_RUN_WITHIN_NS
        }
    used = {id(window) for own in chosen.values() for window in own}
    reason = f"it is of another run than {newest.name}; give it by itself to read it"
    left_out = [(window.name, reason) for window in windows if id(window) not in used]
    for rank, own in chosen.items():
        chosen[rank] = own[:1]
        for window in own[1:]:
            if window.start < (kept := chosen[rank][-1]).end:
                left_out.append((window.name, f"it covers the same time as {kept.name}"))
            else:
                chosen[rank].append(window)
    return dict(sorted(chosen.items())), left_out


def _ranks(windows: list[Window]) -> list[int]:
    """Processes that state no rank and ran at the same time are numbered in order of name."""
    of_process = {w.process: w.stated_rank for w in windows if w.stated_rank is not None}
    unnamed = [w for w in windows if w.stated_rank is None and w.process not in of_process]
    taken = {window.stated_rank for window in windows}
    free = (rank for rank in range(MOST_RANKS) if rank not in taken)
    newest = max(windows, key=lambda window: window.end)
    for window in sorted(unnamed, key=lambda window: _natural_order(window.name)):
        is_concurrent = window.end >= newest.start
        if is_concurrent and window.process not in of_process:
            of_process[window.process] = next(free)
    return [
        of_process.get(w.process, 0) if w.stated_rank is None else w.stated_rank for w in windows
    ]


def _last_process(windows: list[Window]) -> list[Window]:
    process = max(windows, key=lambda window: window.end).process
    own = [window for window in windows if window.process == process]
    own.sort(key=lambda window: (window.start, -window.end))
    for at in range(len(own) - 1, 0, -1):
        before, after = own[at - 1], own[at]
        if before.first_step is None or after.first_step is None:
            continue
        if after.start >= before.end and after.first_step <= before.first_step:
            return own[at:]  # the steps begin again
    return own


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)
