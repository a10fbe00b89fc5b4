import copy
import functools
import os

import torch
import torch.distributed as dist
from support.value_cases import ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy, dropout, mse_loss
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, Adam, lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import rankscope.sessions

SHARE_PROCESSES = True


def network(*middle):
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), *middle, nn.Linear(16, 2))


def batch(step, rank=0, size=32):
    return torch.randn(size, 8, generator=torch.Generator().manual_seed(1000 * rank + step))


def loss_of(model, x):
    return mse_loss(model(x), x[:, :2])  # <- forward


def nothing(step):
    pass


def train(model, rank=0, *, steps=12, optimizer=None, after=nothing, data=None, clear=None):
    optimizer = optimizer or Adam(model.parameters(), lr=1e-2)
    for step in range(steps):
        (clear or optimizer.zero_grad)()
        loss = loss_of(model, data(step) if data else batch(step, rank))
        loss.backward()  # <- backward
        optimizer.step()  # <- step
        after(step)
    return loss.item()


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.body, self.head, self.spare = nn.Linear(8, 16), nn.Linear(16, 2), nn.Linear(2, 2)
        self.function = function

    def forward(self, x):
        return self.head(self.function(self.body(x)))


def evaluate(model, step, every=4):
    if step % every == every - 1:
        with torch.no_grad():
            model(batch(999))  # <- evaluation


# Bugs.


@ranks(1)
def second_model_left_out(rank):
    encoder, decoder = nn.Linear(8, 16), nn.Linear(16, 2)
    optimizer = SGD(encoder.parameters(), lr=0.1)  # <- second_model_left_out
    train(lambda x: decoder(encoder(x)), optimizer=optimizer)


@ranks(1)
def copied_after_optimizer(rank):
    original = network()
    optimizer = SGD(original.parameters(), lr=0.1)  # <- copied_after_optimizer
    train(copy.deepcopy(original), optimizer=optimizer)


@ranks(1)
def unfrozen_later(rank):
    model = network()
    model[0].requires_grad_(False)
    optimizer = SGD(model[2].parameters(), lr=0.1)  # <- unfrozen_later
    train(model, steps=16, optimizer=optimizer, after=lambda n: model[0].requires_grad_(n >= 4))


@ranks(1, detail="sampled")
def detached(rank):
    train(Wrapped(torch.detach))


@ranks(1)
def one_optimizer_never_cleared(rank):
    model = network()
    first, second = (SGD(model[index].parameters(), lr=0.01) for index in (0, 2))
    train(model, optimizer=first, after=lambda _: second.step())


@ranks(1)
def cleared_too_rarely(rank):
    model = network()
    train(model, clear=lambda: None, after=lambda step: step % 4 == 3 and model.zero_grad())


def clear_early(set_to_none):
    model = network()
    optimizer = SGD(model.parameters(), lr=0.1)
    for step in range(10):
        loss_of(model, batch(step)).backward()
        optimizer.zero_grad(set_to_none)
        optimizer.step()  # <- cleared_early zeroed_early


cleared_early = ranks(1)(lambda rank: clear_early(True))
zeroed_early = ranks(1)(lambda rank: clear_early(False))


@ranks(1)
def schedule_ends_early(rank):
    model = network()
    optimizer = SGD(model.parameters(), lr=0.1)
    schedule = lr_scheduler.PolynomialLR(optimizer, 4)
    train(model, steps=16, optimizer=optimizer, after=lambda _: schedule.step())


@ranks(1)
def float16_updates(rank):
    model = network().half()
    train(model, optimizer=SGD(model.parameters(), lr=1e-5), data=lambda step: batch(step).half())


@ranks(2)
def same_batches_other_dropout(rank):
    model = DDP(network(nn.Dropout()))
    torch.manual_seed(rank)
    train(model)


@ranks(2)
def same_batches_sharded(rank):
    train(fsdp.fully_shard(network(), mesh=init_device_mesh("cpu", (2,))))


