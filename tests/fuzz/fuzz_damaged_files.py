"""Damages whole files at random and hands them to the commands, until something breaks.

Each input follows from its seed alone, so `--seed N --seconds 0` repeats a failure.
"""

import argparse
import faulthandler
import functools
import itertools
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

from support import dump_damage, job_logs, memory_snapshots, trace_damage
from support.jobs import record_ranks
from support.short_training import short_training
from support.simulation import Fault, Simulation


@functools.cache
def jobs(corpus):
    """The dumps of a real job and of simulated ones. They are kept, so that a seed repeats."""
    if not (corpus / "recorded/dumps").exists():
        (corpus / "recorded").mkdir(parents=True, exist_ok=True)
        failing = short_training(then="assert rank == 0")
        record_ranks(corpus / "recorded", failing, env={"RANKSCOPE_DUMP_MIB": "2"})
    folders = [corpus / "recorded"] * 3
    for kind in ("stall", "shape", "segfault"):
        folders.append(Simulation(data=3, faults=(Fault(kind, 1, 5),)).write(corpus / kind))
    return [[path.read_bytes() for path in sorted(one.rglob("*.rsdump"))] for one in folders]


def dumps(folder, chooser, corpus):
    dump_damage.write_damaged_dumps(folder, chooser.choice(jobs(corpus)), chooser)


def archives(folder, chooser, corpus):
    logs = [text.encode() for name, text in sorted(vars(job_logs).items()) if name.isupper()]
    dump_damage.write_damaged_archive(folder, chooser.sample(logs, 3), chooser)


def kineto(folder, chooser, corpus):
    trace_damage.write_damaged_traces(folder, chooser)
    trace_damage.load_and_check(folder)


def nsight(folder, chooser, corpus):
    trace_damage.write_damaged_export(folder, chooser)
    trace_damage.load_and_check(folder)


def snapshots(folder, chooser, corpus):
    memory_snapshots.write_damaged(folder / "snapshot.pickle", chooser)
    memory_snapshots.load_and_check(folder / "snapshot.pickle")


TARGETS = {target.__name__: target for target in (dumps, archives, kineto, nsight, snapshots)}


def fuzz(arguments):
    warnings.simplefilter("error")
    if arguments.target == "dumps":
        jobs(arguments.corpus)
    deadline, read = time.monotonic() + arguments.seconds, 0
    for count, seed in enumerate(itertools.count(arguments.seed), 1):
        faulthandler.dump_traceback_later(arguments.timeout, exit=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                TARGETS[arguments.target](Path(folder), random.Random(seed), arguments.corpus)
                read += dump_damage.use_every_command(Path(folder))
            except Exception:
                print(f"fails with --seed {seed}", file=sys.stderr)
                raise
        if time.monotonic() > deadline:
            print(f"Done {count} runs: {read} inputs were read, and the others refused")
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument(
        "corpus", type=lambda name: Path(name).resolve(), help="a folder for the undamaged files"
    )
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one input")
    parser.add_argument("--seed", type=int, default=0)
    fuzz(parser.parse_args())
