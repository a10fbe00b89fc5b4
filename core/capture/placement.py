"""Where a dump is mapped. A stalled network filesystem must never stall a write to the ring."""

import hashlib
import os
import re
import shutil
import socket
import stat
import tempfile
from pathlib import Path

DUMP_SUFFIX = ".rsdump"

_LOCAL_FILESYSTEMS = re.compile(r"ext\d|xfs|btrfs|zfs|f2fs|bcachefs|tmpfs|ramfs|overlay|rootfs")
_ROOMY_SHARED_MEMORY = 2 << 30


def needs_mirror(output: Path) -> bool:
    forced = os.environ.get("RANKSCOPE_MIRROR")
    return forced == "1" if forced else not _LOCAL_FILESYSTEMS.fullmatch(filesystem_of(output))


def mapping_folder(output: Path) -> Path:
    """The output folder itself, or the one on this host from which the watcher mirrors."""
    return host_folder(output) if needs_mirror(output) else output


def host_folder(output: Path) -> Path:
    """A private folder on this host that belongs to the output folder."""
    # By size and not by free space, so that every process on the host chooses alike.
    roomy = (
        os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").total >= _ROOMY_SHARED_MEMORY
    )
    root = Path("/dev/shm" if roomy else tempfile.gettempdir(), f"rankscope-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
        raise PermissionError(f"{root} belongs to somebody else")
    key = os.fsencode(f"{socket.gethostname()}:{os.path.realpath(output)}")
    folder = root / hashlib.sha256(key).hexdigest()[:16]
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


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
