"""Follows the results that differ between two runs back to where the difference begins.

Only what a result depends on is visited, so operators that one run has for logging never count.
"""

from collections.abc import Iterator
from typing import NamedTuple

from rankscope_sanitizer.hashes.analysis.causes import Cause
from rankscope_sanitizer.hashes.analysis.sides import Side
from rankscope_sanitizer.hashes.analysis.trace import Call, Tensor
from rankscope_sanitizer.hashes.records import SiteKind


class Origin(NamedTuple):
    side: Side
    call: Call
    cause: Cause | None
    """None for a collective that brought the difference, and for what no operator shows."""
    state: str = ""
    """The name of the weight, the buffer or the optimizer's state that differs."""

    @property
    def is_received(self) -> bool:
        return self.call.site.kind == SiteKind.COLLECTIVE and self.cause is None

    @property
    def order(self) -> tuple[int, ...]:
        """Of one rank's origins, the least is the first. A draw may be extra code as well.

        What seems to be data beside another cause is often a buffer that the call has yet to fill.
        """
        position = self.side.position(self.call)
        is_vague = self.cause is None and not self.is_received
        return (
            self.call.step,
            position,
            is_vague,
            self.cause is Cause.DATA,
            not self.side.is_second,
            self.call.row,
            self.cause is Cause.RNG,
        )


class _Read(NamedTuple):
    side: Side
    call: Call
    tensor: Tensor
    moves_generator: bool = False
    """The result depends on it only because a generator was moved."""


class Search:
    def __init__(self, sides: dict[int, Side], step: int) -> None:
        """`sides` are those of the second run, by rank, and all have hashed the step."""
        self._sides = sides
        self._step = step
        self._waiting: list[_Read] = []
        self._visited: set[tuple[Call, bool]] = set()
        self._sent: dict[tuple[int, bool], list[_Read]] = {}
        self._explained: set[tuple[Side, int, bool]] = set()
        self._origins: list[Origin] = []
        self.changes_results = False

    def origins(self) -> list[Origin]:
        unequal = [side for side in self._sides.values() if not side.is_equal_in(self._step)]
        for side in unequal:
            self._start_from(side)
        self.changes_results = bool(self._waiting or self._origins)
        seeds = list(self._waiting)
        while self._waiting:
            read = self._waiting.pop()
            if (key := (read.side, read.tensor.row, read.moves_generator)) not in self._explained:
                self._explained.add(key)
                self._explain(read)
        for side in unequal:
            self._origins += _unequal_results_of_equal_calls(side, self._step)
        origins = self._origins or [Origin(seed.side, seed.call, None) for seed in seeds]
        return [_blame_settings(origin) for origin in origins]

    def _start_from(self, side: Side) -> None:
        for mine, theirs in side.outcomes(self._step):
            if len(mine.inputs) != len(theirs.inputs) and mine.site.kind == SiteKind.STATE_BEFORE:
                self._origins.append(
                    Origin(side, mine, Cause.STATE, f"the optimizer's state of {mine.site.name}")
                )
            for my_tensor, their_tensor in _unequal(mine.inputs, theirs.inputs):
                self._waiting += [
                    _Read(side, mine, my_tensor),
                    _Read(side.opposite, theirs, their_tensor),
                ]
        for mine, theirs in side.model_results(self._step):
            for my_tensor, their_tensor in _unequal(mine.outputs, theirs.outputs):
                if side.is_new(my_tensor, mine) or side.opposite.is_new(their_tensor, theirs):
                    self._visit(side, mine, False)
                    self._visit(side.opposite, theirs, False)

    def _explain(self, read: _Read) -> None:
        side, tensor = read.side, read.tensor
        moves_generator = read.moves_generator or tensor.is_generator
        writers = list(side.trace.writers(tensor, read.call))
        sources = _sources(side, tensor, writers)
        # Later writers may have replaced all that a collective delivered, as in DDP's buckets.
        sources[1:] = [
            call for call in sources[1:] if call.is_operator or self._sent_to(side, call)
        ]
        if delivery := _delivery(read):
            sources = [delivery]
        for call in sources:
            self._visit(side, call, moves_generator)
        if not sources:
            self._origins.append(_from_outside(read, writers[0][0] if writers else None))

    def _visit(self, side: Side, call: Call, moves_generator: bool) -> None:
        if (call, moves_generator) in self._visited:
            return
        self._visited.add((call, moves_generator))
        if call.site.kind == SiteKind.COLLECTIVE:
            self._origins.append(Origin(side, call, None))
            self._waiting += self._sent_to(side, call)
        elif new := [tensor for tensor in call.inputs if side.is_new(tensor, call)]:
            self._waiting += [_Read(side, call, tensor, moves_generator) for tensor in new]
        elif cause := self._compare(side, call, moves_generator):
            self._origins.append(
                Origin(side, call, Cause.RNG if moves_generator and cause is Cause.CODE else cause)
            )

    def _compare(self, side: Side, call: Call, moves_generator: bool) -> Cause | None:
        """The cause, if the difference begins at this call, whose inputs both runs had."""
        if same := side.same_calls(call):
            if any(other.results == call.results for other in same) or None in _hashes(
                call, generators=False
            ):
                return None
            return Cause.RNG if None in _hashes(call, generators=True) else Cause.OPERATOR
        other = side.counterpart(call)
        if other is None or len(other.inputs) != len(call.inputs):
            return Cause.CODE
        unequal = [theirs for _, theirs in _unequal(call.inputs, other.inputs)]
        new = [tensor for tensor in unequal if side.opposite.is_new(tensor, other)]
        self._waiting += [_Read(side.opposite, other, tensor, moves_generator) for tensor in new]
        if new:
            return None
        return (
            Cause.RNG if unequal and all(tensor.is_generator for tensor in unequal) else Cause.CODE
        )

    def _sent_to(self, side: Side, collective: Call) -> list[_Read]:
        """What any rank gave to it that the other run did not have."""
        key = collective.arguments, side.is_second
        if key not in self._sent:
            self._sent[key] = []
            for of_second_run in self._sides.values():
                peer = of_second_run if side.is_second else of_second_run.opposite
                for call in peer.trace.collectives_near(collective.step).get(
                    collective.arguments, ()
                ):
                    new = [tensor for tensor in call.inputs if peer.is_new(tensor, call)]
                    self._sent[key] += [_Read(peer, call, tensor) for tensor in new]
        return self._sent[key]


