"""From the paths that a user gives to the regular files behind them."""

import itertools
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rankscope.core.errors import InputError
from rankscope.core.inputs.reading import InputFile
from rankscope.core.text import byte_size

MOST_FILES = 200_000
MOST_UNPACKED_BYTES = 256 << 30
_LARGEST_SPARSE_FILE = 1 << 30  # twice the largest dump
_BLOCK = 1 << 16
_ZEROS = bytes(_BLOCK)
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
        self._scratch: str | None = None
        self._unpacked_bytes = 0

    def add(self, given: str) -> None:
        path = Path(given)
        try:
            if given == "-":
                self._keep(InputFile(self._spool(sys.stdin.buffer, "stdin"), "stdin", True))
            elif path.is_dir():
                self._add_folder(path)
            elif path.is_file():
                self._keep(InputFile(path, given, True))
            else:
                with path.open("rb") as pipe:
                    self._keep(InputFile(self._spool(pipe, given), given, True))
        except OSError as error:
            raise InputError(given, error.strerror or str(error)) from error

    def _add_folder(self, folder: Path) -> None:
        found = list(itertools.islice(_walk(folder), MOST_FILES + 1))
        if len(found) > MOST_FILES:
            raise InputError(folder, _TOO_MANY)
        if not found:
            raise InputError(folder, "the folder is empty")
        for path in found:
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
            if head[257:262] == b"ustar" or head.startswith(b"PK\x03\x04"):
                self._unpack(file, zipped=head.startswith(b"PK"))
            else:
                self._append(file)
        except InputError as error:
            self.problems.append(error)

    def _append(self, file: InputFile) -> None:
        if len(self.files) >= MOST_FILES:
            raise InputError(file.name, _TOO_MANY)
        self.files.append(file)

    def _unpack(self, archive: InputFile, *, zipped: bool) -> None:
        # Members get names of our own, so no path in an archive is ever written to.
        try:
            for member, content in _zip_members(archive) if zipped else _tar_members(archive):
                name = f"{archive.name}/{member}"
                self._append(InputFile(self._spool(content, name), name))
        except InputError:
            raise
        except Exception as error:  # each decompressor and header parser has errors of its own
            raise InputError(
                archive.name, f"the archive cannot be read to its end ({error})"
            ) from error

    def _spool(self, content: IO[bytes], name: str) -> Path:
        if not self._scratch:
            self._scratch = tempfile.mkdtemp(prefix="rankscope-")
            weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)
        room = min(
            MOST_UNPACKED_BYTES,
            self._unpacked_bytes + shutil.disk_usage(self._scratch).free // 2,
        )
        descriptor, path = tempfile.mkstemp(dir=self._scratch)
        with open(descriptor, "wb") as target:
            while block := content.read(_BLOCK):
                self._unpacked_bytes += len(block)
                if self._unpacked_bytes > room:
                    raise InputError(name, f"unpacks to more than {byte_size(room)}")
                if block == _ZEROS:  # most of a short job's dump
                    target.seek(_BLOCK, os.SEEK_CUR)
                else:
                    target.write(block)
            target.truncate()
        return Path(path)


def _walk(folder: Path) -> Iterator[Path]:
    os.listdir(folder)  # os.walk would hide that the folder itself is unreadable
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _is_clutter(name))
        paths = (Path(parent, name) for name in sorted(names) if not _is_clutter(name))
        yield from (path for path in paths if path.is_file())


def _is_clutter(name: str) -> bool:
    return any(
        part in ("__MACOSX", "__pycache__") or (part.startswith(".") and part not in (".", ".."))
        for part in name.split("/")
    )


def _tar_members(archive: InputFile) -> Iterator[tuple[str, IO[bytes]]]:
    import tarfile  # few inputs need it, and every command would wait for it

    # Not as a stream, in which tarfile would go on skipping a damaged size long after the end.
    with archive.open() as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            if tar.offset <= member.offset:
                raise tarfile.ReadError("a negative size")
            if member.issparse() and member.size > _LARGEST_SPARSE_FILE:
                raise tarfile.ReadError(f"a sparse file of over {byte_size(_LARGEST_SPARSE_FILE)}")
            content = tar.extractfile(member) if member.isfile() else None
            if content and not _is_clutter(member.name):
                yield member.name, content


def _zip_members(archive: InputFile) -> Iterator[tuple[str, IO[bytes]]]:
    import zipfile

    with zipfile.ZipFile(archive.path) as zipped:
        if any(name.endswith("/data.pkl") for name in zipped.namelist()):
            raise InputError(archive.name, "a torch checkpoint, not a record of a job")
        for member in zipped.infolist():
            if not member.is_dir() and not _is_clutter(member.filename):
                with zipped.open(member) as content:
                    yield member.filename, content
