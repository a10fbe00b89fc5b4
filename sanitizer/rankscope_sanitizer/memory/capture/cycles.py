"""Finds the reference cycles among objects that no variable leads to."""

import gc
import graphlib
import itertools
import operator
from collections.abc import Container, Iterator

from rankscope_sanitizer.memory.capture.references import referents

_MOST_ANCESTORS = 2000


class Unnamed:
    def __init__(self, named: Container[int]) -> None:
        everything = _all_but_tuples()
        self.objects = {id(value): value for value in everything if id(value) not in named}
        # These are among the items too: cycles that would hold them all until the next collection.
        for ours in (everything, self):
            self.objects.pop(id(ours), None)
        everything.clear()
        self._referrers: dict[int, list[int]] = {}
        for key, parent in self.objects.items():
            for child in _through_tuples(parent):
                if id(child) in self.objects:
                    self._referrers.setdefault(id(child), []).append(key)

    def cycle_above(self, target: object) -> str | None:
        """The types on a cycle that refers to it, such as `Record -> list -> Record`."""
        above: dict[int, list[int]] = {}
        waiting = [id(target)]
        while waiting and len(above) < _MOST_ANCESTORS:
            if (key := waiting.pop()) not in above:
                above[key] = self._referrers.get(key, [])
                waiting += above[key]
        try:
            graphlib.TopologicalSorter(above).prepare()
        except graphlib.CycleError as error:
            names = [type(self.objects[key]).__name__ for key in error.args[1][:-1]]
            names = [name for name in names if name not in ("dict", "cell")][:8] or ["dict"]
            first = names.index(min(names))
            return " -> ".join([*names[first:], *names[: first + 1]])
        return None


def _all_but_tuples() -> list[object]:
    # Holding a tuple that another thread is still filling raises SystemError in that thread.
    # These iterators all run within the one call to `list`, so no other thread runs meanwhile.
    # Not with `tee`, whose buffers would hold themselves and, with that, every object.
    everything: list[object] = []
    fill = map(everything.extend, itertools.starmap(gc.get_objects, [()]))
    is_wanted = map(operator.is_not, map(type, everything), itertools.repeat(tuple))
    wanted = itertools.compress(everything, is_wanted)
    clear = itertools.starmap(everything.clear, [()])
    return list(itertools.chain(filter(None, fill), wanted, filter(None, clear)))


def _through_tuples(parent: object, depth: int = 4) -> Iterator[object]:
    for child in referents(parent):
        if type(child) is not tuple:
            yield child
        elif depth:
            yield from _through_tuples(child, depth - 1)
