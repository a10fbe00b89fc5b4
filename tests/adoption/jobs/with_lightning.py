import os
import time

import lightning
import torch

FAULT = os.environ["FAULT"]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, index):
        if self.global_rank == 1 and self.global_step == 5 and FAULT == "stall":
            time.sleep(3600)  # stall
        if self.global_rank == 1 and self.global_step == 5 and FAULT == "crash":
            raise ValueError("a bad batch")  # crash
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, index):
        self.log("validation_loss", self.layer(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


loader = torch.utils.data.DataLoader(torch.randn(48, 8), batch_size=2)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=int(os.environ["STEPS"]),
    accumulate_grad_batches=3,
    callbacks=lightning.pytorch.callbacks.ModelCheckpoint("saved", "last"),
    logger=False,
    enable_progress_bar=False,
)
saved = "saved/last.ckpt"
trainer.fit(Model(), loader, loader, ckpt_path=saved if os.path.exists(saved) else None)
