import os
import time

import deepspeed
import torch

FAULT = os.environ["FAULT"]

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes minutes to compile
deepspeed.init_distributed("gloo")
model = torch.nn.Linear(8, 2)
groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(groups),
    config={
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 3,
        "zero_optimization": {
            "stage": int(os.environ.get("ZERO_STAGE", "2")),
            "reduce_bucket_size": 1000,
        },
    },
)
if os.path.exists("saved"):
    engine.load_checkpoint("saved")
while engine.global_steps < int(os.environ["STEPS"]):
    if engine.global_rank == 1 and engine.global_steps == 5 and FAULT == "stall":
        time.sleep(3600)  # stall
    if engine.global_rank == 1 and engine.global_steps == 5 and FAULT == "crash":
        raise ValueError("a bad batch")  # crash
    engine.backward(engine(torch.randn(2, 8)).square().mean())
    engine.step()
engine.save_checkpoint("saved")
