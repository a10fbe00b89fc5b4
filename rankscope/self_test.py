"""Records a small real job with every native hook on, and fails unless the dump is right.

It runs in a process of its own, where a mismatch with an untested torch can crash at no cost.
"""

import os
import sys

import rankscope
from rankscope.core.model.collectives import Call, Op, State, TensorSpec
from rankscope.core.model.run import Run


def main() -> str | None:
    import torch
    import torch.distributed as dist

    os.environ["RANKSCOPE_DISABLE"] = "watcher,cupti,nccl,nccl_plugin"  # these use no mirror
    model = torch.nn.Linear(8, 8)
    distributed = dist.is_available() and dist.is_gloo_available()
    with rankscope.profile("dumps", detail="always") as recording:
        if distributed:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for step in range(3):
            with torch.profiler.record_function("self-test"):
                model(torch.ones(4, 8)).sum().backward()
            recording.step()
            if distributed:
                _communicate(step)
        if distributed:
            dist.destroy_process_group()  # joins the workers, which write the ends
    run = rankscope.load("dumps")
    rank = run.ranks[0]
    if [run.strings[name] for name in rank.spans["name"]].count("self-test") != 3:
        return "record_function scopes were not seen"
    if [run.strings[name] for name in rank.operators["name"]].count("aten::addmm") != 3:
        return "operators were not seen"
    return _misread_collective(run) if distributed else None


def _communicate(step: int) -> None:
    """Python records the first of each. The native kernel must then read new arguments itself."""
    import torch
    import torch.distributed as dist

    tensor = torch.ones(2, step + 1, dtype=torch.int64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX if step else dist.ReduceOp.SUM)
    dist.all_gather([tensor.clone()], tensor)
    dist.all_to_all_single(tensor.clone(), tensor, [2], [2])
    dist.broadcast(tensor, 0)


def _misread_collective(run: Run) -> str | None:
    rows = run.ranks[0].collectives
    ops = [Op.ALL_REDUCE, Op.ALL_GATHER, Op.ALL_TO_ALL, Op.BROADCAST] * 3
    if rows[["op", "state"]].tolist() != [(op, State.DONE) for op in ops]:
        return "the ends of collectives were not seen"
    tensors = (TensorSpec("int64", (2, 3)),)
    plain = Call(tensors, tensors)
    expected = [Call(tensors, tensors, "max"), plain, Call(tensors, tensors, "", (2,), (2,)), plain]
    if [run.calls[call] for call in rows["call"][-4:]] != expected or rows["peer"][-1] != 0:
        return "a collective's arguments were misread"
    return None


if __name__ == "__main__":
    sys.exit(main())