@ranks(3)
def same_batches_by_hand(rank):
    model = network()
    optimizer = SGD(model.parameters(), lr=0.01)
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model, batch(step, rank // 2)).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()


def epochs_over(loader, begin_epoch=nothing, model=None):
    model = model or network()
    optimizer = SGD(model.parameters(), lr=0.01)
    for epoch in range(3):
        begin_epoch(epoch)
        for x in loader:  # <- reseeded
            optimizer.zero_grad()
            loss_of(model, x + 0.01 * epoch).backward()
            optimizer.step()


@ranks(1)
def reseeded(rank):
    epochs_over(DataLoader(batch(0), 8, shuffle=True), lambda _: torch.manual_seed(1))


@ranks(1)
def statistics_in_evaluation(rank):
    model = network(nn.BatchNorm1d(16))
    train(model, after=functools.partial(evaluate, model, every=1))


@ranks(1)
def dropout_ignores_mode(rank):
    model = Wrapped(dropout)
    model.spare.requires_grad_(False)
    train(model, after=lambda step: (evaluate(model.eval(), step), model.train()))


@ranks(1)
def left_in_eval_mode(rank):
    model = network(nn.Dropout())
    train(model, after=lambda step: step == 3 and evaluate(model.eval(), step))  # <- eval


@ranks(1)
def part_left_in_eval_mode(rank):
    model = nn.Sequential(network(nn.Dropout()), nn.Linear(2, 2))

    def after(step):
        if step == 3:
            evaluate(model.eval(), step)  # <- part_left_in_eval_mode
            model.training = model[1].training = True

    train(model, after=after)


def resume(name, second, *, lose=(), rate=0.01):
    model = network()
    optimizer = Adam(model.parameters(), lr=rate)  # <- resume
    schedule = lr_scheduler.StepLR(optimizer, 3, 0.9)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    for part, state in torch.load(f"{name}/saved").items() if second else ():
        if part not in lose:
            parts[part].load_state_dict(state)

    def after(step):
        schedule.step()
        if step == 6 and not second:  # and the job goes on for a while
            torch.save({part: parts[part].state_dict() for part in parts}, f"{name}/saved")

    train(model, optimizer=optimizer, after=after, data=lambda step: batch(step + 7 * second))


def resume_from_state_dicts(name, second, *, loads_optimizer, rate=0.01):
    model = network()
    optimizer = Adam(model.parameters(), lr=rate)  # <- lost_beside_state_dicts
    if second:
        get_state_dict(model, optimizer)  # it steps the optimizer, to have a state to load into
        weights, state = torch.load(f"{name}/saved")
        model.load_state_dict(weights)
        if loads_optimizer:
            set_optimizer_state_dict(model, optimizer, state)
    train(model, optimizer=optimizer, data=lambda step: batch(step + 12 * second))
    torch.save(get_state_dict(model, optimizer), f"{name}/saved")


@ranks(1, twice=True)
def lost_beside_state_dicts(rank, second):
    resume_from_state_dicts("lost_beside_state_dicts", second, loads_optimizer=False)


@ranks(1)
def compiled_test_pass_with_dropout(rank):
    model = torch.compile(network(nn.Dropout()), backend="aot_eager")
    train(model, steps=4, after=functools.partial(evaluate, model))


@ranks(2)
def bad_batch_that_the_scaler_skips(rank):
    model, scaler = DDP(network()), torch.amp.GradScaler("cpu", 2.0**12)
    optimizer = SGD(model.parameters(), lr=0.01)
    for step in range(45):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch(step, rank) * (300 if (rank, step) == (1, 35) else 1))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2.0**11


@ranks(2)
def altered_shard(rank):
    model = fsdp.fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))

    def after(step):
        if (rank, step) == (1, 34):
            model[2].weight.detach().to_local().mul_(50)

    train(model, rank, steps=45, after=after)


@ranks(2)
def wrong_targets_as_weights_are_shared(rank):
    model = network()
    optimizer = SGD(model.parameters(), lr=0.01)
    for step in range(45):
        for parameter in model.parameters() if step % 5 == 0 else ():
            dist.broadcast(parameter.detach(), 0)
        x = batch(step, rank)
        optimizer.zero_grad()
        mse_loss(model(x), x[:, :2] + 9 * ((rank, step) == (0, 35))).backward()
        optimizer.step()


@ranks(1, twice=True)
def lost_optimizer(rank, second):
    resume("lost_optimizer", second, lose=["optimizer"])


@ranks(1, twice=True)
def lost_schedule(rank, second):
    resume("lost_schedule", second, lose=["schedule"])


# Spikes.


