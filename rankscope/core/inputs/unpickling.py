"""Loads pickles of plain data. Nothing in a pickle is ever imported or called."""

import contextlib
import gc
import io
import pickle
import struct
from collections.abc import Iterator
from typing import Any, NoReturn

from rankscope._native import pickles
from rankscope.core.errors import InputError
from rankscope.core.inputs.inflating import HELD_IN_MEMORY
from rankscope.core.inputs.reading import InputFile
from rankscope.core.text import byte_size

LARGEST_PICKLE = 4 << 30


def is_pickle(head: bytes) -> bool:
    """Protocols 2 to 5: all that torch writes, and every default of Python 3."""
    return len(head) > 2 and head[0] == 0x80 and 2 <= head[1] <= 5


def pickle_mentions(head: bytes, *words: str) -> bool:
    """Whether this starts a pickle that holds any of these short strings, such as a dict's keys."""
    return is_pickle(head) and any(
        length + word.encode() in head
        for word in words
        for length in (b"X" + struct.pack("<I", len(word)), b"\x8c" + bytes([len(word)]))
    )


def refuse_code(head: bytes, name: str) -> None:
    """Raises `InputError` if this start of a pickle names a global."""
    try:
        pickles.check(head)
    except pickles.NamesCode as error:
        raise InputError(name, str(error)) from error
    except pickles.Refused:
        return  # a head is cut short by nature


def read_whole(file: InputFile) -> bytes:
    """The decompressed content, for a format that cannot be streamed."""
    too_large = InputError(file.name, f"is larger than the limit of {byte_size(LARGEST_PICKLE)}")
    try:
        if file.path.stat().st_size > LARGEST_PICKLE:
            raise too_large
        if not file.gzipped:
            return file.path.read_bytes()
    except OSError as error:
        raise InputError(file.name, error.strerror or str(error)) from error
    content = io.BytesIO()
    for piece in file.pieces(limit=HELD_IN_MEMORY):
        content.write(piece)
        if content.tell() > LARGEST_PICKLE:
            raise too_large
    return content.getvalue()


def unpickle(data: bytes, name: str) -> Any:
    """Dicts, lists, tuples, sets and scalars, with shared objects still shared.

    The result has no cycle, and is safe to walk recursively. `name` is for the `InputError`.
    """
    try:
        pickles.check(data)
        with _collector_paused():
            return _PlainUnpickler(io.BytesIO(data), errors="replace").load()
    except pickles.Refused as error:
        raise InputError(name, str(error)) from error
    except (pickle.UnpicklingError, AttributeError, EOFError, TypeError, ValueError) as error:
        raise InputError(name, f"the pickle is damaged: {error}") from error


class _PlainUnpickler(pickle.Unpickler):
    """The native check has refused every global already. This holds even if it missed one."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickles.NamesCode(f"the pickle names the global {module}.{name}")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting among millions of new containers takes longer than making them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
