import gc
import math
import sys
import weakref
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.accelerator import EMULATOR
from support.value_cases import ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import rankscope.sessions
from rankscope.core.capture.source import Source
from rankscope_sanitizer.nan.capture import measuring
from rankscope_sanitizer.nan.capture.check import NanCheck
from rankscope_sanitizer.nan.capture.measuring import measure_for
from rankscope_sanitizer.nan.capture.readout import Readout
from rankscope_sanitizer.nan.records import Value


class Spread(nn.Module):
    def forward(self, x):
        return x.square().sum(-1, keepdim=True).sqrt()  # <- backward on_a_device


def network():
    return nn.Sequential(nn.Linear(8, 8, bias=False), Spread(), nn.Linear(1, 2))


def train(model, rank, loss_of, steps=6):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    generator = torch.Generator().manual_seed(rank)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(step, torch.randn(4, 8, generator=generator)).backward()
        optimizer.step()


def train_with_blank_batch(rank):
    """How often a value was read by the host, which on a device would wait for it."""
    model = DDP(network())
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        train(model, rank, lambda step, x: model(x * ((rank, step) != (1, 3))).mean())
    events = profile.kineto_results.events()
    return sum(event.name() == "aten::_local_scalar_dense" for event in events)


@ranks(3)
def backward(rank):
    return train_with_blank_batch(rank)


class DeviceWay(Source):
    name = "nan_on_a_device"

    def start(self):
        self.finish = NanCheck(self, measure_all=True).finish


@ranks(2, sanitize=())
def on_a_device(rank):
    session = rankscope.sessions.current
    session.start(session.settings, [DeviceWay])
    return train_with_blank_batch(rank)


@ranks(1, sanitize=())
def capturing(rank):
    stream, arrived = mock.Mock(), []
    readout = Readout(torch.device("cuda"), stream)
    readout.close()
    for is_capturing in (True, False):
        torch.cuda.is_current_stream_capturing = mock.Mock(return_value=is_capturing)
        arrived.append(readout.has_arrived())
    return [*arrived, stream.record_event().query.call_count]


def emulated_device():
    sys.path.append(str(EMULATOR))
    from accelerator import device

    return device


@ranks(1)
def warm_up(rank):
    """What torch.compile checks after it has warmed a graph up: only its results are left."""
    values = torch.ones(4).to(emulated_device())
    before = tensors_on(values.device)
    result = (values - 1).log().mul(0)  # <- warm_up
    left = tensors_on(values.device) - before
    result.sum().item()
    return left


def tensors_on(device):
    return sum(type(value) is torch.Tensor and value.device == device for value in gc.get_objects())


@ranks(1, sanitize=())
def narrow_floats(rank):
    """Each bit pattern of each 8-bit type, against torch's own conversion."""
    wrong, widest = [], 0
    for dtype in {value for value in vars(torch).values() if str(value).startswith("torch.float8")}:
        measure = measure_for(dtype)
        for bits in range(256):
            tensor = torch.tensor([1, bits, 2], dtype=torch.uint8).view(dtype)
            number = tensor.float()[1].item()
            with Results() as results:
                scalars = measure.reduce(tensor)
            widest = max(widest, *results.sizes)
            expected = Value.NAN if math.isnan(number) else int(math.isinf(number))
            if measure.judge([scalar.item() for scalar in scalars]) != expected:
                wrong.append(f"{dtype} {bits}")
    return wrong, widest


class Results(TorchDispatchMode):
    def __init__(self):
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.sizes.append(result.nbytes)
        return result


@ranks(1)
def rare_dtype(rank):
    narrow = torch.full((4,), 1e9).to(torch.float8_e4m3fnuz)  # <- rare_dtype
    narrow.float().sum().item()


@ranks(1)
def unknown_dtype(rank):
    with mock.patch.dict(measuring._MEASURES, clear=True):
        torch.ones(4).to(torch.float8_e4m3fnuz)


