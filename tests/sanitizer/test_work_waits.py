import json

import pytest
from support.jobs import run_script
from support.torch_release import RELEASE

JOB = """
import json, weakref
import torch, torch.distributed as dist
import rankscope
from rankscope.core.capture.session import Session
from rankscope.core.capture.settings import Settings
from rankscope.core.capture.source import Source
from rankscope_flight_recorder.capture.collectives import Collectives
from rankscope_sanitizer.tap.work_waits import watch_work

seen = []

class Listener(Source):
    name = "listener"

    def start(self):
        watch_work(
            self,
            lambda issued: seen.append(f"issued {issued.work.op.label}"),
            lambda work: seen.append(work.outcome.value),
        )

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
wait = vars(dist.Work)["wait"]
session = Session(Settings())
session.start(Settings(), [Collectives, Listener])
values = torch.ones(4)
dist.all_reduce(values)
dist.all_reduce(values, async_op=True).wait()
dist.broadcast(values, 0, async_op=True).get_future().wait()
dist.all_gather_into_tensor(torch.empty(4), values, async_op=True)
dist.barrier()
session.stop()
dist.all_reduce(values, async_op=True).wait()
print(json.dumps([seen, vars(dist.Work)["wait"] is wait, list(session.problems)]))
dist.destroy_process_group()
"""


@pytest.mark.skipif(RELEASE < (2, 9), reason="torch 2.4 does not say which calls are asynchronous")
def test_only_asynchronous_calls_are_followed_each_to_its_outcome(tmp_path):
    job = run_script(tmp_path, JOB)
    assert job.status == 0, job.stderr
    seen, restored, problems = json.loads(job.stdout)
    assert seen == [
        "issued all_reduce", "waited",
        "issued broadcast", "handed over",
        "issued all_gather", "dropped",
    ]  # fmt: skip
    assert restored
    assert not problems
