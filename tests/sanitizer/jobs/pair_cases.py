import gc
import os
import random
import threading
import time

import torch
import torch.distributed as dist
from support.effort import scaled
from support.value_cases import ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rankscope.sessions

SHARE_PROCESSES = True

pair = ranks(2, detail="always", twice=True)
alone = ranks(1, detail="always", twice=True)
without_hashes = ranks(2, sanitize=["training"], twice=True)


def nothing(*_):
    pass


class Net(nn.Module):
    def __init__(self, change=None):
        super().__init__()
        self.up, self.norm = nn.Linear(8, 16), nn.LayerNorm(16)  # <- seed
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(16, 2)
        self.change, self.step = change or (lambda hidden, step: hidden), 0

    def forward(self, x):
        hidden = self.change(self.norm(self.up(x)).relu(), self.step)  # <- forward
        return self.head(self.drop(hidden))  # <- dropout


def batch(step, rank):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * rank + step))


def train(net, rank, *, before=nothing, after=nothing, wrap=DDP, optimizer=None, steps=range(4)):
    model = wrap(net)
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    for net.step in steps:
        x = batch(net.step, rank)
        before(net.step, x, optimizer)
        loss = (model(x) - x[:, :2]).square().mean()  # <- model
        optimizer.zero_grad()
        loss.backward()
        after(net.step, loss)
        optimizer.step()  # <- step


@pair
def logs_more(rank, second):
    net = Net()

    def after(step, loss):
        dist.all_reduce(torch.tensor([time.time() % 1, float(second)]))
        if second:
            dist.all_reduce(loss.detach().clone())
            net.up.weight.grad.norm().item()
            with torch.no_grad():
                net.eval()(batch(50, rank)).argmax()
            net.train()

    train(net, rank, after=after)


@alone
def same_result_by_other_operators(rank, second):
    train(Net(lambda hidden, _: (hidden + hidden).clone() if second else hidden * 2), rank)


@pair
def extra_operator(rank, second):
    def change(hidden, step):
        return hidden * 1.01 if second and (rank, step) == (1, 2) else hidden  # <- extra_operator

    train(Net(change), rank)


@alone
def missing_operator(rank, second):
    train(Net(lambda hidden, _: hidden if second else hidden.tanh()), rank)  # <- missing_operator


@alone
def other_constant(rank, second):
    train(Net(lambda hidden, step: hidden * (2 + (second and step > 0))), rank)  # <- other_constant


@alone
def other_slice(rank, second):
    def change(hidden, step):
        return hidden + hidden[int(second)]  # <- other_slice

    train(Net(change), rank)


@alone
def clipped(rank, second):
    net = Net()

    def after(step, loss):
        nn.utils.clip_grad_norm_(net.parameters(), 0.1 if second else 0.2)  # <- clipped

    train(net, rank, after=after)


@pair
def seed(rank, second):
    torch.manual_seed(second)
    train(Net(), rank)


@pair
def draws_after_backward(rank, second):
    def after(step, loss):
        if second and (rank, step) == (1, 1):
            torch.rand(3)  # <- draws_after_backward

    train(Net(), rank, after=after)


@alone
def reseeded(rank, second):
    train(Net(), rank, before=lambda step, *_: second and step == 2 and torch.manual_seed(9))


def swap_rows(second, rank):
    def before(step, x, optimizer):
        if second and (rank, step) == (0, 2):
            x.numpy()[[0, 1]] = x.numpy()[[1, 0]]

    return before


def sharded(net):
    return fsdp.fully_shard(net, mesh=init_device_mesh("cpu", (2,)))


@pair
def rows_swapped_under_fsdp(rank, second):
    train(Net(), rank, before=swap_rows(second, rank), wrap=sharded)


def weight_changed(rank, second):
    net = Net()

    def before(step, x, optimizer):
        if second and (rank, step) == (1, 2):
            net.head.weight.detach().numpy()[0, 0] += 1

    train(net, rank, before=before)


weight = pair(lambda *arguments: weight_changed(*arguments))


@alone
def momentum(rank, second):
    net = Net()

    def before(step, x, optimizer):
        if second and step == 3:
            optimizer.state[net.norm.bias]["exp_avg"].numpy()[0] = 0

    train(net, rank, before=before)


@alone
def other_epsilon(rank, second):
    net = Net()
    train(
        net,
        rank,
        optimizer=torch.optim.Adam(net.parameters(), eps=1e-3 if second else 1e-8, foreach=True),
    )


