"""`launch.py RANKS SCRIPT NAME` runs the script, and then its function NAME if it has one.

The ranks are forked after one import of torch, unless torchrun has started this as one of them.
"""

import os
import runpy
import sys

import torch.distributed
import torch.multiprocessing


def run_job(script, name):
    if job := runpy.run_path(script, run_name="__main__").get(name):
        job()


def run_rank(rank, world_size, script, name):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(world_size))
    run_job(script, name)


def run_ranks(world_size, script, name):
    """The store lives here, as in torchrun's agent, so that it outlives a rank that is done."""
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    ranks = torch.multiprocessing.start_processes(
        run_rank, (world_size, script, name), world_size, join=False, start_method="fork"
    )
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = torch.distributed.TCPStore(*address, is_master=True, wait_for_workers=False)
    while not ranks.join():
        pass
    del store


if __name__ == "__main__":
    ranks, script, name = int(sys.argv[1]), *sys.argv[2:]
    if "RANK" in os.environ or ranks == 1:
        run_job(script, name)
    else:
        run_ranks(ranks, script, name)
