import functools

import torch
import torch.distributed as dist
from support.value_cases import ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import rankscope.sessions
from rankscope_sanitizer.drift.capture.checksums import Checksums
from rankscope_sanitizer.tap.tensors import Arrivals

SHARE_PROCESSES = True


def network(*middle):
    first = nn.Linear(8, 8)  # <- other_seed
    return nn.Sequential(first, *middle, nn.LayerNorm(8), nn.Linear(8, 2))


def nothing(step):
    pass


def train(model, rank, *, before=nothing, after=nothing, steps=8, optimizer=None, skip=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-2)
    generator = torch.Generator().manual_seed(rank)
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8, generator=generator)).square().mean()
        loss.backward()  # <- unsynchronised
        before(step)
        if step != skip:
            optimizer.step()  # <- skipped_step learning_rate
        after(step)


def average(tensors, group=None):
    tensors = list(tensors)
    flat = torch.cat([one.flatten() for one in tensors])
    dist.all_reduce(flat, group=group)
    for one, part in zip(tensors, flat.split([one.numel() for one in tensors]), strict=True):
        one.data.copy_(part.view_as(one) / dist.get_world_size(group))


def gradients(model):
    return [one.grad for one in model.parameters()]


@ranks(2)
def tie(rank):
    model, total = DDP(network()), torch.zeros(())

    def after(step):
        if rank == 0:
            total.add_(1)
        if (rank, step) == (1, 4):
            model.module[2].weight.data.clamp_(-0.1, 0.1)  # <- tie

    train(model, rank, after=after)


@ranks(2)
def rebound(rank):
    model = DDP(network())

    def after(step):
        if (rank, step) == (0, 2):
            model.module[0].bias.data = model.module[0].bias.data * 0.5  # <- rebound

    train(model, rank, after=after)


@ranks(2)
def clipped_gradient(rank):
    model = DDP(network())

    def before(step):
        if rank == 1:
            limit = 1e-3 if step >= 3 else 1e9
            nn.utils.clip_grad_norm_(model.parameters(), limit)  # <- clipped_gradient

    train(model, rank, before=before)


@ranks(2)
def in_closure(rank):
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def closure(step):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).sum().backward()
        if (rank, step) == (0, 3):
            model.module[0].weight.grad.zero_()  # <- in_closure

    for step in range(6):
        optimizer.step(functools.partial(closure, step))


@ranks(2)
def skipped_step(rank):
    train(DDP(network()), rank, skip=4 if rank == 1 else None)


@ranks(2)
def left_out(rank):
    model = DDP(network())

    def after(step):
        if rank == 0 or step < 4:
            model.module[0].weight.data.mul_(0.9)  # <- left_out

    train(model, rank, after=after)


@ranks(2)
def learning_rate(rank):
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def after(step):
        if (rank, step) == (1, 2):
            optimizer.param_groups[0]["lr"] = 0.05

    train(model, rank, after=after, optimizer=optimizer)


@ranks(2)
def optimizer_state(rank):
    model = DDP(network())
    optimizer = torch.optim.Adam(model.parameters())
    blank = optimizer.state_dict()

    def after(step):
        if (rank, step) == (0, 2):
            optimizer.load_state_dict(blank)  # <- optimizer_state

    train(model, rank, after=after, optimizer=optimizer)


@ranks(3)
def same_line(rank):
    model = DDP(network())

    def after(step):
        torch.manual_seed(rank == 1 and step >= 3)
        model.module[0].bias.data.add_(torch.randn(8))  # <- same_line

    train(model, rank, after=after)


@ranks(2)
def scheduler(rank):
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    train(model, rank, optimizer=optimizer, after=lambda _: rank or schedule.step())  # <- scheduler


@ranks(3)
def other_seed(rank):
    torch.manual_seed(rank == 2)
    model = network()
    train(model, rank, before=lambda _: average(gradients(model)))


@ranks(3)
def loaded_on_one_rank(rank):
    model = DDP(network())
    if rank == 0:
        model.module.load_state_dict(network().state_dict())  # <- loaded_on_one_rank
    train(model, rank)


@ranks(2)
def buffer(rank):
    inner = network()
    inner.register_buffer("scale", torch.ones(3))

    def after(step):
        if (rank, step) == (1, 3):
            inner.scale.mul_(2)  # <- buffer

    train(DDP(inner, broadcast_buffers=False), rank, after=after)


