"""Translates one dump's ticks, strings and stacks into those of the `Run`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankscope._native import rings
from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.dump.tick_clock import TickClock
from rankscope.core.model.frames import Frame, Stack
from rankscope.core.model.run import Run
from rankscope.core.model.tables import OPERATORS, SPANS, Rows, SpanKind, Table

TranslateIds = Callable[[list[int]], list[int]]
"""From a dump's distinct ids to the run's."""

_ID_BYTES = 4
_DEEPEST_STACK = 1024
# Under any other type, a damaged dump's numbers would index the run's tables unchecked.
_INDEX_TYPES = {"name": "string", "module": "string", "shapes": "string", "stack": "stack"}
_STACK_NODE = np.dtype(
    [("id", "<u8"), ("caller", "<u4"), ("file", "<u4"), ("function", "<u4"), ("line", "<i4")]
)


class Translator:
    def __init__(self, dump: DumpFile, clock: TickClock, run: Run) -> None:
        self.dump = dump
        self.clock = clock
        self.run = run
        self._known_stacks = {0: 0}

    def table(self, table: Table) -> Rows:
        """All rings that fill this table, as one."""
        names = [name for name in self.dump.sections if name.partition("/")[0] == table.name]
        parts = [self.rows(table, name, self.dump.records(name)) for name in names]
        if len(parts) == 1:
            return parts[0]
        rows = np.concatenate([table.rows(), *parts])
        return rows[np.argsort(rows[(table.dtype.names or ())[0]], kind="stable")]

    def rows(self, table: Table, ring: str, records: Rows, **ids: TranslateIds) -> Rows:
        """Columns that only the table has stay unknown; those only the ring has are ignored.

        `ids` translates further columns, by their names.
        """
        kinds = {
            column: kind
            for column, kind in (self.dump.columns(ring).items() if len(records) else ())
            if column in (table.dtype.names or ()) and _INDEX_TYPES.get(column, kind) == kind
        }
        is_complete = len(kinds) == len(table.dtype.names or ())
        rows = np.empty(len(records), table.dtype) if is_complete else table.rows(len(records))
        self._fill(rows, records, kinds, ids)
        if table in (SPANS, OPERATORS):
            plain = SpanKind.USER if table is SPANS else SpanKind.OPERATOR
            rows["kind"][rows["kind"] > max(SpanKind)] = plain
        if table is OPERATORS and "shape_number" in (records.dtype.names or ()):
            rows["shapes"] = self._shapes(records["shape_number"].astype(np.uint16))
        return rows

    def _fill(
        self, rows: Rows, records: Rows, kinds: dict[str, str], ids: dict[str, TranslateIds]
    ) -> None:
        by_kind = {"string": self._string_ids, "stack": self.stack_ids}
        copies: list[tuple[Rows, Rows]] = []
        ticks: list[tuple[Rows, Rows]] = []
        numbered, translators = [], []
        for column, kind in kinds.items():
            source, target = records[column], rows[column]
            translate = ids.get(column) or by_kind.get(kind)
            is_alike = source.itemsize == target.itemsize and target.dtype.kind in "iu"
            is_alike &= source.dtype.kind in "iu"
            if translate and is_alike and target.itemsize == _ID_BYTES:
                numbered.append((source, target))
                translators.append(translate)
            elif translate:
                target[:] = _remapped(source.astype(np.uint32), translate)
            elif is_alike:
                (ticks if kind == "tick" else copies).append((source, target))
            else:
                target[:] = self.clock.times(source) if kind == "tick" else source
        distinct = rings.convert(copies, ticks, self.clock.native, numbered)
        translated = [translate(old) for translate, old in zip(translators, distinct, strict=True)]
        rings.look_up([target for _, target in numbered], translated)

    def _shapes(self, numbers: Rows) -> NDArray[np.int32]:
        shapes = self.dump.records("shapes", number="u4", text="string")
        texts = np.zeros(1 << 16, np.uint32)
        texts[shapes["number"].astype(np.uint16)] = shapes["text"]
        return _remapped(texts[numbers], self._string_ids)

    def _string_ids(self, ids: list[int]) -> list[int]:
        data = self.dump.current_bytes("strings")
        return [self.run.strings.intern(_string_at(data, string)) for string in ids]

    def stack_ids(self, ids: list[int]) -> list[int]:
        # The tables are read for each call and not kept: a thousand ranks' would fill the memory.
        if new := [stack for stack in ids if stack not in self._known_stacks]:
            tree = _stack_tree(*map(self.dump.current_bytes, ("stacks", "strings")))
            for stack in new:
                self._known_stacks[stack] = self.run.stacks.intern(tree.stack(stack))
        return [self._known_stacks[stack] for stack in ids]

    def stack(self, stack: object) -> Stack:
        return self.run.stacks[self._stack_id(stack)]

    def note_data(self, value: Any, key: str = "") -> Any:
        """Translates the ids under keys that end in "stack", at any depth."""
        if key.endswith("stack"):
            return self._stack_id(value)
        if isinstance(value, dict):
            return {name: self.note_data(inner, name) for name, inner in value.items()}
        if isinstance(value, list):
            return [self.note_data(inner, key) for inner in value]
        return value

    def _stack_id(self, stack: object) -> int:
        return self.stack_ids([stack])[0] if type(stack) is int and 0 < stack < 2**32 else 0


def _remapped(ids: Rows, translate: TranslateIds) -> NDArray[np.int32]:
    distinct = np.unique(ids)
    return np.array(translate(distinct.tolist()), np.int32)[np.searchsorted(distinct, ids)]


class _StackTree:
    def __init__(self, nodes: bytes, strings: bytes) -> None:
        self._nodes = np.frombuffer(nodes, _STACK_NODE, len(nodes) // _STACK_NODE.itemsize)
        self._strings = strings
        self._stacks: dict[int, Stack] = {0: ()}

    def stack(self, innermost: int) -> Stack:
        """Empty if any of its frames is missing."""
        path: list[tuple[int, Frame]] = []
        node = innermost
        while node not in self._stacks:
            if node > len(self._nodes) or len(path) > _DEEPEST_STACK:
                return ()
            committed, caller, file, function, line = self._nodes[node - 1].item()
            if committed != node:
                return ()
            names = [_string_at(self._strings, one) or "?" for one in (file, function)]
            path.append((node, Frame(names[0], line, names[1])))
            node = caller
        stack = self._stacks[node]
        for node, frame in reversed(path):
            stack = self._stacks[node] = (frame, *stack[:_DEEPEST_STACK])
        return stack


@functools.lru_cache(maxsize=4)
def _stack_tree(nodes: bytes, strings: bytes) -> _StackTree:
    """Each table of a rank needs it, and neighbouring ranks often have the same one."""
    return _StackTree(nodes, strings)


def _string_at(data: bytes, string: int) -> str:
    start = string * 8 + 4
    length = min(int.from_bytes(data[start - 4 : start], "little"), 4096)
    return data[start : start + length].decode(errors="replace")
