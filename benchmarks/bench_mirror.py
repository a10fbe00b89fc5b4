"""What a healthy rank with full rings writes to a shared folder, by the kernel's count.

A real job runs under `rankscope run`. Its watcher's writes are counted from the end of one copy to
the end of another, a minute later. A ring that was lapped counts as newly recorded only once.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from measuring import report

from rankscope.core.dump import layout
from rankscope.core.dump.layout import Section, SectionKind

MIB = 1 << 20
JOB = """
import select, sys, time, torch, torch.distributed as dist, rankscope
from workloads import transformer_step

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
step, number = transformer_step(0.005), torch.ones(1)
tiny = torch.optim.SGD([torch.nn.Parameter(number.clone())])
for _ in range(33000):  # fills the rings of steps, spans and collectives
    with rankscope.span("fill"):
        dist.all_reduce(number)
    tiny.step()
with rankscope.profile(detail="always"):  # and that of operators
    for _ in range(200):
        step()
print("full", flush=True)
while not select.select([sys.stdin], [], [], float(sys.argv[1]))[0]:
    step()
    dist.all_reduce(number)
"""


class Reading(NamedTuple):
    time: float
    written: int
    processor_seconds: float
    sections: dict[str, Section]


def after_next_copy(watcher: psutil.Process, copy: Path) -> Reading:
    def read() -> tuple[int, dict[str, Section]]:
        with copy.open("rb") as file:
            start = file.read(layout.HEADER_BYTES)
        header = layout.parse_header(start, copy.name)
        return header.step, layout.parse_sections(start, header)

    step = read()[0]
    while read()[0] == step:
        time.sleep(0.05)
    time.sleep(0.05)
    used = sum(watcher.cpu_times()[:2])
    return Reading(time.monotonic(), watcher.io_counters().write_chars, used, read()[1])


def newly_recorded(before: Reading, after: Reading) -> int:
    total = 0
    for name, section in after.sections.items():
        earlier = before.sections.get(name, section._replace(head=0))
        if section.kind == SectionKind.WRAPPING:
            total += min(section.head - earlier.head, section.capacity) * section.slot_bytes
        else:
            total += section.used_bytes - earlier.used_bytes
    return total


def measure(what: str, pause: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rankscope", "run", "-o", folder, "--"]
        variables = {"RANKSCOPE_MIRROR": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with subprocess.Popen(
            [*command, sys.executable, "-c", JOB, str(pause)],
            cwd=Path(__file__).parent,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as job:
            while (line := job.stdout.readline()) != b"full\n":
                assert line, "the job has ended"
            (copy,) = Path(folder).glob("*.rsdump")
            watcher = psutil.Process(job.pid)
            readings = [after_next_copy(watcher, copy)]
            while readings[-1].time - readings[0].time < 59:
                readings.append(after_next_copy(watcher, copy))
    first, last = readings[0], readings[-1]
    minutes = (last.time - first.time) / 60
    new = sum(map(newly_recorded, readings, readings[1:])) / minutes / MIB
    beyond = (last.written - first.written) / minutes / MIB - new
    used = sum(section.used_bytes for section in last.sections.values()) / MIB
    share = (last.processor_seconds - first.processor_seconds) / minutes / 60
    print(f"{what}: {used:.1f} MiB in use, {new:.2f} MiB a minute new, watcher at {share:.1%}")
    report("  written beyond that, MiB a minute", f"{beyond:.3f}", "<= 1", beyond <= 1)


if __name__ == "__main__":
    measure("Steps of 5 ms", 0)
    measure("Steps of 3 s, in which the rank falls silent", 3)
