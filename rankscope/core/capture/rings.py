"""Rings that a Python source defines. The reader fills the table of the same name from them."""

import struct
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankscope._native.capture import Recorder

_STRUCT_CODES = {
    "tick": "Q", "string": "I", "stack": "I", "f4": "f", "f8": "d",
    "i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q",
}  # fmt: skip


class RecordRing:
    """The arguments are those of `RingSpec` in native/recorder/dump_file.h."""

    def __init__(
        self, recorder: "Recorder", name: str, columns: str, capacity: int, *, kept: bool = False
    ) -> None:
        codes = "<" + "".join(_STRUCT_CODES[one.partition(":")[2]] for one in columns.split(","))
        self._layout = struct.Struct(codes + "x" * (-struct.calcsize(codes) % 8))
        self._ring = recorder.ring(name, self._layout.size, capacity, columns, kept)
        self.capacity = self._ring.capacity

    def push(self, *values: float) -> int:
        """The record's id, or 0 if a kept ring is full."""
        return self._ring.write(self._layout.pack(*values), 0)

    def replace(self, record: int, *values: float) -> None:
        self._ring.write(self._layout.pack(*values), record)
