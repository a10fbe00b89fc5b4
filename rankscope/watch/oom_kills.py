"""The count of out-of-memory kills in a process's control group."""

import os
import re
from collections.abc import Iterable

from rankscope.core.cgroups import Cgroup, read_kernel_file


def oom_counter_in(memory_cgroups: Iterable[Cgroup]) -> str | None:
    for folder, is_v2 in memory_cgroups:
        counter = os.path.join(folder, "memory.events" if is_v2 else "memory.oom_control")
        if os.path.exists(counter):
            return counter
    return None


def oom_kills(counter: str | None) -> int:
    match = re.search(rb"(?m)^oom_kill (\d+)", read_kernel_file(counter)) if counter else None
    return int(match[1]) if match else 0