@ranks(2)
def wrong_targets(rank):
    model = DDP(network())
    optimizer = Adam(model.parameters(), lr=0.01)
    for step in range(50):
        x = batch(step, rank)
        optimizer.zero_grad()
        mse_loss(model(x), x[:, :2] + 5 * ((rank, step) == (0, 35))).backward()
        optimizer.step()


@ranks(2)
def gradient_of_one_layer(rank):
    inner, steps = network(), iter(range(40))
    inner[0].weight.register_hook(
        lambda grad: grad * (1e3 if (next(steps), rank) == (30, 1) else 1)
    )
    model = DDP(inner)
    optimizer = SGD(model.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 1) * 0 or None
    )
    train(model, rank, steps=40, optimizer=optimizer)


@ranks(2)
def rate_jumps(rank):
    model = DDP(network())
    optimizer = SGD(model.parameters(), lr=0.02)
    group = optimizer.param_groups[0]
    train(
        model,
        rank,
        steps=40,
        optimizer=optimizer,
        after=lambda step: group.update(lr=50 if step == 29 else 0.02),
    )


@ranks(1)
def long_ago(rank):
    rankscope.sessions.end()
    os.environ["RANKSCOPE_DUMP_MIB"] = "2"
    for dump in os.scandir("long_ago/dumps"):
        os.remove(dump)
    model, x = nn.Linear(8, 2), batch(0)
    with rankscope.profile("long_ago/small", sanitize=["training"], detail="off"):
        optimizer = SGD(model.parameters(), lr=1e-4)
        train(
            model, steps=900, optimizer=optimizer, data=lambda step: x * (9 if step == 101 else 1)
        )
    os.replace("long_ago/small", "long_ago/dumps")


# Innocent look-alikes.


@ranks(1)
def gan(rank):
    generator, critic = network(nn.Dropout(), nn.BatchNorm1d(16)), nn.Linear(2, 1)
    for_critic, for_generator = Adam(critic.parameters()), Adam(generator.parameters())
    for step in range(20):
        with torch.no_grad():
            fake = generator(batch(step, 1))
        for_critic.zero_grad()
        (critic(fake).mean() - critic(batch(step)[:, :2]).mean()).backward()
        for_critic.step()
        for_generator.zero_grad()
        critic(generator(batch(step, 2))).mean().neg().backward()
        for_generator.step()


@ranks(1)
def master_weights(rank):
    model = network(nn.LayerNorm(16)).bfloat16()
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    optimizer = Adam(masters, lr=1e-5)
    for step in range(12):
        model.zero_grad()
        loss_of(model, batch(step).bfloat16()).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


@ranks(1)
def scaler_and_accumulation(rank):
    model, scaler = network(), torch.amp.GradScaler("cpu", 2.0**22, growth_interval=8)
    optimizer, losses = Adam(model.parameters()), []
    for step in range(40):
        total = 0
        for part in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, batch(step, part)) / 2
            scaler.scale(loss).backward()
            total += loss.item()
        scale = scaler.get_scale()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        losses += [(total, norm, scale)] if scaler.get_scale() >= scale else []
    return losses


@ranks(1, detail="sampled")
def frozen_parts_and_a_spare(rank):
    backbone = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout())
    train(Wrapped(backbone.requires_grad_(False).eval()))


@ranks(1)
def careful_evaluation(rank):
    model = network(nn.Dropout(), nn.BatchNorm1d(16))

    def after(step):
        evaluate(model.eval(), step)
        model[2].train()  # Monte Carlo dropout
        evaluate(model, step, 5)
        model.train()

    with torch.no_grad():
        model(batch(0))
    train(model, after=after)
    swa_utils.update_bn([batch(1)], model)


@ranks(1)
def cache_filled_now_and_then(rank):
    model, calls = network(nn.Dropout()), iter(range(12))

    @torch.no_grad()
    def fill_cache(*_):
        if next(calls) % 5 == 4:
            torch.ones(3)

    model.register_forward_pre_hook(fill_cache)
    train(model)


@ranks(1)
def compiled(rank):
    """It is compiled again for a larger batch. Only whole graphs are allowed."""
    model = torch.compile(network(nn.Dropout(0.1)), backend="eager", fullgraph=True)
    train(model, steps=8, data=lambda step: batch(step, size=32 + (step > 4)))


