"""The count of out-of-memory kills in a process's control group."""

import re
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def oom_counter_of(pid: int, proc: Path = Path("/proc"), root: Path = _ROOT) -> Path | None:
    try:
        lines = (proc / str(pid) / "cgroup").read_text().splitlines()
    except OSError:
        return None
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        base, name = (
            (root / "memory", "memory.oom_control") if controllers else (root, "memory.events")
        )
        # In a container, the group's own folder is often mounted as the root.
        own = base / group.lstrip("/")
        for folder in (own, *(parent for parent in own.parents if parent.is_relative_to(base))):
            if (folder / name).exists():
                return folder / name
    return None


def oom_kills(counter: Path | None) -> int:
    try:
        found = (
            re.search(r"^oom_kill (\d+)", counter.read_text(), re.MULTILINE) if counter else None
        )
    except OSError:
        return 0
    return int(found[1]) if found else 0
