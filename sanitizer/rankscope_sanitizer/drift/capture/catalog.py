"""Which series belong to each optimizer. Finding their models takes a walk of the heap."""

import functools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rankscope_sanitizer.drift.capture.series import Series
from rankscope_sanitizer.drift.records import Kind
from rankscope_sanitizer.tap import models

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_MOST_HEAP_WALKS = 16


class Catalog:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._series: list[Series] = []
        self._of_optimizer: weakref.WeakKeyDictionary[Any, tuple[int, list[Series]]]
        self._of_optimizer = weakref.WeakKeyDictionary()
        self._of_parameter: dict[int, weakref.ref[Any]] = {}
        self._heap_walks = 0

    def alive(self) -> list[Series]:
        self._series = [series for series in self._series if not series.is_gone]
        return list(self._series)

    def without_optimizer(self) -> list[Series]:
        """Those of the models that had gradients when the first of them was found."""
        if not self._series and self._heap_walks < _MOST_HEAP_WALKS:
            self._walk_heap()
            roots = _distinct(map(self._root_of, self._of_parameter))
            self._series_around(filter(models.has_gradients, roots))
        return list(self._series)

    def due_at(self, optimizer: Any) -> list[Series]:
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        known = self._of_optimizer.get(optimizer)
        if not known or known[0] != count:
            known = self._of_optimizer[optimizer] = count, self._series_of(optimizer)
        return [series for series in known[1] if series.is_due_at(optimizer)]

    def _series_of(self, optimizer: Any) -> list[Series]:
        held = [
            (index, at, id(parameter))
            for index, group in enumerate(optimizer.param_groups)
            for at, parameter in enumerate(group["params"])
        ]
        if any(self._root_of(key) is None for *_, key in held):
            if self._heap_walks >= _MOST_HEAP_WALKS:
                self._session.gap("the drift check leaves out the parameters of later optimizers")
                return []
            self._walk_heap()
        found = self._series_around(self._root_of(key) for *_, key in held)
        if loose := [(index, at) for index, at, key in held if self._root_of(key) is None]:
            series = Series(self._session, type(optimizer).__name__)
            for index, at in loose:
                fetch = functools.partial(models.parameter_at, weakref.ref(optimizer), index, at)
                series.add(f"param_groups[{index}][{at}]", Kind.PARAMETER, fetch, None)
            self._series.append(series)
            found.append(series)
        return found

    def _walk_heap(self) -> None:
        self._heap_walks += 1
        roots = models.roots_by_parameter()
        self._of_parameter = {key: weakref.ref(root) for key, root in roots.items()}

    def _root_of(self, key: int) -> Any:
        reference = self._of_parameter.get(key)
        return reference and reference()

    def _series_around(self, roots: Iterable[Any]) -> list[Series]:
        found = []
        for root in _distinct(roots):
            series = next((one for one in self._series if one.is_of(root)), None)
            if series is None:
                self._series.append(series := Series(self._session, models.name_of(root), root))
            else:
                series.look_for_members()
            found.append(series)
        return found


def _distinct(roots: Iterable[Any]) -> list[Any]:
    return list({id(root): root for root in roots if root is not None}.values())