@ranks(2)
def overflow(rank):
    model = DDP(nn.Linear(8, 8))

    def loss(step, x):
        scores = (model(x) * (1000 if (rank, step) == (0, 2) else 1)).exp()  # <- overflow
        return (scores / scores.sum()).square().sum()

    train(model, rank, loss)


@ranks(2)
def recomputed(rank):
    model = DDP(nn.Linear(8, 8))

    def block(x):
        ratio = x / x.sum()  # <- recomputed
        return model(ratio).tanh()

    def loss(step, x):
        return checkpoint(block, x * ((rank, step) != (0, 2)), use_reentrant=False).sum()

    train(model, rank, loss)


@ranks(2)
def masked_row(rank):
    model = DDP(nn.Linear(8, 8))

    def loss(step, x):
        hidden = torch.arange(8) >= (0 if (rank, step) == (1, 4) else 5)
        scores = model(x).masked_fill(hidden, -math.inf)  # <- mask
        return scores.softmax(-1).square().sum()  # <- masked_row

    train(model, rank, loss)


@ranks(2)
def bad_data(rank, spoiled=(1,)):
    model = DDP(nn.Linear(8, 8))

    def loss(step, x):
        if rank in spoiled and step == 2:
            x.numpy()[0, 0] = math.nan
        return model(x).sum()  # <- bad_data

    train(model, rank, loss)


@ranks(2)
def bad_data_on_both(rank):
    bad_data(rank, (0, 1))


@ranks(2)
def sharded(rank):
    model = fsdp.fully_shard(nn.Linear(8, 8), mesh=init_device_mesh("cpu", (2,)))

    def loss(step, x):
        shifted = model(x).abs() - (9 if (rank, step) == (1, 3) else -1)
        return shifted.sqrt().mean()  # <- sharded

    train(model, rank, loss)


def train_on_shared_ratio(rank, share):
    model = DDP(nn.Linear(8, 8))

    def loss(step, x):
        x = x * ((rank, step) != (1, 3))
        ratio = x.sum() / x.abs().sum()  # <- as_a_number in_a_pickle
        return model(x + share(ratio)).square().sum()

    train(model, rank, loss)


@ranks(2)
def as_a_number(rank):
    train_on_shared_ratio(rank, lambda ratio: dist.all_reduce(ratio) or ratio.item())


@ranks(2)
def in_a_pickle(rank):
    ratios = [None, None]
    train_on_shared_ratio(rank, lambda ratio: dist.all_gather_object(ratios, ratio) or sum(ratios))


@ranks(3)
def pipeline(rank):
    stage = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.01)
    for step in range(5):
        x = torch.full((4, 8), math.nan) if rank else torch.randn(4, 8)
        if rank:
            dist.recv(x, rank - 1)
        y = stage(x)
        if rank == 0:
            y = (y * (step != 3)) / (step != 3)  # <- pipeline
        if rank < 2:
            dist.send(y.detach(), rank + 1)
        else:
            y.sum().backward()
        optimizer.step()


@ranks(2)
def by_hand(rank):
    weight = torch.ones(8, requires_grad=True)
    for step in range(5):
        distance = weight - (weight.detach() if (rank, step) == (1, 2) else 0)
        distance.abs().pow(0.5).sum().backward()  # <- by_hand
        dist.all_reduce(weight.grad)
        weight.data -= 0.01 * weight.grad
        weight.grad = None


@ranks(1)
def in_optimizer(rank):
    model = nn.Linear(8, 2).half()
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    model(torch.zeros(1, 8).half()).sum().backward()
    optimizer.step()  # <- in_optimizer


@ranks(1)
def metric(rank):
    return str((torch.zeros(()) / torch.zeros(())).item())  # <- metric


@ranks(2)
def compiled(rank):
    def normalise(x):
        return x / x.norm()

    model, normalise = (
        DDP(nn.Linear(8, 8)),
        torch.compile(normalise, backend="aot_eager", fullgraph=True),
    )
    train(model, rank, lambda step, x: model(normalise(x * ((rank, step) != (1, 3)))).sum())


