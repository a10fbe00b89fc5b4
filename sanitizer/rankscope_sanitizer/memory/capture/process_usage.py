"""What Linux says that this process uses, and how far that can go. -1 is "unknown"."""

import collections
import contextlib
import os
import re
from collections.abc import Iterator
from os import open as open_descriptor  # the resources sanitizer replaces `os.open`
from typing import NamedTuple

_STATUS = re.compile(rb"VmRSS:\s*(\d+).*\n(?:RssAnon:\s*(\d+).*\n.*\nRssShmem:\s*(\d+))?")
_THREADS = re.compile(rb"Threads:\s*(\d+)")
_CGROUP_FILES = {
    b"": ("/sys/fs/cgroup", "memory.max", "memory.current", b""),
    b"memory": (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        b"total_",
    ),
}


class Usage(NamedTuple):
    resident: int
    anonymous: int
    """The part of `resident` that is neither a file, nor shared, nor free in malloc's heap."""
    shared: int
    descriptors: int
    threads: int


class Limits(NamedTuple):
    resident: int
    shared: int
    descriptors: int
    threads: int


def read_usage(free_heap: int) -> Usage:
    status = _read("/proc/self/status")
    sizes, threads = _STATUS.search(status), _THREADS.search(status)
    resident, anonymous, shared = (
        int(kib) << 10 if kib else -1 for kib in (sizes.groups() if sizes else (None,) * 3)
    )
    anonymous = resident if anonymous < 0 else anonymous
    return Usage(
        resident,
        anonymous if anonymous < 0 else max(anonymous - free_heap, 0),
        shared,
        _count_descriptors(),
        int(threads[1]) if threads else -1,
    )


def read_limits(usage: Usage) -> Limits:
    """What the process would reach if everything else on its host stayed as it is."""
    import resource

    host = _field(_read("/proc/meminfo"), b"MemAvailable:") << 10
    free = [room for room in (host, *_room_in_cgroups()) if room >= 0]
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
    mounts = _read("/proc/self/mountinfo")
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


def _count_descriptors() -> int:
    try:
        # Linux 6.2 and later give the count as the size.
        return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd")) - 1
    except OSError:
        return -1


def _room_in_cgroups() -> Iterator[int]:
    for controller, path in re.findall(rb"(?m)^\d+:(memory|):(.*)$", _read("/proc/self/cgroup")):
        root, limit_file, usage_file, prefix = _CGROUP_FILES[controller]
        names = os.fsdecode(path).rstrip("/").split("/")
        for depth in range(len(names)):
            folder = root + "/".join(names[: depth + 1])
            limit = _field(_read(f"{folder}/{limit_file}"))
            if 0 <= limit < 1 << 60:
                stat = _read(f"{folder}/memory.stat")
                cache = [_field(stat, prefix + one) for one in (b"active_file", b"inactive_file")]
                yield max(0, limit - _field(_read(f"{folder}/{usage_file}")) + sum(cache))


def _field(text: bytes, name: bytes = b"") -> int:
    found = re.search(rb"(?m)^%b\s*(\d+)" % name, text)
    return int(found[1]) if found else -1


def _read(path: str) -> bytes:
    try:
        descriptor = open_descriptor(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        text = b""
        while more := os.read(descriptor, 8192):
            text += more
        return text
    except OSError:
        return b""
    finally:
        os.close(descriptor)
