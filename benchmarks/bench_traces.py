"""Opening torch.profiler traces: against HolisticTraceAnalysis, and at 2 GB.

HolisticTraceAnalysis needs an environment of its own. Name that environment's Python in HTA_PYTHON.
"""

import gzip
import os
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import Cost, interleave, paired_ratio, process_cost, report

SAMPLE = Path(__file__).resolve().parents[2] / "shared/data/kineto/v100_memory_events_nccl.json.gz"
LARGE_BYTES = 2_000_000_000
HTA = """
import logging, sys, warnings
warnings.simplefilter("ignore")
logging.disable()
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
"""


def summary(path):
    return [sys.executable, "-m", "rankscope", "summary", path, "--json"]


def against_hta(python, folder):
    shutil.copy(SAMPLE, folder)
    peaks = {}

    def seconds(name, command):
        cost = process_cost(command, ok=(0,))
        peaks[name] = max(peaks.get(name, 0), cost.peak_bytes)
        return cost.seconds

    times = interleave(
        3,
        ours=lambda: seconds("ours", summary(folder)),
        hta=lambda: seconds("hta", [python, "-c", HTA, folder]),
    )
    for name, label in (("ours", "summary"), ("hta", "HolisticTraceAnalysis")):
        report(label, Cost(statistics.median(times[name]), peaks[name]))
    speedup, share = paired_ratio(times["hta"], times["ours"]), peaks["ours"] / peaks["hta"]
    report("summary is faster by", speedup, ">= 6x", speedup.value >= 6)
    report("its share of the memory", f"{share:.2f}", "<= 0.5", share <= 0.5)


def write_large_trace(path):
    """The sample over and over, each copy later and with ids and step numbers of its own."""
    head, _, rest = gzip.decompress(SAMPLE.read_bytes()).partition(b'"traceEvents": [')
    events, _, tail = rest.rpartition(b"]")
    events = re.sub(rb'("ts": \d{6})\d\d', rb"\1@@", events)  # the copies lie 100 s apart
    events = re.sub(rb'("correlation": |ProfilerStep#)', rb"\1@@", events)
    with path.open("wb") as file:
        file.write(head + b'"traceEvents": [')
        for copy in range(LARGE_BYTES // len(events) + 1):
            file.write(b"," * bool(copy) + events.replace(b"@@", b"%d" % (10 + copy)))
        file.write(b"]" + tail)


def large_trace(folder):
    path = Path(folder, "large.json")
    # In a process of its own, as a child's peak memory is never below its parent's.
    process_cost([sys.executable, __file__, path], ok=(0,))
    cost = process_cost(summary(path), ok=(0,))
    what = f"summary of a trace of {path.stat().st_size / 1e9:.2f} GB"
    report(what, cost, "< 1 GB", cost.peak_bytes < 1e9)


if __name__ == "__main__":
    if sys.argv[1:]:
        write_large_trace(Path(sys.argv[1]))
    elif not SAMPLE.exists():
        report("not measured: the sample trace is absent", SAMPLE.name)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            if python := os.environ.get("HTA_PYTHON"):
                against_hta(python, scratch)
            else:
                report("not measured against HolisticTraceAnalysis", "HTA_PYTHON is not set")
            large_trace(scratch)
