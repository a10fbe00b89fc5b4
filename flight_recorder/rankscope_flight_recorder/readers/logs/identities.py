"""Which global rank wrote a line. Where the logs do not settle it, the answer is no rank."""

import re
from collections import defaultdict
from collections.abc import Sequence

from rankscope.core.inputs.file_names import rank_in_name
from rankscope.core.model.run import Run
from rankscope_flight_recorder.readers.logs.evidence import Evidence
from rankscope_flight_recorder.readers.logs.lines import Line
from rankscope_flight_recorder.readers.logs.prefixes import Origin

_TORCHRUN_FILE = re.compile(r"attempt_\d+/(\d{1,3})/std(?:err|out)\.log$")


class Identities:
    def __init__(self, logs: Sequence[Evidence], run: Run) -> None:
        self._ranks_of_pid: dict[int | None, set[int]] = defaultdict(set)
        for rank in run:
            self._ranks_of_pid[rank.process.pid].add(rank.number)
        self._nodes: dict[tuple[str, str], _Node] = defaultdict(_Node)
        for log in logs:
            self._learn(log)
        # Several unlabelled files are the streams of one node, unless their ranks say otherwise.
        self._whole = _Node.merged(list(self._nodes.values()))
        has_launcher = any(log.launcher_nodes for log in logs)
        self._tasks_are_ranks = not has_launcher and self._tasks_fit_ranks()
        self._one_label = len({label for _, label in self._nodes if label}) <= 1
        # A line with both a local rank and a process id places the lines that have only the id.
        for log in logs:
            started = [
                Line(log.file, 0, "", origin)
                for origin in log.origins
                if origin.local_rank is not None
            ]
            for line in started + log.lines_about_processes():
                if line.origin.pid and (number := self.rank_of(line)) is not None:
                    self._ranks_of_pid[line.origin.pid].add(number)
        self.ranks = {
            number
            for log in logs
            for origin in log.origins
            if (number := self.rank_of(Line(log.file, 0, "", origin))) is not None
        }
        """The ranks that wrote anything."""

    def _learn(self, log: Evidence) -> None:
        for origin in log.origins | {line.origin for line in log.lines_about_processes()}:
            origin = _with_file_name(origin, log.file)
            self._nodes[log.file, origin.node].learn(origin)
            if origin.pid is not None and origin.rank is not None:
                self._ranks_of_pid[origin.pid].add(origin.rank)
        for label in log.launcher_nodes:
            self._nodes[log.file, label].has_launcher = True
            self._nodes[log.file, label].stopped = len(log.stopped)
        for work in log.works:
            # Up to torch 2.1, the only rank in a log is this one, within the group.
            if work.line.origin.rank is None:
                self._nodes[log.file, work.line.origin.node].ranks.add(work.group_rank)

    def _tasks_fit_ranks(self) -> bool:
        tasks = {node.task: node for node in self._nodes.values() if node.task is not None}
        # With far more ranks than tasks, each task started several.
        too_few = 0 in tasks and max(self._whole.ranks, default=0) > 2 * max(tasks) + 1
        return not too_few and all(node.ranks <= {task} for task, node in tasks.items())

    def rank_of(self, line: Line) -> int | None:
        origin = _with_file_name(line.origin, line.file)
        node = self._nodes[line.file, origin.node]
        if origin.rank is not None and origin.local_rank is None and node.role_is_rank:
            origin = origin._replace(local_rank=origin.rank, rank=None)
        if origin.rank is not None:
            return origin.rank
        if origin.pid is not None and len(ranks := self._ranks_of_pid[origin.pid]) == 1:
            return min(ranks)
        if origin.local_rank is not None:
            return self._from_local_rank(origin.local_rank, node)
        if origin.pid is not None and origin.task is None:
            return None
        if origin.task is not None and self._tasks_are_ranks:
            return origin.task
        holds_one_rank = origin.node and not node.has_launcher and not self._one_label
        return min(node.ranks) if holds_one_rank and len(node.ranks) == 1 else None

    def _from_local_rank(self, local_rank: int, node: "_Node") -> int | None:
        offsets = node.offsets or (self._whole.offsets if self._one_label else set())
        if offsets:
            return local_rank + min(offsets) if len(offsets) == 1 else None
        is_first_node = self._whole.could_be_first_node() if self._one_label else False
        return local_rank if is_first_node else None


class _Node:
    """The lines of one file that have the same node label."""

    def __init__(self) -> None:
        self.task: int | None = None
        self.ranks: set[int] = set()
        self.local_ranks: set[int] = set()
        self.offsets: set[int] = set()
        """Global minus local rank. Several: the output of several nodes is mixed."""
        self.has_launcher = False
        self.stopped = 0
        self.role_is_rank = False

    def learn(self, origin: Origin) -> None:
        self.task = origin.task if origin.task is not None else self.task
        if origin.rank is not None:
            self.ranks.add(origin.rank)
        if origin.local_rank is not None:
            self.local_ranks.add(origin.local_rank)
            if origin.rank is not None:
                self.offsets.add(origin.rank - origin.local_rank)
        self.role_is_rank = self.role_is_rank or origin.doubled

    def could_be_first_node(self) -> bool:
        """No rank is known that this node's processes could not have."""
        most = max(self.local_ranks | {self.stopped})
        return not self.ranks or (min(self.ranks) <= most and max(self.ranks) <= max(most, 7))

    @staticmethod
    def merged(nodes: Sequence["_Node"]) -> "_Node":
        whole = _Node()
        for node in nodes:
            whole.ranks |= node.ranks
            whole.local_ranks |= node.local_ranks
            whole.offsets |= node.offsets
            whole.stopped = max(whole.stopped, node.stopped)
        return whole


def _with_file_name(origin: Origin, file: str) -> Origin:
    """A file that holds the output of one rank often says so in its name."""
    if origin.local_rank is None and (local := _TORCHRUN_FILE.search(file)):
        return origin._replace(local_rank=int(local[1]))
    if origin._replace(pid=None) == Origin() and (named := rank_in_name(file)) is not None:
        return origin._replace(rank=named)
    return origin
