"""What Linux says that this process uses, and how far that can go. -1 is "unknown"."""

import collections
import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from rankscope.core.cgroups import cgroups_of, read_kernel_file

_STATUS = re.compile(rb"VmRSS:\s*(\d+).*\n(?:RssAnon:\s*(\d+).*\n.*\nRssShmem:\s*(\d+))?")
_MAPPINGS = re.compile(rb"VmSize:\s*(\d+)(?s:.*)VmData:\s*(\d+)")
_CGROUP_V2_FILES = ("memory.max", "memory.current", b"")
_CGROUP_V1_FILES = ("memory.limit_in_bytes", "memory.usage_in_bytes", b"total_")


class Sizes(NamedTuple):
    resident: int
    private: int
    """The part of `resident` that is neither a file nor shared."""
    shared: int
    mapped: int
    writable: int
    """The private part of `mapped`. A buffer counts in full before its pages are touched."""
    threads: int


class Limits(NamedTuple):
    resident: int
    shared: int
    descriptors: int
    threads: int


def read_sizes(pid: int | str = "self") -> Sizes:
    status = read_kernel_file(f"/proc/{pid}/status")
    resident, private, shared = _kibibytes(_STATUS, status)
    mapped, writable = _kibibytes(_MAPPINGS, status)
    threads = _field(status, b"Threads:")
    return Sizes(resident, resident if private < 0 else private, shared, mapped, writable, threads)


def read_limits(usage: Sizes) -> Limits:
    """What the process would reach if everything else on its host stayed as it is."""
    import resource

    host = _field(read_kernel_file("/proc/meminfo"), b"MemAvailable:") << 10
    free = [room for room in (host, *_room_in_cgroups()) if room >= 0]
    for kind, used in ((resource.RLIMIT_AS, usage.mapped), (resource.RLIMIT_DATA, usage.writable)):
        if (limit := resource.getrlimit(kind)[0]) >= 0 and used >= 0:
            free.append(max(limit - used, 0))
    try:
        shm = os.statvfs("/dev/shm")
        shared = max(usage.shared, 0) + shm.f_bavail * shm.f_frsize
    except OSError:
        shared = -1
    return Limits(
        usage.resident + min(free) if free and usage.resident >= 0 else -1,
        shared,
        *(resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC)),
    )


def shared_bytes_of(path: str) -> int:
    """How much of a file counts as shared memory once it is mapped and written."""
    status = os.stat(path)
    device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}".encode()
    mounts = read_kernel_file("/proc/self/mountinfo")
    return status.st_size if re.search(rb"(?m)^\d+ \d+ %b .* - tmpfs " % device, mounts) else 0


def commonest_descriptors() -> tuple[int, str]:
    """How many lead to one kind of thing, told by its name without digits, and one such name."""
    kinds = collections.defaultdict(list)
    with contextlib.suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                name = os.readlink(f"/proc/self/fd/{descriptor}")
                kinds[re.sub(r"\d+", "", name)].append(name)
    names = max(kinds.values(), key=len, default=[""])
    return len(names), names[-1][:200]


def count_descriptors() -> int:
    try:
        # Linux 6.2 and later give the count as the size.
        return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd")) - 1
    except OSError:
        return -1


def _room_in_cgroups() -> Iterator[int]:
    for folder, is_v2 in cgroups_of("self", "memory"):
        limit_file, usage_file, prefix = _CGROUP_V2_FILES if is_v2 else _CGROUP_V1_FILES
        limit = _field(read_kernel_file(f"{folder}/{limit_file}"))
        if 0 <= limit < 1 << 60:
            stat = read_kernel_file(f"{folder}/memory.stat")
            cache = [_field(stat, prefix + name) for name in (b"active_file", b"inactive_file")]
            yield max(0, limit - _field(read_kernel_file(f"{folder}/{usage_file}")) + sum(cache))


def _kibibytes(pattern: re.Pattern[bytes], status: bytes) -> list[int]:
    """The pattern's groups, in bytes."""
    match = pattern.search(status)
    groups = match.groups() if match else [None] * pattern.groups
    return [int(size) << 10 if size else -1 for size in groups]


def _field(text: bytes, name: bytes = b"") -> int:
    match = re.search(rb"(?m)^%b\s*(\d+)" % name, text)
    return int(match[1]) if match else -1
