"""Records a small real job with every native hook on, and fails unless the dump is right.

It runs in a process of its own, where a mismatch with an untested torch can crash at no cost.
"""

import os
import sys

import rankscope
from rankscope.core.model.collectives import Op, State


def main() -> str | None:
    import torch
    import torch.distributed as dist

    os.environ["RANKSCOPE_DISABLE"] = "watcher,cupti,nccl,nccl_plugin"  # these use no mirror
    model = torch.nn.Linear(8, 8)
    distributed = dist.is_available() and dist.is_gloo_available()
    with rankscope.profile("dumps", detail="always") as recording:
        if distributed:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for _ in range(3):
            with torch.profiler.record_function("self-test"):
                model(torch.ones(4, 8)).sum().backward()
            recording.step()
            if distributed:
                dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX)
        if distributed:
            dist.destroy_process_group()  # joins the workers, which write the ends
    run = rankscope.load("dumps")
    rank = run.ranks[0]
    if [run.strings[name] for name in rank.spans["name"]].count("self-test") != 3:
        return "record_function scopes were not seen"
    if [run.strings[name] for name in rank.operators["name"]].count("aten::addmm") != 3:
        return "operators were not seen"
    if (
        rank.collectives[["op", "state"]].tolist()
        != [(Op.ALL_REDUCE, State.DONE)] * 3 * distributed
    ):
        return "the ends of collectives were not seen"
    if any(run.calls[call].reduce_op != "max" for call in rank.collectives["call"]):
        return "a reduce op was misread"
    return None


if __name__ == "__main__":
    sys.exit(main())
