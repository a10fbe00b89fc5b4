"""Finds the control groups that limit a process."""

import os
from typing import NamedTuple

CGROUP_ROOT = "/sys/fs/cgroup"


class Cgroup(NamedTuple):
    folder: str
    is_v2: bool


def cgroups_of(
    pid: int | str, controller: str, proc: str = "/proc", root: str = CGROUP_ROOT
) -> list[Cgroup]:
    """Its own group and all above it, the innermost first. `pid` may be "self".

    Some folders may not exist: in a container, its own group is often mounted as the root.
    """
    cgroups = []
    for line in os.fsdecode(read_kernel_file(f"{proc}/{pid}/cgroup")).splitlines():
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        base = f"{root}/{controllers}" if controllers else root
        names = path.rstrip("/").split("/")
        for depth in range(len(names), 0, -1):
            cgroups.append(Cgroup(base + "/".join(names[:depth]), not controllers))
    return cgroups


def read_kernel_file(path: str) -> bytes:
    """Empty if it cannot be read."""
    from rankscope._native import capture  # absent where only analysis is possible

    return capture.read_kernel_file(os.fsencode(path))