def _sources(side: Side, tensor: Tensor, writers: list[tuple[Call, Tensor]]) -> list[Call]:
    """Those of its writers, the latest first, that can have made the tensor differ."""
    sources: list[Call] = []
    for position, (call, written) in enumerate(writers):
        if written.hash == tensor.hash and not sources:
            return [call]
        is_same_memory = written.is_whole_storage and tensor.is_whole_storage and not position
        if is_same_memory and written.hash is not None:
            return []  # something that is no operator has changed it since
        has_new_input = written.hash is None and any(
            side.is_new(given, call) for given in call.inputs
        )
        if call.site.kind == SiteKind.COLLECTIVE or side.is_new(written, call) or has_new_input:
            sources.append(call)
    return sources


def _hashes(call: Call, *, generators: bool) -> list[int | None]:
    return [tensor.hash for tensor in call.inputs if tensor.is_generator == generators]


def _unequal(mine: list[Tensor], theirs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    pairs = zip(mine, theirs, strict=False)
    return [
        (my, their)
        for my, their in pairs
        if my.hash != their.hash and None not in (my.hash, their.hash)
    ]


def _unequal_results_of_equal_calls(side: Side, step: int) -> Iterator[Origin]:
    """These count even if the difference is then rounded or masked away."""
    theirs = side.other_trace.step(step).by_signature
    for signature, calls in side.trace.step(step).by_signature.items():
        if calls[0].is_operator and None not in calls[0].signature:
            for call, other in zip(calls, theirs.get(signature, ()), strict=False):
                if _unequal(call.outputs, other.outputs):
                    yield Origin(side, call, Cause.OPERATOR)


def _delivery(read: _Read) -> Call | None:
    """A backend may receive into a buffer of its own, and copy from there with an operator."""
    side, call, tensor, _ = read
    if call.site.name != "copy_" or not call.outputs:
        return None
    if any(written.hash == tensor.hash for _, written in side.trace.writers(tensor, call)):
        return None
    for writer, _ in side.trace.writers(call.outputs[0], call):
        if writer.site.kind == SiteKind.COLLECTIVE and writer.step == call.step:
            return writer
    return None


def _from_outside(read: _Read, last_writer: Call | None) -> Origin:
    """No operator that ran differently has written the tensor."""
    side, call, tensor, _ = read
    if tensor.is_generator:
        return Origin(side, call, Cause.RNG)
    names = side.trace.step(call.step).state_names
    is_loading = call.site.name in ("copy_", "_to_copy", "clone")
    for candidate in (tensor, *(call.outputs if is_loading else ())):
        if candidate.storage in names:
            return Origin(side, call, Cause.STATE, names[candidate.storage])
    is_computed = last_writer and last_writer.is_operator and last_writer.step == call.step
    if is_computed and last_writer and last_writer.site.module and not tensor.is_whole_storage:
        return Origin(side, call, Cause.CODE)  # another part of the same result
    return Origin(side, call, None if side.trace.has_compiled_kernels else Cause.DATA)


def _blame_settings(origin: Origin) -> Origin:
    """To an optimizer's operators, its settings are arguments like any other."""
    side, call = origin.side, origin.call
    if origin.cause not in (Cause.CODE, Cause.DATA) or call.site.module or call.backward:
        return origin
    if call.step not in side.other_trace.ranges:
        return origin
    mine, theirs = (
        trace.step(call.step).of_kind(SiteKind.SETTINGS) for trace in (side.trace, side.other_trace)
    )
    for settings, other in zip(mine, theirs, strict=False):
        if settings.row < call.row and settings.arguments != other.arguments:
            return Origin(side, settings, Cause.SETTINGS)
    return origin
