"""Make one small archive to send to a colleague. Every command opens it.

examples:
  rankscope pack dumps -o job.tar.gz
  rankscope pack node0/dumps node1/dumps train.log -o job.tar.gz

A dump holds file names, function names, shapes and exception messages, and no tensor data.
"""

import argparse
import os
import sys
import tarfile
import tempfile
from pathlib import Path

from rankscope.core.dump import reader as dump_reader
from rankscope.core.dump.observations import add_observation
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.snapshots import write_snapshot
from rankscope.core.errors import InputError, UsageError
from rankscope.core.inputs.reading import InputFile
from rankscope.core.text import byte_size, counted, printable
from rankscope.loading import recognized_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, a folder or an archive")
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="the .tar.gz to write"
    )


def execute(arguments: argparse.Namespace) -> int:
    target = Path(arguments.output)
    if target.exists():
        raise UsageError(f"{target} exists already; choose another name")
    found = recognized_files(arguments.paths)
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".packing-") as scratch:
            unfinished = Path(scratch, "archive")
            with tarfile.open(unfinished, "w:gz", compresslevel=6, dereference=True) as archive:
                for reader, files in found.files_of.items():
                    for file, name in zip(files, _member_names(files), strict=True):
                        is_dump = reader is dump_reader.READER
                        path = _portable(file, Path(scratch, "dump")) if is_dump else file.path
                        archive.add(path, name, filter=_without_owner)
            unfinished.replace(target)
    except OSError as error:
        raise UsageError(f"{target}: cannot write the archive: {error.strerror}") from error
    for left_out in [
        *map(str, found.problems),
        *(f"{one.name}: no known format" for one in found.strays),
    ]:
        print(f"rankscope: left out {printable(left_out)}", file=sys.stderr)
    count = sum(map(len, found.files_of.values()))
    print(f"{printable(str(target))}: {counted(count, 'file')}, {byte_size(target.stat().st_size)}")
    return 0


def _member_names(files: list[InputFile]) -> list[str]:
    """With as much of their folders as tells them apart, since that may hold a rank's number."""
    paths = [os.path.abspath(file.name) for file in files]
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, common) for path in paths]


def _portable(file: InputFile, copy: Path) -> Path:
    """Only on its own host does a dump show whether its process is alive, so the copy is told."""
    try:
        alive = RecordedProcess(file).is_alive()
    except InputError:
        return file.path
    if alive is None:
        return file.path
    write_snapshot(file.path, copy, is_live=alive)
    if not alive and not any(
        note["kind"] == "ended" for note in RecordedProcess(file).dump.notes("observations")
    ):
        add_observation(copy, "ended")
    return copy


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member
