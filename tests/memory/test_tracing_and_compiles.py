"""The tracing of Python's allocations must not slow a compile down."""

from support.jobs import record_script

JOB = """
import tracemalloc, torch, rankscope

def backend(graph, _):
    print("traced in the compile:", tracemalloc.is_tracing())
    return graph

kept = []
with rankscope.profile("dumps") as recording:
    while not tracemalloc.is_tracing():
        assert len(kept) < 200
        kept.append(b"x" * (2 << 20))
        recording.step()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
"""


def test_a_trace_ends_when_a_compile_begins(tmp_path):
    job = record_script(tmp_path, JOB, "--sanitize", "leaks")
    assert job.status == 0, job.stderr
    assert "traced in the compile: False" in job.stdout
