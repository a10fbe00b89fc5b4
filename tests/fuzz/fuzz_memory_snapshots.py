"""Feeds damaged CUDA memory snapshots to their reader, until something breaks.

python tests/fuzz/fuzz_memory_snapshots.py --seconds 600
"""

import argparse
import faulthandler
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.memory_snapshots import load_and_check, write_damaged

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("error")
    seed, read, deadline = arguments.seed, 0, time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "snapshot.pickle")
        try:
            while time.monotonic() < deadline:
                faulthandler.dump_traceback_later(60, exit=True)
                write_damaged(path, random.Random(seed))
                read += load_and_check(path)
                seed += 1
        finally:
            print(f"stopped at --seed {seed}, with {read:,} inputs read and the others refused")