def train_scaled(rank, spoil):
    model = DDP(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    for step in range(14):
        with torch.autocast("cpu", torch.float16):
            loss = model(spoil(step, torch.randn(4, 8) + rank)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
    return scaler.get_scale()


@ranks(2)
def scaled(rank):
    return train_scaled(rank, lambda step, x: x * 1e6 if (rank, step) == (0, 12) else x)


@ranks(2)
def scaled_and_faulty(rank):
    def spoil(step, x):
        return x.acos() if (rank, step) == (1, 12) else x  # <- scaled_and_faulty

    return train_scaled(rank, spoil)


@ranks(1)
def scaled_pole(rank):
    weight = torch.zeros(2, requires_grad=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(weight.log().sum()).backward()  # <- scaled_pole


@ranks(2)
def harmless(rank):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    layer.transitions = nn.Parameter(torch.tensor([0.0, -math.inf]))
    model, causal = DDP(layer, find_unused_parameters=True), torch.ones(4, 4).tril().log()

    def loss(step, x):
        gathered = torch.full((2, 4, 8), math.nan).resize_(0).new_empty(8, 8)
        dist.all_gather_into_tensor(gathered, x)
        best = torch.tensor(math.inf if rank else 1.0)
        dist.all_reduce(best, dist.ReduceOp.MIN)
        torch.tensor(-math.inf).item()
        labels = torch.tensor([1.0, math.nan, 2.0, 3.0])
        counts = torch.tensor([0.0, 1.0])
        ratios = counts / counts  # <- harmless
        ratios.tolist()
        share = torch.where(counts > 0, ratios, 0)
        out = model(x[None], causal)[0]
        known = ~labels.isnan()
        return F.mse_loss(out[known, 0], labels[known]) * share.sum() + (out * 0).norm()

    train(model, rank, loss)


def results(rank):
    model = DDP(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    outputs = []

    def loss(step, x):
        out = model(x[None], torch.full((4, 4), -math.inf).triu(1))
        total = out.detach().clone()
        dist.all_reduce(total, async_op=True).wait()
        outputs.extend([weakref.ref(out), weakref.ref(total.untyped_storage())])
        return out.prod() + out.cumprod(-1).sum()

    gc.disable()
    train(model, rank, loss)
    dist.barrier()  # gloo's workers let go of their last tensors
    weights = torch.cat([one.detach().flatten() for one in model.parameters()])
    alive = sum(one() is not None for one in outputs[:-2])
    return weights.view(torch.int32).tolist(), torch.rand(1).item(), alive


@ranks(2, sanitize=("nan", "drift", "race"))
def results_with(rank):
    return results(rank)


@ranks(2, sanitize=())
def results_without(rank):
    return results(rank)


@ranks(2, sanitize=("nan", "drift", "race"))
def also_drifts(rank):
    model = DDP(nn.Linear(8, 8))

    def loss(step, x):
        if (rank, step) == (1, 2):
            model.module.bias.data.sub_(9).log_()  # <- also_drifts
        return model(x).sum()

    train(model, rank, loss)


@ranks(1, sanitize=("nan", "drift", "race"))
def odd_tensors(rank):
    x = torch.randn(4, 4, requires_grad=True)
    torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x)
    torch.sparse.mm(x.relu().to_sparse(), x).sum().backward()
    torch.fft.fft(x).conj().abs().sum().backward()
    torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged).sin()
    torch.ones(2, device="meta").log()
    torch.ones([2] * 18)[(slice(None, None, 2), slice(None)) * 9].exp()
    torch.jit.trace(lambda a: (a.exp() + 1).log_(), x.detach())(x.detach())
    freed = torch.ones(64)
    freed.untyped_storage().resize_(0)
    torch.zeros_like(freed)
    with torch.inference_mode():
        torch.div(torch.ones(3), 2, out=torch.empty(0)).to(torch.float8_e4m3fn)
    try:
        torch.ones(2) @ torch.ones(3)
    except RuntimeError:
        torch.ones(2, 6).double()[:, ::2].sub_(2).sqrt_().sum().item()  # <- odd_tensors
