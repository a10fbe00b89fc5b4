"""The `nan` and `drift` sanitizers on tensors of an NVIDIA GPU: `make test-gpu`."""

from support.jobs import run_script

NAN = """
import rankscope, torch

model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = [torch.randn(4, 8, device="cuda") * (step != 3) for step in range(6)]
with rankscope.profile("dumps", sanitize=["nan"]):
    torch.cuda.set_sync_debug_mode("error")
    for batch in batches:
        model(batch / batch.norm()).sum().backward()  # fault
        optimizer.step()
"""

DRIFT = """
import os, rankscope, torch, torch.distributed as dist

def train(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        model(torch.randn(4, 8, device="cuda")).sum().backward()
        optimizer.step()
        if (rank, step) == (1, 3):
            model.module.bias.data.mul_(0.5)  # fault

def main(rank):
    with rankscope.profile("dumps", sanitize=["drift"]):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        train(rank)
        dist.barrier()
        dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""


def test_a_nan_is_traced_without_a_synchronisation(tmp_path):
    job = run_script(tmp_path, NAN)
    assert job.status == 0, job.stderr
    (finding,) = job.findings()
    assert (finding.kind, finding.step, finding.locations[0].line) == (
        "nan",
        3,
        job.line("# fault"),
    )


def test_drift_is_found_from_sums_made_on_the_device(tmp_path):
    job = run_script(tmp_path, DRIFT)
    assert job.status == 0, job.stderr
    (finding,) = job.findings("error")
    assert (finding.kind, finding.culprits, finding.step) == ("drift", (1,), 4)
    assert finding.locations[0].line == job.line("# fault")
