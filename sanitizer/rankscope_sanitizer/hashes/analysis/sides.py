"""One rank of one run, seen against the same rank of the other run."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from rankscope.core.model.frames import user_frame
from rankscope_sanitizer.hashes.analysis.trace import Call, Tensor, Trace
from rankscope_sanitizer.hashes.records import SiteKind

_OUTCOMES = (SiteKind.LOSS, SiteKind.GRADIENT, SiteKind.STATE_BEFORE, SiteKind.STATE_AFTER)


@dataclass(frozen=True)
class Side:
    trace: Trace
    other_trace: Trace
    is_second: bool

    @property
    def rank(self) -> int:
        return self.trace.rank.number

    @property
    def opposite(self) -> "Side":
        return Side(self.other_trace, self.trace, not self.is_second)

    def is_equal_in(self, step: int) -> bool:
        mine, theirs = self.trace.contents(step), self.other_trace.contents(step)
        return mine.shape == theirs.shape and bool((mine == theirs).all())

    def is_new(self, tensor: Tensor, call: Call) -> bool:
        """Whether the other run never had this value in that step."""
        if tensor.hash is None or call.step not in self.other_trace.ranges:
            return False
        return tensor.hash not in self.other_trace.step(call.step).hashes

    def same_calls(self, call: Call) -> list[Call]:
        """Those of the other run with the same operator, arguments and inputs."""
        if call.step not in self.other_trace.ranges:
            return []
        return self.other_trace.step(call.step).by_signature.get(call.signature, [])

    def counterpart(self, call: Call) -> Call | None:
        """The other run's call of that operator in that module that is most like this one."""
        if call.step not in self.other_trace.ranges:
            return None
        key = call.site.kind, call.site.name
        namesakes = self.other_trace.step(call.step).by_name.get(key, [])
        position = self.position(call)

        def likeness(other: Call) -> tuple[int, ...]:
            pairs = zip(call.inputs, other.inputs, strict=False)
            equal_inputs = sum(mine.hash == theirs.hash for mine, theirs in pairs)
            distance = abs(self.opposite.position(other) - position)
            return (
                other.signature == call.signature,
                -distance,
                equal_inputs,
                other.arguments == call.arguments,
            )

        candidates = [other for other in namesakes if other.site.module == call.site.module]
        best = max(candidates, key=likeness, default=None)
        is_near = best and (
            abs(self.opposite.position(best) - position) <= 1 or _line(best) == _line(call)
        )
        return best if is_near or (best and best.signature == call.signature) else None

    def position(self, call: Call) -> int:
        """How many calls that both runs share precede it in its step, so it holds for both."""
        return _positions(self, call.step)[call]

    def outcomes(self, step: int) -> Iterator[tuple[Call, Call]]:
        """The calls of both runs that read what a step is for: the loss, gradients and state."""
        mine, theirs = self.trace.step(step), self.other_trace.step(step)
        for key, calls in mine.by_name.items():
            if key[0] in _OUTCOMES:
                yield from zip(calls, theirs.by_name.get(key, ()), strict=False)

    def model_results(self, step: int) -> Iterator[tuple[Call, Call]]:
        """The last calls of the models' passes that both runs make, such as an evaluation.

        In a job that trains nothing and calls no module, any call that both make is a result.
        """
        mine, theirs = (_last_calls(trace, step) for trace in (self.trace, self.other_trace))
        for key, calls in mine.items():
            if len(calls) == len(theirs.get(key, ())):
                yield from zip(calls, theirs[key], strict=True)


def _line(call: Call) -> tuple[str, int] | None:
    frame = user_frame(call.stack)
    return (frame.function, frame.line) if frame else None


@functools.lru_cache(maxsize=64)
def _positions(side: Side, step: int) -> dict[Call, int]:
    calls = side.trace.step(step).calls
    is_shared = (
        call.is_operator and bool(call.inputs) and bool(side.same_calls(call)) for call in calls
    )
    return dict(zip(calls, itertools.accumulate(is_shared, initial=0), strict=False))


def _last_calls(trace: Trace, step: int) -> dict[tuple[str, str], list[Call]]:
    calls = [call for call in trace.step(step).calls if call.is_operator and not call.backward]
    if trace.trains or any(call.site.module for call in calls):
        following = [*calls[1:], None]
        pairs = zip(calls, following, strict=False)
        calls = [
            call for call, after in pairs if call.site.module and not (after and after.site.module)
        ]
    by_place: dict[tuple[str, str], list[Call]] = {}
    for call in calls:
        by_place.setdefault((call.site.module, call.site.name), []).append(call)
    return by_place
