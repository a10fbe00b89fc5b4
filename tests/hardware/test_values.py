"""The `nan` and `drift` sanitizers on tensors of an NVIDIA GPU: `make test-gpu`."""

from support.jobs import record_ranks, record_script

NAN = """
import torch

model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = [torch.randn(4, 8, device="cuda") * (step != 3) for step in range(6)]
torch.cuda.set_sync_debug_mode("error")
for batch in batches:
    model(batch / batch.norm()).sum().backward()  # fault
    optimizer.step()
"""

DRIFT = """
import torch

def main(rank, world_size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        model(torch.randn(4, 8, device="cuda")).sum().backward()
        optimizer.step()
        if (rank, step) == (1, 3):
            model.module.bias.data.mul_(0.5)  # fault
"""


def test_a_nan_is_traced_without_a_synchronisation(tmp_path):
    job = record_script(tmp_path, NAN, "--sanitize", "nan")
    assert job.status == 0, job.stderr
    (finding,) = job.findings()
    assert (finding.kind, finding.step, finding.locations[0].line) == (
        "nan",
        3,
        job.line("# fault"),
    )


def test_drift_is_found_from_sums_made_on_the_device(tmp_path):
    job = record_ranks(tmp_path, DRIFT, "--sanitize", "drift")
    (finding,) = job.findings("error")
    assert (finding.kind, finding.culprits, finding.step) == ("drift", (1,), 4)
    assert finding.locations[0].line == job.line("# fault")
