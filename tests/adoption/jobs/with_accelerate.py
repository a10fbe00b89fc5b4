import os
import time

import torch
from accelerate import Accelerator

FAULT = os.environ["FAULT"]

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
model = torch.nn.Linear(8, 1)
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters()),
    torch.utils.data.DataLoader(torch.randn(12 * int(os.environ["STEPS"]), 8), batch_size=2),
)
for index, batch in enumerate(loader):
    with accelerator.accumulate(model):
        if accelerator.process_index == 1 and index // 3 == 5 and FAULT == "stall":
            time.sleep(3600)  # stall
        if accelerator.process_index == 1 and index // 3 == 5 and FAULT == "crash":
            raise ValueError("a bad batch")  # crash
        loss = model(batch).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
accelerator.print(accelerator.gather(loss))
accelerator.end_training()
