import os
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

FAULT = os.environ["FAULT"]


class FaultyTrainer(Trainer):
    def compute_loss(self, *args, **kwargs):
        if self.args.process_index == 1 and self.state.global_step == 5 and FAULT == "stall":
            time.sleep(3600)  # stall
        if self.args.process_index == 1 and self.state.global_step == 5 and FAULT == "crash":
            raise ValueError("a bad batch")  # crash
        return super().compute_loss(*args, **kwargs)


texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (48, 8))]
resume = os.path.exists("saved")
arguments = TrainingArguments(
    "saved",
    use_cpu=True,
    max_steps=int(os.environ["STEPS"]),
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    logging_steps=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    disable_tqdm=True,
    report_to=[],
)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
FaultyTrainer(model, arguments, train_dataset=texts, eval_dataset=texts).train(resume)