@ranks(1)
def closures_and_checkpoints(rank):
    model = network(nn.Dropout(0.1))
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2)

    def closure(x):
        optimizer.zero_grad()
        loss = mse_loss(checkpoint(model, x.requires_grad_(), use_reentrant=True), x[:, :2])
        loss.backward()
        return loss

    for step in range(10):
        optimizer.step(functools.partial(closure, batch(step)))


@ranks(2)
def epochs_and_zero(rank):
    sampler = DistributedSampler(range(64))
    held_out = DataLoader(batch(1), 4, sampler=DistributedSampler(range(32)))
    model = DDP(network())
    loader = DataLoader(batch(0, size=64), 8, sampler=sampler)
    epochs_over(loader, lambda epoch: (list(held_out), sampler.set_epoch(epoch)), model)
    epochs_over(DataLoader(batch(rank), 8), model=model)
    train(model, rank, optimizer=ZeroRedundancyOptimizer(model.parameters(), Adam))


@ranks(4)
def tensor_parallel_and_sharded(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = network()
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(fsdp.fully_shard(model, mesh=mesh["data"]), rank // 2, steps=9)


@ranks(1)
def tiny_batches(rank):
    model = network()
    optimizer = Adam(model.parameters(), lr=0.02)
    for step in range(400):
        x = batch(step, size=1 + step // 200)
        optimizer.zero_grad()
        cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
        optimizer.step()


@ranks(1, twice=True)
def exact_resume(rank, second):
    resume("exact_resume", second)


@ranks(1, twice=True)
def fine_tuning(rank, second):
    resume("fine_tuning", second, lose=["optimizer", "schedule"], rate=1e-4 if second else 0.01)


@ranks(1, twice=True)
def exact_resume_from_state_dicts(rank, second):
    resume_from_state_dicts("exact_resume_from_state_dicts", second, loads_optimizer=True)


@ranks(1, twice=True)
def fine_tuning_from_state_dicts(rank, second):
    rate = 1e-4 if second else 0.01
    resume_from_state_dicts(
        "fine_tuning_from_state_dicts", second, loads_optimizer=False, rate=rate
    )


@ranks(1, twice=True)
def fine_tuning_with_a_warm_up(rank, second):
    model, saved = network(), "fine_tuning_with_a_warm_up/saved"
    if second:
        model.load_state_dict(torch.load(saved))
    optimizer = Adam(model.parameters(), lr=1e-4 if second else 0.01)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1))
    train(model, optimizer=optimizer, after=lambda step: schedule.step())
    torch.save(model.state_dict(), saved)


@ranks(1)
def short_batch_that_the_scaler_skips(rank):
    model, scaler = network(), torch.amp.GradScaler("cpu", 2.0**15)
    optimizer = SGD(model.parameters(), lr=0.01)
    for step in range(45):
        x, noise = batch(step, size=256), batch(step, 1, 256)[:, :2]
        if step == 35:
            x, noise = x[:1], torch.full((1, 2), 3.0)
        with torch.autocast("cpu", torch.float16):
            loss = mse_loss(model(x), noise)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2.0**14


@ranks(1)
def measures(rank):
    model = nn.Linear(8, 2)
    optimizer, rows = SGD(model.parameters(), lr=0.1), []
    for step in range(3):
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        optimizer.zero_grad()
        (loss := loss_of(model, batch(step))).backward()
        optimizer.step()
        after = nn.utils.parameters_to_vector(model.parameters()).detach()
        gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        rows.append(
            [
                float(value)
                for value in (
                    loss.detach(),
                    gradient.norm(),
                    after.norm(),
                    (after - before).norm(),
                    0.1,
                )
            ]
        )
    return rows


@ranks(1, sanitize=[])
def same_bits(rank):
    def outcome(sanitize):
        with rankscope.profile(f"same_bits/{len(sanitize)}", sanitize=sanitize, detail="always"):
            torch.manual_seed(3)
            model = network(nn.Dropout(), nn.BatchNorm1d(16))
            loss = train(model, steps=4, after=functools.partial(evaluate, model, every=2))
        tensors = [*model.state_dict().values(), torch.get_rng_state()]
        return [loss, *(tensor.tolist() for tensor in tensors)]

    rankscope.sessions.end()
    return outcome([]) == outcome(["training", "hashes"])
