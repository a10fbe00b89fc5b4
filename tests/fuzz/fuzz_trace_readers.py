"""Feeds damaged torch.profiler traces or Nsight exports to the readers, until something breaks.

python tests/fuzz/fuzz_trace_readers.py kineto --seconds 600
python tests/fuzz/fuzz_trace_readers.py nsight --seconds 600
"""

import argparse
import faulthandler
import itertools
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import kineto_traces, trace_damage

WRITERS = {"kineto": trace_damage.write_damaged_traces, "nsight": trace_damage.write_damaged_export}
HANG_SECONDS = 60


def write_seeds(folder):
    folder.mkdir(parents=True, exist_ok=True)
    events = trace_damage.seed_events()
    for first in range(0, len(events), 3):
        kineto_traces.write_trace(folder / f"seed{first}.json", events[first : first + 4], rank=0)


def fuzz(write, first_seed, seconds):
    warnings.simplefilter("error")
    deadline, read = time.monotonic() + seconds, 0
    for seed in itertools.count(first_seed):
        if time.monotonic() > deadline:
            print(f"{seed - first_seed:,} inputs, {read:,} read, the others refused")
            return
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                write(Path(folder), random.Random(seed))
                read += trace_damage.load_and_check(folder) is not None
            except Exception:
                print(f"fails with --seed {seed}", file=sys.stderr)
                raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=WRITERS)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write-seeds", type=Path, help="a corpus for kineto_parser.cpp")
    arguments = parser.parse_args()
    if arguments.write_seeds:
        write_seeds(arguments.write_seeds)
    else:
        fuzz(WRITERS[arguments.format], arguments.seed, arguments.seconds)
