"""Real jobs on the emulated device of tests/accelerator/emulator, which has CUDA's timing."""

import textwrap
from pathlib import Path

from support.jobs import record_ranks

EMULATOR = Path(__file__).parents[1] / "accelerator" / "emulator"

PRELUDE = f"""
import os, sys, time
from datetime import timedelta
sys.path.insert(0, {str(EMULATOR)!r})
import accelerator, torch, torch.distributed as dist
from accelerator import device, kernel

INITIALISE = False

def join(rank, world, timeout=600):
    store = f"file://{{os.getcwd()}}/store"
    limit = timedelta(seconds=timeout)
    dist.init_process_group(accelerator.BACKEND, store, limit, rank=rank, world_size=world)
"""


def record_on_device(folder, source, *options, ranks=2, env=None):
    """As `record_ranks`. `main` calls `join(rank, world)`, and has `device` and `kernel`."""
    return record_ranks(folder, PRELUDE + textwrap.dedent(source), *options, ranks=ranks, env=env)
