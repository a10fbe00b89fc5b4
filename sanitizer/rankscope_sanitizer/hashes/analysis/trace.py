"""The hashed calls of one rank, step by step, and which of them wrote each tensor."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankscope.core.model.frames import Stack
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope_sanitizer.hashes import records
from rankscope_sanitizer.hashes.records import RowFlag, RowKind, SiteKind
from rankscope_sanitizer.tap.reading import table_of

ROWS = table_of(records.ROWS, records.ROW_COLUMNS)
SITES = table_of(records.SITES, records.SITE_COLUMNS)
_MOST_WRITERS = 4096
_UNKNOWN, _WHOLE, _GENERATOR = (flag.value for flag in RowFlag)


class Site(NamedTuple):
    kind: int = SiteKind.OPERATOR
    name: str = "an operator"
    outer: str = ""
    module: str = ""
    stack: Stack = ()


class Tensor(NamedTuple):
    """What a call read or wrote. A generator's state counts as one."""

    row: int
    hash: int | None
    storage: int
    is_whole_storage: bool
    is_generator: bool
    geometry: int


@dataclass(eq=False)
class Call:
    row: int
    step: int
    site: Site
    arguments: int
    backward: "Call | None"
    """The start of the backward pass in which it ran."""
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    @property
    def is_operator(self) -> bool:
        return self.site.kind == SiteKind.OPERATOR

    @property
    def stack(self) -> Stack:
        """On a device, the backward pass runs on a thread with no Python frames."""
        return self.site.stack or (self.backward.site.stack if self.backward else ())

    @functools.cached_property
    def signature(self) -> tuple[object, ...]:
        return self.site.name, self.arguments, *(tensor.hash for tensor in self.inputs)

    @property
    def results(self) -> tuple[int | None, ...]:
        return tuple(tensor.hash for tensor in self.outputs)


class Step:
    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls
        self.hashes = {tensor.hash for call in calls for tensor in (*call.inputs, *call.outputs)}
        self.by_signature: dict[object, list[Call]] = {}
        self.by_name: dict[tuple[int, str], list[Call]] = {}
        for call in calls:
            self.by_signature.setdefault(call.signature, []).append(call)
            self.by_name.setdefault((call.site.kind, call.site.name), []).append(call)

    @functools.cached_property
    def written_at(self) -> dict[int, tuple[Call, Tensor]]:
        return {tensor.row: (call, tensor) for call in self.calls for tensor in call.outputs}

    @functools.cached_property
    def state_names(self) -> dict[int, str]:
        """By storage: of the weights, the buffers and the optimizers' state."""
        names = {}
        for call in self.of_kind(SiteKind.STATE_BEFORE, SiteKind.STATE_AFTER):
            for position, tensor in enumerate(call.inputs):
                prefix = "the optimizer's state of " if position else ""
                names[tensor.storage] = prefix + call.site.name
        return names

    def of_kind(self, *kinds: SiteKind) -> list[Call]:
        return [call for call in self.calls if call.site.kind in kinds]


class Trace:
    def __init__(self, run: Run, rank: Rank, step_offset: int = 0) -> None:
        self.rank = rank
        self._rows = rank.table(ROWS, keep=False)
        self._offset = step_offset
        self._sites = {
            number: Site(
                kind, run.strings[name], run.strings[outer], run.strings[module], run.stacks[stack]
            )
            for stack, name, outer, module, kind, number in rank.table(SITES, keep=False).tolist()
        }
        self.trains = any(site.kind == SiteKind.LOSS for site in self._sites.values())
        self.has_compiled_kernels = any(
            site.kind == SiteKind.COMPILED for site in self._sites.values()
        )
        self.ranges = dict(self._whole_steps())
        """The rows of each step that is there from its start."""
        self.step = functools.cache(self._step)
        self.collectives_near = functools.cache(self._collectives_near)

    def contents(self, step: int) -> Rows:
        """Equal for two steps in which the same calls read and wrote the same."""
        rows: Rows = self._rows[["kind", "hash"]][slice(*self.ranges[step])]
        return rows

    def writers(self, tensor: Tensor, reader: Call) -> Iterator[tuple[Call, Tensor]]:
        """The latest first, back to one that wrote the whole storage, or to a gap in the steps."""
        first_step = reader.step
        while first_step - 1 in self.ranges:
            first_step -= 1
        keys = np.array([self.ranges[first_step][0], reader.row], np.uint64) | np.uint64(
            tensor.storage << 32
        )
        start, end = np.searchsorted(self._writes, keys)
        for key in self._writes[max(start, end - _MOST_WRITERS) : end][::-1].tolist():
            row = key & 0xFFFFFFFF
            step = int(self._rows["step"][row]) + self._offset
            if step in self.ranges and (written := self.step(step).written_at.get(row)):
                yield written
                if written[1].is_whole_storage:
                    return

    @functools.cached_property
    def _writes(self) -> Rows:
        """A storage and a row in each number, in order."""
        rows = np.flatnonzero(self._rows["kind"] == RowKind.OUTPUT)
        return np.sort(
            self._rows["place"][rows].astype(np.uint64) << np.uint64(32) | rows.astype(np.uint64)
        )

    def _collectives_near(self, step: int) -> dict[int, list[Call]]:
        """By key. Two ranks may count the same collective to neighbouring steps."""
        by_key: dict[int, list[Call]] = {}
        for near in {step - 1, step, step + 1} & self.ranges.keys():
            for call in self.step(near).of_kind(SiteKind.COLLECTIVE):
                by_key.setdefault(call.arguments, []).append(call)
        return by_key

    def _whole_steps(self) -> Iterator[tuple[int, tuple[int, int]]]:
        """The last step may have no end, because the process was killed in it."""
        rows = self._rows
        marks = np.flatnonzero(rows["kind"] >= RowKind.STEP_BEGINS).tolist()
        for start, end in zip(marks, [*marks[1:], len(rows)], strict=False):
            is_last = end == len(rows)
            if rows["kind"][start] != RowKind.STEP_BEGINS:
                continue
            if is_last or (
                rows["kind"][end] == RowKind.STEP_ENDS and rows["hash"][end] == end - start
            ):
                yield int(rows["step"][start]) + self._offset, (start + 1, end)

    def _step(self, step: int) -> Step:
        start, end = self.ranges[step]
        calls: list[Call] = []
        backward = None
        for row, (_, digest, place, kind, flags, geometry) in enumerate(
            self._rows[start:end].tolist(), start
        ):
            if kind == RowKind.CALL:
                calls.append(
                    call := Call(row, step, self._sites.get(place, Site()), digest, backward)
                )
                if call.site.kind in (SiteKind.LOSS, SiteKind.BACKWARD_ENDS):
                    backward = call if call.site.kind == SiteKind.LOSS else None
            elif calls:
                known = None if flags & _UNKNOWN else digest
                tensor = Tensor(
                    row, known, place, bool(flags & _WHOLE), bool(flags & _GENERATOR), geometry
                )
                (calls[-1].inputs if kind == RowKind.INPUT else calls[-1].outputs).append(tensor)
        return Step(calls)
