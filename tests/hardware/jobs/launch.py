"""`launch.py RANKS SCRIPT NAME` runs the script, and then its function NAME if it has one.

The ranks are forked after one import of torch, unless torchrun has started this as one of them.
"""

import os
import runpy
import sys

import torch.multiprocessing


def run_job(script, name):
    if job := runpy.run_path(script, run_name="__main__").get(name):
        job()


def run_rank(rank, world_size, script, name):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(world_size))
    run_job(script, name)


if __name__ == "__main__":
    ranks, script, name = int(sys.argv[1]), *sys.argv[2:]
    if "RANK" in os.environ or ranks == 1:
        run_job(script, name)
    else:
        arguments = ranks, script, name
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="fork")
