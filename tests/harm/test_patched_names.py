"""Libraries read the names of torch's functions, as DeepSpeed does of `Work.wait`."""

from support.jobs import run_script

COMPARES_NAMES = """
import torch, torch.distributed as dist
import torch.distributed.checkpoint.state_dict, torch.distributed.pipelining
import rankscope
from rankscope.core.capture.source import Source

patch, patched = Source.patch, []

def watched(source, owner, attribute, replacement):
    before = getattr(owner, attribute)
    patch(source, owner, attribute, replacement)
    patched.append(attribute)
    after = getattr(owner, attribute)
    for name in ("__name__", "__qualname__"):
        if hasattr(before, name) and getattr(after, name, "missing") != getattr(before, name):
            print("differs:", owner, attribute, name, getattr(after, name, "missing"))

Source.patch = watched
sanitizers = ["nan", "drift", "race", "leaks", "resources", "training", "hashes"]
with rankscope.profile("dumps", sanitize=sanitizers):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    dist.destroy_process_group()
assert "wait" in patched
"""


def test_a_patched_function_keeps_its_names(tmp_path):
    job = run_script(tmp_path, COMPARES_NAMES)
    assert (job.status, job.stdout) == (0, ""), job.stderr
