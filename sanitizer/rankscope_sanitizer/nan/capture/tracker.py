"""Follows non-finite values from storage to storage, so that one that does harm has an origin.

Making one is no fault yet: jobs and torch's own derivatives do so, and mask it on the next line.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankscope_sanitizer.nan.records import ON_PURPOSE_IF_INFINITE, Cause, Value

_MOST_STORAGES = 1 << 14
"""Masks fill the table over time, and it must stay too small to be taken for a leak."""


@dataclass(slots=True)
class Reading:
    """One tensor at one moment. On a device, its `value` is filled in later."""

    storage: int
    value: int


class Place(NamedTuple):
    """An operator call. In a backward pass it has a `node`, and a `forward` stack if known."""

    time: int
    step: int
    operator: int
    module: int
    stack: int
    node: int = 0
    forward: int = 0


@dataclass(frozen=True, eq=False)
class Origin:
    place: Place
    cause: Cause
    value: int
    before: int = 0
    """The stack that made the mask, or that last called compiled code."""
    turned: Place | None = None
    """Where its infinity became NaN."""
    exchange: tuple[int, int] = (0, 0)
    """The lane and the ordinal of the collective that brought it."""

    @property
    def is_mask(self) -> bool:
        return self.cause in ON_PURPOSE_IF_INFINITE and self.value == Value.INFINITE


class Tracker:
    def __init__(self, mark: Callable[[int, bool], object], compiled: Callable[[], int]) -> None:
        """`mark` is told which storages have an origin. `compiled` gives a stack, or 0."""
        self._mark = mark
        self._compiled = compiled
        self._origins: dict[int, Origin] = {}
        self._awaited_in_step: dict[int, int] = {}
        self._first_infinity: dict[int, int] = {}

    def operator(
        self, place: Place, inputs: Sequence[Reading], outputs: Sequence[Reading], constant: bool
    ) -> Origin | None:
        """The origin of its non-finite outputs, if it has any."""
        worst = max((output.value for output in outputs), default=Value.FINITE)
        origin = None
        if worst:
            delivered = self._delivered(place, inputs, outputs)
            origin = delivered or self._explain(place, inputs, worst, constant)
        for output in outputs:
            self.assign(output.storage, origin if output.value else None)
        return origin

    def origin_among(self, readings: Sequence[Reading], place: Place) -> Origin | None:
        origins = [self._origin_of(reading, place) for reading in readings if reading.value]
        return min(origins, key=lambda origin: (origin.cause, origin.place.time), default=None)

    def receive(self, storage: int, origin: Origin, step: int) -> None:
        """A collective is about to write to it."""
        self.assign(storage, origin)
        self._awaited_in_step[storage] = step

    def assign(self, storage: int, origin: Origin | None) -> None:
        """An origin counts only while its storage is found to be non-finite."""
        self._origins.pop(storage, None)
        self._awaited_in_step.pop(storage, None)
        self._mark(storage, origin is not None)
        if origin:
            self._origins[storage] = origin
            if len(self._origins) > _MOST_STORAGES:
                self.assign(next(iter(self._origins)), None)

    def _delivered(
        self, place: Place, inputs: Sequence[Reading], outputs: Sequence[Reading]
    ) -> Origin | None:
        """A backend may receive into a buffer of its own, and copy from there with an operator."""
        spoiled = [reading.storage for reading in inputs if reading.value]
        if spoiled and not any(storage in self._origins for storage in spoiled):
            for output in outputs:
                if self._awaited_in_step.get(output.storage) == place.step:
                    return self._origins[output.storage]
        return None

    def _explain(
        self, place: Place, inputs: Sequence[Reading], worst: int, constant: bool
    ) -> Origin:
        if carried := self.origin_among(
            [reading for reading in inputs if reading.value >= worst], place
        ):
            return carried
        if infinity := self.origin_among(inputs, place):
            if infinity.is_mask or self._is_habit(infinity, place):
                return Origin(place, Cause.FROM_MASK, worst, before=infinity.place.stack)
            return dataclasses.replace(infinity, turned=infinity.turned or place)
        if worst == Value.INFINITE and not place.node:
            self._first_infinity.setdefault(place.stack, place.step)
        return Origin(place, Cause.CONSTANT if constant else Cause.MADE, worst)

    def _is_habit(self, infinity: Origin, now: Place) -> bool:
        """Its line made infinities steps ago, and no harm came of them: think of `mask.log()`."""
        first = self._first_infinity.get(infinity.place.stack, now.step)
        return infinity.cause is Cause.MADE and first < now.step - 1

    def _origin_of(self, reading: Reading, place: Place) -> Origin:
        origin = self._origins.get(reading.storage)
        # A data set is read in every step. What counts is the first look in the step that failed.
        is_stale = origin and origin.cause is Cause.FOUND and origin.place.step < place.step
        if origin is None or is_stale or (origin.is_mask and reading.value == Value.NAN):
            compiled = self._compiled() if reading.value == Value.NAN else 0
            cause = Cause.COMPILED if compiled else Cause.FOUND
            origin = Origin(place, cause, reading.value, compiled)
            if reading.value == Value.NAN:
                self.assign(reading.storage, origin)
        elif origin.cause is Cause.RECEIVED and origin.value == Value.UNMEASURED:
            origin = self._origins[reading.storage] = dataclasses.replace(
                origin, value=reading.value
            )
        return origin