@pair
def pipeline(rank, second):
    stage = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.1)
    for step in range(3):
        x, gradient = batch(step, 0), torch.empty(4, 8)
        if rank == 0:
            output = stage(x) + (second and step == 1)  # <- pipeline
            dist.send(output.detach(), 1)
            dist.recv(gradient, 1)
            output.backward(gradient)
        else:
            dist.recv(x, 0)
            stage(x.requires_grad_()).square().mean().backward()
            dist.send(x.grad, 0)
        optimizer.step()
        optimizer.zero_grad()


@alone
def inference(rank, second):
    with torch.no_grad():
        Net(lambda hidden, _: hidden.softmax(int(second))).eval()(batch(0, 0))  # <- inference


@alone
def resumed(rank, second):
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)

    def save(step, *_):
        if step == 2 and not second:
            torch.save(
                [net.state_dict(), optimizer.state_dict(), torch.get_rng_state()], "resumed/saved"
            )

    if second:
        weights, state, generator = torch.load("resumed/saved")
        net.load_state_dict(weights)
        optimizer.load_state_dict(state)
        torch.set_rng_state(generator)
    train(net, rank, before=save, optimizer=optimizer, steps=range(2 * second, 5))


@without_hashes
def only_steps_data(rank, second):
    train(Net(), rank, before=swap_rows(second, rank))


only_steps_state = without_hashes(lambda *arguments: weight_changed(*arguments))


@without_hashes
def only_steps_gradient(rank, second):
    net = Net()
    net.norm.weight.register_hook(lambda grad: grad + (second and (rank, net.step) == (1, 3)))
    train(net, rank)


class Flipper(TorchDispatchMode):
    """Flips one bit in a result of the operator with the given number, as bad hardware would."""

    def __init__(self, victim=None, chooser=None):
        super().__init__()
        self.victim, self.chooser = victim, chooser
        self.step, self.calls, self.thread = 0, [], threading.get_ident()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator._schema.name.removeprefix("aten::")
        tensors = [
            leaf
            for leaf in tree_leaves(result)
            if torch.is_tensor(leaf) and leaf.is_floating_point()
        ]
        computes = not operator.is_view and "::" not in name and "empty" not in name
        if tensors and computes and threading.get_ident() == self.thread:
            if len(self.calls) == self.victim:
                words = self.chooser.choice(tensors).detach().numpy().view("uint32")
                element = tuple(map(self.chooser.randrange, words.shape))
                words[element] ^= 1 << self.chooser.randrange(32)
            self.calls.append((name, self.step))
        return result


@ranks(2, sanitize=[])
def flips(rank):
    def run(name, flipper):
        gc.collect()  # the previous trial's model
        with rankscope.profile(f"flips/{name}", sanitize=["hashes"], detail="always"):
            torch.manual_seed(0)
            model = DDP(Net())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
            with flipper:
                for flipper.step in range(3):
                    optimizer.zero_grad()
                    model(batches[flipper.step]).square().mean().backward()
                    optimizer.step()

    rankscope.sessions.end()
    os.environ.update(RANKSCOPE_DUMP_MIB="2")
    batches, chooser = [batch(step, rank) for step in range(3)], random.Random(16)
    run("clean", clean := Flipper())
    planted = []
    for trial in range(scaled(12, 100)):
        victim, culprit = chooser.randrange(len(clean.calls)), chooser.randrange(2)
        run(trial, Flipper(victim if rank == culprit else None, random.Random(trial)))
        planted.append((*clean.calls[victim], culprit))
    return planted


@pair
def shard_of_a_weight(rank, second):
    net = Net()

    def before(step, *_):
        if second and (rank, step) == (1, 2):
            net.head.weight.detach().to_local().numpy()[0, 0] += 1

    def shard(module):
        return fsdp.fully_shard(module, mesh=init_device_mesh("cpu", (2,)))

    train(net, rank, before=before, wrap=shard)


@ranks(2, sanitize=["nan", "hashes"], detail="always", twice=True)
def stages_that_infer_their_shapes(rank, second):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    layer = nn.Linear(8, 8)
    stage = PipelineStage(layer, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    torch.use_deterministic_algorithms(second)  # which fills uninitialised memory with NaN
    for step in range(4):
        x = batch(step, 0)
        schedule.step(target=x) if rank else schedule.step(x)
        torch.use_deterministic_algorithms(False)
        optimizer.step()
        optimizer.zero_grad()