@ranks(2)
def by_hand(rank):
    model = network()
    for step in range(8):
        model.zero_grad()
        model(torch.randn(4, 8) + rank).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.data -= 0.01 * parameter.grad
        if (rank, step) == (1, 4):
            model[0].weight.data[0].zero_()  # <- by_hand


@ranks(4)
def hybrid(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = fsdp.fully_shard(network(), mesh=mesh)

    @torch.no_grad()
    def after(step):
        if (rank, step) == (3, 3):
            model[0].weight.mul_(0.9)  # <- hybrid

    train(model, rank, after=after)


@ranks(2)
def long_ago(rank):
    rankscope.sessions.end()
    model = nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with rankscope.profile("long_ago/dumps", sanitize=["drift"], detail="off"):
        for step in range(2200):
            if step < 3 or step % 32 == 0:
                model(torch.ones(8) * rank).sum().backward()
                for gradient in gradients(model):
                    dist.all_reduce(gradient)
            optimizer.step()
            if (rank, step) == (1, 100):
                model.bias.data.add_(1)  # <- long_ago


@ranks(2)
def unsynchronised(rank):
    model = DDP(network())
    with model.no_sync():
        train(model, rank, after=lambda _: dist.all_reduce(torch.ones(1)))


@ranks(2)
def noisy_gradients(rank):
    model = DDP(network())
    train(model, rank, before=lambda _: model.module[0].bias.grad.add_(rank))


@ranks(2)
def codebook(rank):
    inner = network()
    inner.register_buffer("codes", torch.ones(3))

    def after(step):
        inner.codes.mul_(0.9)
        if step == 4:
            inner.codes[0] = rank  # <- codebook

    train(DDP(inner, broadcast_buffers=False), rank, after=after)


@ranks(5)
def two_of_five(rank):
    model = DDP(network())
    bias = model.module[0].bias
    train(model, rank, steps=5, after=lambda step: rank > 2 and step == 2 and bias.data.add_(1))


@ranks(3)
def statistics(rank):
    inner = network(nn.BatchNorm1d(8))
    inner.register_buffer("seen", torch.zeros(()))
    inner.register_buffer("worst", torch.zeros(2))
    inner.register_buffer("retries", torch.tensor(0))
    model = DDP(inner, broadcast_buffers=False)

    def after(step):
        inner.seen += 4 + (rank == 1 and step > 4)
        if step == 2 + rank:
            inner.worst.add_(rank + 1)
        if (rank, step) == (2, 3):
            inner.retries += 1
        if rank == 0:  # evaluates with other weights, and puts the real ones back
            saved = inner[0].weight.data.clone()
            inner[0].weight.data.mul_(0.5)
            inner(torch.randn(4, 8))
            inner[0].weight.data.copy_(saved)

    train(model, rank, after=after)


@ranks(4)
def shards(rank):
    """Two stages or tensor shards with the same names and first values, each on two ranks."""
    replicas = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    model = network()
    train(
        model,
        rank,
        before=lambda _: average(gradients(model), replicas),
        after=lambda _: dist.barrier(),
    )


@ranks(3)
def local_sgd(rank):
    model = network()
    train(model, rank, steps=15, after=lambda step: step % 4 == 3 and average(model.parameters()))


@ranks(3)
def zero(rank):
    model = DDP(network())
    train(model, rank, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


@ranks(2)
def experts(rank):
    inner = network()
    DDP._set_params_and_buffers_to_ignore_for_model(inner, ["0.weight", "0.bias"])
    train(DDP(inner), rank)


@ranks(2)
def idle_expert(rank):
    """Weight decay alone moves it alike on both ranks, until it gets its first tokens."""
    model = nn.Linear(8, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(8):
        (model(torch.ones(8) * rank).sum() * (step > 4)).backward()
        dist.barrier()
        optimizer.step()


@ranks(2)
def scripted(rank):
    train(DDP(torch.jit.script(network())), rank)


@ranks(2)
def uneven_inputs(rank):
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with model.join():
            train(model, rank, steps=3 + 2 * rank, optimizer=optimizer)


@ranks(1)
def sums_on_a_device(rank):
    def checksum(tensor):
        sums = Checksums(1)
        sums.add_on_device(0, tensor, False)
        numbers = []
        sums.send_home(Arrivals(), numbers.extend)
        return numbers[0]

    outcomes = []
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.int8):
        tensor = (torch.randn(30, 17) * 20).to(dtype)
        changed = tensor.clone()
        changed[3, 5] += 1
        others = [tensor.t().contiguous().t(), changed, -tensor, tensor.flip(1)]
        outcomes.append([checksum(one) == checksum(tensor) for one in others])
    return outcomes
