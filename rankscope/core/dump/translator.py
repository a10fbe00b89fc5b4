"""Translates one dump's ticks, strings and stacks into those of the `Run`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.dump.tick_clock import TickClock
from rankscope.core.model.columns import remap
from rankscope.core.model.frames import Frame, Stack
from rankscope.core.model.run import Run
from rankscope.core.model.tables import OPERATORS, SPANS, Rows, SpanKind, Table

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
        self._stack_ids = {0: 0}

    def table(self, table: Table) -> Rows:
        """All rings that fill this table, as one."""
        names = [name for name in self.dump.sections if name.partition("/")[0] == table.name]
        parts = [self.rows(table, name, self.dump.records(name)) for name in names]
        if len(parts) == 1:
            return parts[0]
        rows = np.concatenate([table.rows(), *parts])
        return rows[np.argsort(rows[(table.dtype.names or ())[0]], kind="stable")]

    def rows(self, table: Table, ring: str, records: Rows) -> Rows:
        """Columns that only the table has stay unknown; those only the ring has are ignored."""
        rows = table.rows(len(records))
        translate: dict[str, Callable[[Rows], Rows]] = {
            "tick": self.clock.times,
            "string": self.strings,
            "stack": self.stacks,
        }
        for column, kind in self.dump.columns(ring).items() if len(records) else ():
            if column in (table.dtype.names or ()) and _INDEX_TYPES.get(column, kind) == kind:
                rows[column] = translate.get(kind, np.asarray)(records[column])
        if table in (SPANS, OPERATORS):
            plain = SpanKind.USER if table is SPANS else SpanKind.OPERATOR
            rows["kind"][rows["kind"] > max(SpanKind)] = plain
        if table is OPERATORS and "shape_number" in (records.dtype.names or ()):
            rows["shapes"] = self._shapes(records["shape_number"].astype(np.uint16))
        return rows

    def _shapes(self, numbers: Rows) -> NDArray[np.int32]:
        shapes = self.dump.records("shapes", number="u4", text="string")
        texts = np.zeros(1 << 16, np.uint32)
        texts[shapes["number"].astype(np.uint16)] = shapes["text"]
        return self.strings(texts[numbers])

    def strings(self, ids: Rows) -> NDArray[np.int32]:
        data = self.dump.current_bytes("strings")
        return remap(ids, lambda one: self.run.strings.intern(_string_at(data, one)))

    def stacks(self, ids: Rows) -> NDArray[np.int32]:
        # The tables are read for each call and not kept: a thousand ranks' would fill the memory.
        tree: _StackTree | None = None

        def translate(stack: int) -> int:
            nonlocal tree
            if stack not in self._stack_ids:
                tree = tree or _StackTree(self.dump)
                self._stack_ids[stack] = self.run.stacks.intern(tree.stack(stack))
            return self._stack_ids[stack]

        return remap(ids, translate)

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
        valid = type(stack) is int and 0 < stack < 2**32
        return int(self.stacks(np.array([stack]))[0]) if valid else 0


class _StackTree:
    def __init__(self, dump: DumpFile) -> None:
        data = dump.current_bytes("stacks")
        self._nodes = np.frombuffer(data, _STACK_NODE, len(data) // _STACK_NODE.itemsize)
        self._strings = dump.current_bytes("strings")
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


def _string_at(data: bytes, string: int) -> str:
    start = string * 8 + 4
    length = min(int.from_bytes(data[start - 4 : start], "little"), 4096)
    return data[start : start + length].decode(errors="replace")
