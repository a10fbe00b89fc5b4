"""From the paths that a user gives to the regular files behind them."""

import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rankscope.core.errors import InputError
from rankscope.core.inputs.archives import BLOCK_BYTES, ZEROS, Archive, is_clutter
from rankscope.core.inputs.reading import InputFile
from rankscope.core.scratch import scratch_folder
from rankscope.core.text import byte_size

MOST_FILES = 200_000
MOST_UNPACKED_BYTES = 256 << 30
_UNREAD_PACKINGS = {
    b"\xfd7zXZ\0": "xz",
    b"(\xb5/\xfd": "zstd",
    b"BZh9": "bzip2",
    b"7z\xbc\xaf": "7-Zip",
    b"Rar!\x1a": "RAR",
}
_TOO_MANY = f"more than {MOST_FILES:,} files; give the job's own folder"


class Inputs:
    """Unpacks archives and pipes into a scratch folder, which lives as long as this object."""

    def __init__(self) -> None:
        self.files: list[InputFile] = []
        self.problems: list[InputError] = []
        self._seen: set[str] = set()
        self._scratch: Path | None = None
        self._unpacked_bytes = 0

    def add(self, given: str) -> None:
        path = Path(given)
        try:
            if given == "-":
                self._keep(
                    InputFile(self._spool(_blocks(sys.stdin.buffer), "stdin"), "stdin", True)
                )
            elif path.is_dir():
                self._add_folder(path)
            elif path.is_file():
                self._keep(InputFile(path, given, True))
            else:
                with path.open("rb") as pipe:
                    self._keep(InputFile(self._spool(_blocks(pipe), given), given, True))
        except OSError as error:
            raise InputError(given, error.strerror or str(error)) from error

    def _add_folder(self, folder: Path) -> None:
        paths = list(itertools.islice(_walk(folder), MOST_FILES + 1))
        if len(paths) > MOST_FILES:
            raise InputError(folder, _TOO_MANY)
        if not paths:
            raise InputError(folder, "the folder is empty")
        for path in paths:
            self._keep(InputFile(path, str(path)))

    def _keep(self, file: InputFile) -> None:
        real = os.path.realpath(file.path)
        if real in self._seen:
            return
        self._seen.add(real)
        try:
            head = file.head()
            for magic, packing in _UNREAD_PACKINGS.items():
                if head.startswith(magic):
                    raise InputError(file.name, f"packed with {packing}; unpack it first")
            if Archive.recognizes(head):
                self._unpack(file)
            else:
                self._append(file)
        except InputError as error:
            self.problems.append(error)

    def _append(self, file: InputFile) -> None:
        if len(self.files) >= MOST_FILES:
            raise InputError(file.name, _TOO_MANY)
        self.files.append(file)

    def _unpack(self, archive: InputFile) -> None:
        # Members get names of our own, so no path in an archive is ever written to.
        try:
            for member, blocks in Archive(archive).files():
                name = f"{archive.name}/{member}"
                self._append(InputFile(self._spool(blocks, name), name))
        except InputError:
            raise
        except Exception as error:  # each decompressor and header parser has errors of its own
            raise InputError(
                archive.name, f"the archive cannot be read to its end ({error})"
            ) from error

    def _spool(self, blocks: Iterator[bytes], name: str) -> Path:
        if not self._scratch:
            self._scratch = scratch_folder(self)
        room = min(
            MOST_UNPACKED_BYTES,
            self._unpacked_bytes + shutil.disk_usage(self._scratch).free // 2,
        )
        descriptor, path = tempfile.mkstemp(dir=self._scratch)
        with open(descriptor, "wb") as target:
            for block in blocks:
                self._unpacked_bytes += len(block)
                if self._unpacked_bytes > room:
                    raise InputError(name, f"unpacks to more than {byte_size(room)}")
                if block == ZEROS:  # most of a short job's dump
                    target.seek(BLOCK_BYTES, os.SEEK_CUR)
                else:
                    target.write(block)
            target.truncate()
        return Path(path)


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(BLOCK_BYTES), b"")


def _walk(folder: Path) -> Iterator[Path]:
    os.listdir(folder)  # os.walk would hide that the folder itself is unreadable
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        paths = (Path(parent, name) for name in sorted(names) if not is_clutter(name))
        yield from (path for path in paths if path.is_file())
