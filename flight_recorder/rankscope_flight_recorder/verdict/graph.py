"""A directed graph of waits, which is followed to the nodes from which no edge leads further."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)


class WaitGraph(Generic[Node]):
    def __init__(self, targets_of: Mapping[Node, Sequence[Node]]) -> None:
        self._next = targets_of
        self._previous: dict[Node, list[Node]] = {}
        for node, targets in targets_of.items():
            for target in targets:
                self._previous.setdefault(target, []).append(node)

    def targets(self, node: Node) -> Sequence[Node]:
        return self._next.get(node, ())

    def ends(self, starts: Iterable[Node]) -> list[frozenset[Node]]:
        """Where the edges from these nodes end: at a single node, or in a cycle of several."""
        return [
            frozenset(component)
            for component in _components(starts, self.targets)
            if all(target in component for node in component for target in self.targets(node))
        ]

    def leading_to(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and all from which edges lead to them."""
        reached = set(nodes)
        pending = list(reached)
        while pending:
            fresh = [node for node in self._previous.get(pending.pop(), ()) if node not in reached]
            reached.update(fresh)
            pending += fresh
        return reached

    def shortest_cycle(self, start: Node) -> list[Node]:
        """It begins with `start`, and each node has an edge to the next."""
        came_from: dict[Node, Node] = {}
        frontier = [start]
        for node in frontier:  # it grows as we go
            for target in self.targets(node):
                if target == start:
                    path = [node]
                    while path[-1] != start:
                        path.append(came_from[path[-1]])
                    return path[::-1]
                if target not in came_from:
                    came_from[target] = node
                    frontier.append(target)
        return []


def _components(
    starts: Iterable[Node], targets_of: Callable[[Node], Sequence[Node]]
) -> Iterator[set[Node]]:
    """Tarjan's strongly connected components, without recursion: a pipeline makes long chains."""
    order: dict[Node, int] = {}
    lowest: dict[Node, int] = {}
    unassigned: list[Node] = []
    for start in starts:
        path = [] if start in order else [(start, iter(targets_of(start)))]
        while path:
            node, targets = path[-1]
            if node not in order:
                order[node] = lowest[node] = len(order)
                unassigned.append(node)
            for target in targets:
                if target not in order:
                    path.append((target, iter(targets_of(target))))
                    break
                if target in lowest:
                    lowest[node] = min(lowest[node], order[target])
            else:
                path.pop()
                if path:
                    lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[node])
                if lowest[node] == order[node]:
                    component: set[Node] = set()
                    while node not in component:
                        component.add(unassigned[-1])
                        del lowest[unassigned.pop()]
                    yield component
