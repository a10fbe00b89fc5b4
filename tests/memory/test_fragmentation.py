"""A heap that grows by its holes, as tensors that come and go make it, is no leak."""

from support.jobs import run_script

import rankscope
from rankscope_sanitizer.memory.tables import USAGE

JOB = """
import ctypes, rankscope

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
libc.mallopt(-3, 32 << 20)  # blocks of this size come from the heap

def block(size):
    return ctypes.memset(libc.malloc(size), 1, size)

for name in ("kept", "holes"):
    with rankscope.profile(name) as recording:
        blocks = [block(512 << 10)]
        for step in range(80):
            blocks.append(block((600 << 10) + step * 4096))  # too large for all the holes...
            if name == "holes":
                # ...which cannot merge, since the start of each block stays in use.
                libc.realloc(ctypes.c_void_p(blocks[-2]), 64)
            recording.step()
"""


def test_holes_are_no_leak_and_kept_blocks_are(tmp_path):
    job = run_script(tmp_path, JOB, env={"RANKSCOPE_DISABLE": "watcher"})
    assert job.status == 0, job.stderr
    holes, kept = rankscope.load(tmp_path / "holes"), rankscope.load(tmp_path / "kept")
    resident = holes.ranks[0].table(USAGE)["resident"]
    assert resident.max() - resident.min() > 40 << 20
    assert [finding.kind for finding in rankscope.analyze(holes)] == []
    assert [finding.kind for finding in rankscope.analyze(kept)] == ["leak"]
