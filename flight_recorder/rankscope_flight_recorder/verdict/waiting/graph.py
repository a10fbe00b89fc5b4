"""Follows the waits to where they end: a rank that is elsewhere, a cycle, or a wait for nobody."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from rankscope_flight_recorder.verdict.waiting.attendance import Attendance
from rankscope_flight_recorder.verdict.waiting.waits import Wait

Node = int | Attendance


@dataclass(frozen=True)
class Knot:
    """Ranks from which no wait leads further. One that waits for nothing is a knot by itself."""

    ranks: frozenset[int]
    is_cycle: bool


class WaitGraph:
    """Edges go from a rank to what it waits in, and from there to the ranks that are awaited."""

    def __init__(self, waits: Mapping[int, list[Wait]]) -> None:
        self.waits = waits
        self._next: dict[Node, list[Node]] = {}
        for number, own in waits.items():
            # A rank whose device never got to a collective is awaited there, and awaits nobody.
            blocking = [one.attendance for one in own if number not in one.attendance.queued]
            self._next[number] = [one for one in blocking if one.absent or one.queued]
            for attendance in blocking:
                if attendance not in self._next:
                    self._next[attendance] = [*sorted(attendance.awaited)]
        self._previous: dict[Node, list[Node]] = {}
        for node, edges in self._next.items():
            for target in edges:
                self._previous.setdefault(target, []).append(node)

    def knots(self, starts: Iterable[int]) -> list[Knot]:
        """Those that the waits of these ranks lead to."""
        found = []
        for component in _components(sorted(starts), self._edges):
            if all(target in component for node in component for target in self._edges(node)):
                ranks = frozenset(node for node in component if isinstance(node, int))
                found.append(Knot(ranks, len(ranks) > 1))
        return sorted(found, key=lambda knot: min(knot.ranks))

    def waiting_for(self, ranks: Iterable[int]) -> set[int]:
        """All other ranks that wait for these, directly or not."""
        targets = set(ranks)
        seen: set[Node] = set(targets)
        pending = list(seen)
        while pending:
            fresh = [node for node in self._previous.get(pending.pop(), ()) if node not in seen]
            seen.update(fresh)
            pending += fresh
        return {node for node in seen if isinstance(node, int)} - targets

    def awaited_by(self, number: int) -> set[int]:
        return {one for wait in self.waits.get(number, ()) for one in wait.attendance.absent}

    def shortest_cycle(self, start: int, within: frozenset[int]) -> list[Wait]:
        """Each of these waits is for the rank of the next."""
        paths: list[list[Wait]] = [[]]
        tips, seen = [start], {start}
        for path, tip in zip(paths, tips, strict=False):  # both grow as we go
            for wait in self.waits[tip]:
                awaited = (
                    wait.attendance.awaited & within
                    if wait.attendance in self._edges(tip)
                    else frozenset()
                )
                if start in awaited:
                    return [*path, wait]
                for number in sorted(awaited - seen):
                    seen.add(number)
                    tips.append(number)
                    paths.append([*path, wait])
        return []

    def _edges(self, node: Node) -> list[Node]:
        return self._next.get(node, [])


def _components(starts: Iterable[Node], edges: Callable[[Node], list[Node]]) -> Iterator[set[Node]]:
    """Tarjan's strongly connected components, without recursion: a pipeline makes long chains."""
    order: dict[Hashable, int] = {}
    lowest: dict[Hashable, int] = {}
    unassigned: list[Node] = []
    for start in starts:
        path = [] if start in order else [(start, iter(edges(start)))]
        while path:
            node, targets = path[-1]
            if node not in order:
                order[node] = lowest[node] = len(order)
                unassigned.append(node)
            for target in targets:
                if target not in order:
                    path.append((target, iter(edges(target))))
                    break
                if target in lowest:
                    lowest[node] = min(lowest[node], order[target])
            else:
                path.pop()
                if path:
                    lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[node])
                if lowest[node] == order[node]:
                    component = set()
                    while node not in component:
                        component.add(unassigned[-1])
                        del lowest[unassigned.pop()]
                    yield component
