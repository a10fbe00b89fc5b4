"""The members of a tar or zip archive, within the limits that hold for a .gz of its size."""

import io
from collections.abc import Iterator
from typing import IO, BinaryIO, NamedTuple, cast

from rankscope.core.dump.layout import MAGIC as DUMP_MAGIC
from rankscope.core.errors import InputError
from rankscope.core.inputs.inflating import GZIP_MAGIC, STREAMED
from rankscope.core.inputs.reading import InputFile

BLOCK_BYTES = 1 << 16
ZEROS = bytes(BLOCK_BYTES)
_LONGEST_NAME = 4096
_MOST_HEADER_BYTES = 16 << 10  # of one member: its long name, attributes and map of holes
_MOST_ATTRIBUTES = 100
_LARGEST_SPARSE_FILE = 1 << 30  # twice the largest dump
_MEMBER_COSTS_BYTES = 12 << 10  # as long as its header takes to parse
_DUMP_ZEROS_COUNT_AS = 1 / 32  # an unfinished dump is mostly zeros, and they take no room here
_GZIP_COUNTS_AS = STREAMED.most * 0.8  # it will expand once more


class Member(NamedTuple):
    name: str
    size: int
    content: IO[bytes] | None
    """None unless it is a regular file."""


class Archive:
    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._room = float(max(STREAMED.free_bytes, STREAMED.most * file.path.stat().st_size))

    @staticmethod
    def recognizes(head: bytes) -> bool:
        return head[257:262] == b"ustar" or head.startswith(b"PK\x03\x04")

    def files(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Each file's name and blocks. Members that are not wanted count against the limits too."""
        is_zip = self._file.head().startswith(b"PK\x03\x04")
        for member in _zip_members(self._file) if is_zip else _tar_members(self._file):
            if len(member.name) > _LONGEST_NAME:
                raise ValueError(f"a name of over {_LONGEST_NAME:,} characters")
            self._charge(_MEMBER_COSTS_BYTES + len(member.name))
            if member.content and not is_clutter(member.name):
                yield member.name, self._blocks(member.content)
            else:
                self._charge(member.size)

    def _blocks(self, content: IO[bytes]) -> Iterator[bytes]:
        block = content.read(BLOCK_BYTES)
        is_dump = block.startswith(DUMP_MAGIC)
        weight = _GZIP_COUNTS_AS if block.startswith(GZIP_MAGIC) else 1
        while block:
            is_unused = is_dump and block == ZEROS
            self._charge(len(block) * (_DUMP_ZEROS_COUNT_AS if is_unused else weight))
            yield block
            block = content.read(BLOCK_BYTES)

    def _charge(self, size: float) -> None:
        self._room -= size
        if self._room < 0:
            cause = f"expands over {STREAMED.most} times, which is the limit; unpack it first"
            raise InputError(self._file.name, cause)


def is_clutter(name: str) -> bool:
    return any(
        part in ("__MACOSX", "__pycache__") or (part.startswith(".") and part not in (".", ".."))
        for part in name.split("/")
    )


class _RationedStream:
    """tarfile reads a header's extensions into memory, whatever size they claim."""

    def __init__(self, stream: BinaryIO) -> None:
        self.ration: int | None = _MOST_HEADER_BYTES
        self._stream = stream

    def read(self, size: int) -> bytes:
        if self.ration is not None:
            self.ration -= size
            if size < 0 or self.ration < 0:
                raise ValueError(f"a header of over {_MOST_HEADER_BYTES >> 10} KiB")
        return self._stream.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def seekable(self) -> bool:
        return True


def _tar_members(archive: InputFile) -> Iterator[Member]:
    import tarfile  # few inputs need it, and every command would wait for it

    with archive.open() as stream:
        rationed = _RationedStream(stream)
        # Not as a stream, in which tarfile would go on skipping a damaged size long after the end.
        with tarfile.open(fileobj=cast(BinaryIO, rationed), mode="r:") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                if tar.offset <= member.offset:
                    raise tarfile.ReadError("a negative size")
                if member.issparse() and member.size > _LARGEST_SPARSE_FILE:
                    raise tarfile.ReadError("a sparse file of over 1 GiB")
                if len(member.pax_headers) > _MOST_ATTRIBUTES:
                    raise tarfile.ReadError(f"a file with over {_MOST_ATTRIBUTES} attributes")
                rationed.ration = None
                content = tar.extractfile(member) if member.isfile() else None
                yield Member(member.name, max(member.size, 0), content)
                rationed.ration = _MOST_HEADER_BYTES


def _zip_members(archive: InputFile) -> Iterator[Member]:
    import zipfile

    with zipfile.ZipFile(archive.path) as zipped:
        if any(name.endswith("/data.pkl") for name in zipped.namelist()):
            raise InputError(archive.name, "a torch checkpoint, not a record of a job")
        for member in zipped.infolist():
            if member.is_dir() or is_clutter(member.filename):
                yield Member(member.filename, 0, None)  # it is not inflated
                continue
            # zipfile inflates the other methods in pieces of any size.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(archive.name, "packed with bzip2 or LZMA; unpack it first")
            with zipped.open(member) as content:
                yield Member(member.filename, member.file_size, content)
