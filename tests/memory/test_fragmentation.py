"""A heap gains some holes as tensors come and go. One that gains them without end is a fault."""

import pytest
from support.jobs import run_script

from rankscope_sanitizer.memory.tables import USAGE

JOB = """
import ctypes, os, resource, rankscope

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
libc.mallopt(-3, 32 << 20)  # blocks of this size come from the heap

def block(size):
    if not (address := libc.malloc(size)):
        raise MemoryError
    return ctypes.memset(address, 1, size)

def train(name, size, steps=80):
    with rankscope.profile(f"dumps/{name}") as recording:
        blocks = [block(size)]
        for step in range(1, steps):
            if name == "ran_out" and step == 2:
                mapped = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_DATA, (mapped + (90 << 20), -1))
            blocks.append(block(size + step * 4096))  # too large for all the holes...
            if name != "kept":
                # ...which cannot merge, since the start of each block stays in use.
                libc.realloc(ctypes.c_void_p(blocks[-2]), 64)
            recording.step()

for case in (("few", 600 << 10), ("kept", 600 << 10), ("many", 2 << 20), ("ran_out", 1 << 20, 999)):
    if not (child := os.fork()):
        try:
            train(*case)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = run_script(tmp_path_factory.mktemp("heap"), JOB, env={"RANKSCOPE_DISABLE": "watcher"})
    assert job.status == 0, job.stderr
    return job


def scenario(job, name):
    return job._replace(dumps=job.dumps / name)


def test_a_few_holes_are_no_leak_and_kept_blocks_are(job):
    resident = scenario(job, "few").load().ranks[0].table(USAGE)["resident"]
    assert resident.max() - resident.min() > 40 << 20
    assert scenario(job, "few").findings("error", "warning", "info") == []
    (leak,) = scenario(job, "kept").findings()
    assert (leak.kind, "resident memory" in leak.summary) == ("leak", True)


def test_a_heap_that_keeps_fragmenting_is_named(job):
    (leak,) = scenario(job, "many").findings()
    assert (leak.kind, leak.culprits) == ("leak", (0,))
    assert "fragment" in leak.summary
    assert "MALLOC_MMAP_THRESHOLD_" in leak.advice


def test_running_out_is_put_down_to_the_holes(job):
    crash, leak = scenario(job, "ran_out").findings()
    assert (crash.kind, "fragment" in leak.summary) == ("crash", True)
    assert "Its heap was fragmented" in "\n".join(crash.evidence)
