"""Chooses what goes into an archive for a colleague, and writes it.

Whatever the user names is taken. From a folder, only what is certainly evidence is.
"""

import fnmatch
import os
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from rankscope.core.dump import recognition
from rankscope.core.dump.observations import add_observation
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.snapshots import write_snapshot
from rankscope.core.errors import InputError
from rankscope.core.inputs.reading import InputFile, Reader, ReadOptions
from rankscope.core.model.ending_notes import Ended
from rankscope.core.model.run import Run
from rankscope.core.scratch import scratch_folder
from rankscope.loading import recognized_files
from rankscope_flight_recorder.readers import logs

_LOG_NAME = re.compile(r"\.(log|out|err|[oe]\d+)(\.\d+)?(\.gz)?$|^std(out|err)\b|^log.*\.txt")
_LARGEST_TRIAL_BYTES = 16 << 20  # no settings file is larger


class Packing:
    def __init__(self, paths: Sequence[str]) -> None:
        self._recognized = recognized_files(paths)
        self._given = {Path(path) for path in paths}
        self._dumps = self._recognized.files_of.get(recognition.READER, [])
        self.left_out = [str(problem) for problem in self._recognized.problems]
        self.left_out += [f"{file.name}: no known format" for file in self._recognized.strays]
        files = []
        for reader, candidates in self._recognized.files_of.items():
            for file in candidates:
                if doubt := self._doubt(file, reader):
                    self.left_out.append(f"{file.name}: {doubt}; name it to pack it")
                else:
                    files.append(file)
        if not files:
            raise InputError(paths[0], f"nothing to pack; left out {self.left_out[-1]}")
        files += [file for file in self._recognized.inputs.files if self._is_verdict(file)]
        self.members = dict(zip(_member_names(files), files, strict=True))
        """By their names in the archive."""

    def write(self, target: BinaryIO) -> None:
        copy = scratch_folder(self) / "dump"
        dumps = set(self._dumps)
        with tarfile.open("", "w:gz", target, compresslevel=6) as archive:
            for name, file in self.members.items():
                with (_portable(file, copy) if file in dumps else file.path).open("rb") as content:
                    status = os.fstat(content.fileno())
                    member = tarfile.TarInfo(name)
                    member.size, member.mtime = status.st_size, int(status.st_mtime)
                    member.mode = 0o600
                    archive.addfile(member, content)

    def _doubt(self, file: InputFile, reader: Reader) -> str | None:
        """Why it may be something else than evidence."""
        if file.named_by_user or reader is recognition.READER:  # `profile` links to its dump
            return None
        if self._lies_behind_link(file):
            return "it is a link"
        if reader is not logs.READER and file.path.stat().st_size > _LARGEST_TRIAL_BYTES:
            return None
        run = Run()
        try:
            reader.read([file], run, ReadOptions())
        except InputError as error:
            return error.cause
        if reader is not logs.READER:
            return None
        # Any text can hold a line that looks like a log's.
        has_evidence = any([run.ranks, run.unplaced_endings, run.facts.of(object)])
        if len(run.ranks) > 1 or (has_evidence and _LOG_NAME.search(Path(file.name).name)):
            return None
        return "it may not be a job's log"

    def _lies_behind_link(self, file: InputFile) -> bool:
        """Itself, or the archive that it came from."""
        name = Path(file.name)
        return any(
            path not in self._given and os.path.islink(path) and os.path.isfile(path)
            for path in (name, *name.parents)
        )

    def _is_verdict(self, file: InputFile) -> bool:
        if file.named_by_user or not fnmatch.fnmatch(Path(file.name).name, "verdict-*.json"):
            return False
        return file.head().startswith(b'{\n  "schema": ') and not self._lies_behind_link(file)


def _member_names(files: list[InputFile]) -> list[str]:
    """With as much of their folders as tells them apart, since that may hold a rank's number."""
    paths = [os.path.abspath(file.name) for file in files]
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    names: dict[str, None] = {}
    for position, path in enumerate(paths):
        # A reader would take whatever lies in a hidden folder for clutter.
        name = re.sub(r"(^|/)\.", r"\1_", os.path.relpath(path, common).replace(os.sep, "/"))
        while name in names:  # an archive can hold one name twice
            name = f"copy{position}/{name}"
        names[name] = None
    return list(names)


def _portable(file: InputFile, copy: Path) -> Path:
    """Only on its own host does a dump show whether its process is alive, so the copy is told."""
    try:
        process = RecordedProcess(file)
    except InputError:
        return file.path
    alive = process.is_alive()
    if alive is None:
        return file.path
    write_snapshot(file.path, copy, is_live=alive)
    if not alive and not process.was_seen_to_end:
        add_observation(copy, Ended())
    return copy
