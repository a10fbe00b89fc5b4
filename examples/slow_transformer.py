"""Trains a small Llama, with one of six slowdowns planted in it. It needs `transformers`.

$ rankscope run -o dumps -- python examples/slow_transformer.py --plant loader
$ rankscope summary dumps

`sync` and `lengths` are about several ranks:

$ rankscope run -o dumps -- torchrun --nproc-per-node 2 examples/slow_transformer.py --plant sync

Each slow line ends in a comment that names its slowdown. Without --plant, there is no hint.
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

PLANTS = ("loader", "sync", "recompile", "loop", "growth", "lengths")
VOCABULARY, BATCH, LENGTH = 512, 4, 64


class Documents(torch.utils.data.Dataset):
    def __init__(self, count, length, is_slow):
        self.tokens = torch.randint(VOCABULARY, (count, length))
        self.is_slow = is_slow

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        if self.is_slow:
            verify_checksum(index)
        return self.tokens[index]


def verify_checksum(index):
    return hashlib.pbkdf2_hmac("sha256", b"document", bytes(index), 60_000)  # loader


def log_gradient_norms(model):
    norms = {}
    for name, parameter in model.named_parameters():
        for order in (1, 2, 4):
            norm = parameter.grad.norm(order)
            dist.all_reduce(norm)  # sync
            norms[name, order] = norm.item()
    return norms


@torch.compile(backend="aot_eager", dynamic=False)  # recompile
def z_loss(logits, stage):
    return logits.logsumexp(-1).square().mean() * 1e-4 / (1 + stage)


def count_repeats(batch):
    tokens = batch.flatten().tolist() * 3
    return sum(first == second for first in tokens for second in tokens)  # loop


def count_new_phrases(batch, seen):
    phrases = batch.reshape(-1, 2).tolist()
    new = [phrase for phrase in phrases if phrase not in seen]  # growth
    seen += new
    return len(new)


def train(plant=None, steps=80):
    rank = dist.get_rank() if dist.is_initialized() else 0
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    longest = 2 * LENGTH if plant == "lengths" else LENGTH
    documents = Documents(steps * BATCH, longest, is_slow=plant == "loader")
    seen = []
    for step, batch in enumerate(torch.utils.data.DataLoader(documents, BATCH, num_workers=1)):
        if plant == "lengths":  # one rank gets long documents while the other gets short ones
            batch = batch[:, : LENGTH + (48 if (step + rank) % 2 else -48)].contiguous()
        output = model(input_ids=batch, labels=batch)  # lengths
        loss = output.loss
        if plant == "recompile":
            loss = loss + z_loss(output.logits, step * 8 // steps)
        loss.backward()
        if plant == "sync":
            log_gradient_norms(model)
        if plant == "loop":
            count_repeats(batch)
        if plant == "growth":
            count_new_phrases(batch, seen)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plant", choices=PLANTS)
    parser.add_argument("--steps", type=int, default=80)
    arguments = parser.parse_args()
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    elif arguments.plant in ("sync", "lengths"):
        parser.error(f"--plant {arguments.plant} needs torchrun --nproc-per-node 2")
    train(arguments.plant, arguments.steps)
    if dist.is_initialized():
        dist.destroy_process_group()
