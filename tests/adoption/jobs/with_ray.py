import os
import time

import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model

FAULT = os.environ["FAULT"]
STEPS = int(os.environ["STEPS"])


def train():
    rank = ray.train.get_context().get_world_rank()
    model = prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        for _ in range(3):
            if rank == 1 and step == 5 and FAULT == "stall":
                time.sleep(3600)  # stall
            if rank == 1 and step == 5 and FAULT == "crash":
                raise ValueError("a bad batch")  # crash
            loss = model(torch.randn(2, 8)).square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    ray.train.report({"loss": loss.item()})


ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("saved")),
).fit()
