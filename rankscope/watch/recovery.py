"""Finishes the dumps whose watcher was killed, or had left before their process ended."""

import contextlib
import sys
import time
from pathlib import Path

from rankscope.core.capture import placement
from rankscope.core.capture.stalls import unless_stalled
from rankscope.core.dump.observations import add_observation
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.snapshots import write_snapshot
from rankscope.core.errors import InputError
from rankscope.core.model.ending_notes import Ended
from rankscope.watch.attempt_files import dumps_in, open_all
from rankscope.watch.host_lock import has_watcher

_UNSHRUNK_SIZE_IS_A_MULTIPLE_OF = 256 << 10
_WATCHER_NOTICES_WITHIN_NS = 60 * 10**9
_HOMELESS_DUMP_STAYS_FOR_S = 7 * 24 * 3600


def bring_stranded_dumps_home(own_place: placement.Place) -> list[Path]:
    """From this host's memory to their own output folders. Returns where they are now."""
    brought = []
    for folder in placement.host_root().iterdir():
        if not folder.is_dir():
            continue
        for process in open_all(dumps_in(folder)):
            # Release 0.1.0 did not note where a dump belongs.
            usual = own_place.real_output if folder == own_place.folder else None
            output = process.get("output", str) or usual
            with contextlib.suppress(OSError, InputError):
                if output and _is_abandoned(process, Path(output)):
                    brought += _bring_home(process, Path(output))
        if folder != own_place.folder and time.time() - folder.stat().st_mtime > 3600:
            with contextlib.suppress(OSError):  # it is not empty
                folder.rmdir()
    return brought


def shrink_abandoned_dumps(real_output: Path) -> None:
    for path in dumps_in(real_output):
        with contextlib.suppress(OSError, InputError):
            status = path.lstat()
            if path.is_symlink() or status.st_size % _UNSHRUNK_SIZE_IS_A_MULTIPLE_OF:
                continue
            # Its watcher may be in another container, where we cannot see its lock.
            process = RecordedProcess.at(path)
            if time.time_ns() - process.last_seen > _WATCHER_NOTICES_WITHIN_NS:
                _shrink_if_abandoned(process)


def _shrink_if_abandoned(process: RecordedProcess) -> None:
    path = process.dump.file.path
    if _is_abandoned(process, path.parent):
        _note_end(process)
        write_snapshot(path, path, is_live=False)


def _is_abandoned(process: RecordedProcess, real_output: Path) -> bool:
    if process.is_alive() is not False:
        return False
    return not has_watcher(real_output, process.get("run", str), process.get("host", str))


def _note_end(process: RecordedProcess) -> None:
    if not process.was_seen_to_end:
        add_observation(process.dump.file.path, Ended())


def _bring_home(process: RecordedProcess, output: Path) -> list[Path]:
    source = process.dump.file.path
    target = output / source.name
    _note_end(process)
    if unless_stalled(output, output.is_dir):
        unless_stalled(output, lambda: write_snapshot(source, target, is_live=False))
        source.unlink()
        return [target]
    # The folder was deleted, or is only not mounted for now.
    if time.time() - source.stat().st_mtime > _HOMELESS_DUMP_STAYS_FOR_S:
        source.unlink()
    return []


if __name__ == "__main__":
    with contextlib.suppress(OSError, InputError):
        _shrink_if_abandoned(RecordedProcess.at(Path(sys.argv[1])))
