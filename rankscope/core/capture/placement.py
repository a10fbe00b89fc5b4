"""Where a dump is mapped. A stalled network filesystem must never stall a write to the ring."""

import errno
import hashlib
import os
import re
import shutil
import socket
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple

from rankscope.core.capture.stalls import unless_stalled

# Not btrfs, ZFS and their like: they copy on write, so reserving blocks guarantees nothing.
_MAPPABLE_FILESYSTEMS = re.compile(r"ext\d|xfs|tmpfs|ramfs|overlay|rootfs")
_ROOMY_SHARED_MEMORY = 2 << 30


class Place(NamedTuple):
    real_output: Path
    folder: Path
    """The output folder itself, or the one on this host from which the watcher mirrors."""

    @property
    def is_mirrored(self) -> bool:
        return self.folder != self.real_output


def place_of(output: Path) -> Place:
    """Makes both folders. Raises OSError, also if the output's filesystem does not answer."""

    def find() -> Place:
        output.mkdir(parents=True, exist_ok=True)
        real = Path(os.path.realpath(output))
        return Place(real, host_folder(real) if needs_mirror(real) else real)

    return unless_stalled(output, find)


def require_room(folder: Path, dump_bytes: int) -> None:
    """The last of a disk is left to the job."""
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < 2 * dump_bytes:  # some memory filesystems tell no size
        raise OSError(errno.ENOSPC, f"less than {2 * dump_bytes >> 20} MiB are free in {folder}")


def needs_mirror(output: Path) -> bool:
    forced = os.environ.get("RANKSCOPE_MIRROR")
    return forced == "1" if forced else not _MAPPABLE_FILESYSTEMS.fullmatch(filesystem_of(output))


def host_folder(output: Path) -> Path:
    """A private folder on this host that belongs to the output folder."""
    folder = host_path(os.path.realpath(output))
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def host_path(key: str, host: str | None = None) -> Path:
    """A private name on this host, the same in all of its processes.

    Containers with different host names may share the folder. `host` asks for another one's.
    """
    name = hashlib.sha256(os.fsencode(f"{host or socket.gethostname()}:{key}")).hexdigest()[:16]
    return host_root() / name


def host_root() -> Path:
    # By size and not by free space, so that every process on the host chooses alike.
    roomy = (
        os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").total >= _ROOMY_SHARED_MEMORY
    )
    parent = os.environ.get("RANKSCOPE_HOST_DIR") or (
        "/dev/shm" if roomy else tempfile.gettempdir()
    )
    root = Path(parent, f"rankscope-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{root} belongs to somebody else")
    return root


def filesystem_of(path: Path) -> str:
    real = Path(os.path.realpath(path))
    try:
        mounts = Path("/proc/self/mounts").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return ""
    kinds = {}
    for mount in mounts:
        _, point, kind, *_ = mount.split(" ")
        kinds[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point))] = kind
    return next((kinds[folder] for folder in (real, *real.parents) if folder in kinds), "")
