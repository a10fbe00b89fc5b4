import contextlib
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support.accelerator import EMULATOR
from support.value_cases import ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import rankscope.sessions
from rankscope.core.capture.events import Signal
from rankscope.core.capture.source import Source
from rankscope_sanitizer.race.capture.check import RaceCheck
from rankscope_sanitizer.tap.operators import OPERATORS, Operator, Role


@ranks(2)
def offset_view(rank):
    flat = torch.ones(64)
    work = dist.all_reduce(flat[8:], async_op=True)  # <- issue
    flat[:8].add_(1)
    if rank == 1:
        flat[40:44].mul_(2)  # <- offset_view
    work.wait()  # <- wait


@ranks(2)
def early_read(rank):
    gathered = torch.zeros(8)
    work = dist.all_gather_into_tensor(gathered, torch.ones(4), async_op=True)
    if rank == 0:
        gathered.tolist()  # <- early_read
    work.wait()


@ranks(2)
def send_buffer(rank):
    buffer = torch.ones(4)
    work = dist.isend(buffer, 1) if rank == 0 else dist.irecv(buffer, 0)
    if rank == 0:
        buffer.sum()
        torch.mul(torch.ones(4), 2, out=buffer)  # <- send_buffer
    work.wait()


@ranks(2)
def second_collective(rank):
    values, copy = torch.ones(4), torch.ones(4)
    work = dist.all_reduce(values, async_op=True)
    dist.all_gather_into_tensor(torch.ones(8), values if rank else copy)  # <- second_collective
    work.wait()


@ranks(2)
def functional_input(rank):
    values = torch.ones(4)
    gathered = functional.all_gather_tensor(values, 0, dist.group.WORLD)
    if rank == 1:
        values.zero_()  # <- functional_input
    gathered.sum().item()
    values.zero_()


@ranks(2, sanitize=("nan", "drift", "race"))
def never_waited(rank):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        optimizer.zero_grad()
        model(torch.randn(4, 8) + rank).sum().backward()
        works = [dist.all_reduce(one.grad, async_op=True) for one in model.parameters()]
        if (rank, step) == (1, 3):
            optimizer.step()  # <- never_waited
        for work in works:
            work.wait()
        optimizer.step()


@ranks(2)
def correct(rank):
    matrix, source = torch.ones(5000, 4), torch.ones(4)
    work = dist.all_reduce(matrix[:2500], async_op=True)
    matrix[2500:].add_(1)
    matrix.view(-1).detach().t().size(), torch.zeros_like(matrix), matrix.to(torch.float32)
    work.wait()
    matrix.add_(1)

    work = dist.broadcast(source, 0, async_op=True)
    if rank == 0:
        source.sum()
    while not work.is_completed():
        pass
    source.add_(1)
    dist.all_reduce(source, async_op=True).get_future().wait()
    source.add_(1)
    dist.all_reduce(source, async_op=True)
    dist.barrier()
    source.add_(1)
    for _ in range(20):  # the memory of these goes to later tensors
        dist.all_reduce(torch.ones(4), async_op=True)
        torch.ones(4).add_(1)

    incoming = torch.empty(4)
    dist.reduce_scatter_tensor(incoming, torch.ones(8), async_op=True).wait()
    exchange = [
        dist.P2POp(dist.isend, source, 1 - rank),
        dist.P2POp(dist.irecv, incoming, 1 - rank),
    ]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    with dist._coalescing_manager(async_ops=True) as manager:
        dist.all_reduce(incoming)
        dist.all_reduce(source)
    manager.wait()
    functional.all_reduce(incoming.add_(source), "sum", dist.group.WORLD).sum().item()
    model = DDP(nn.Linear(4, 4), gradient_as_bucket_view=True)
    with model.join(divide_by_initial_world_size=False):
        for _ in range(3 + rank):
            model(source).sum().backward()
            model.zero_grad(set_to_none=False)


class ScriptedGpu:
    """Stands in for torch's GPU trace. Stream 0 is the default one."""

    def __init__(self):
        self.signal, self.stream = Signal(), 0
        self.trace, self.current_stream = lambda: self.signal, lambda device=None: self.stream
        self.is_built, self.is_capturing = lambda: True, lambda: False
        self.handle_of_stream = lambda stream: 7
        OPERATORS.append(Operator("mul", Role.COMPUTE))
        self.operator = len(OPERATORS) - 1
        gpu, session = self, rankscope.sessions.current

        class Scripted(Source):
            name = "scripted_race"

            def start(self):
                gpu.check = RaceCheck(self, gpu)

        session.start(session.settings, [Scripted])

    def tell(self, name, *handles):
        self.signal.emit((name, handles))

    def touch(self, start, end, writes):
        extent = (1, 4096, 512, 4096 + start, 4096 + end, end - start, (), 0)
        self.check.ran(self.operator, self.operator, [(extent, writes)])  # <- two_streams reuse

    @contextlib.contextmanager
    def on(self, stream):
        self.stream = stream
        yield
        self.stream = 0


@ranks(1, sanitize=())
def two_streams(rank):
    gpu = ScriptedGpu()
    gpu.touch(0, 256, True)
    with gpu.on(7):
        gpu.touch(128, 192, False)


@ranks(1, sanitize=())
def ordered_streams(rank):
    gpu = ScriptedGpu()
    gpu.touch(0, 256, True)
    gpu.tell("event_record", 55, 0)
    gpu.tell("event_wait", 55, 7)
    with gpu.on(7):
        gpu.touch(128, 192, False)
    gpu.tell("stream_synchronization", 7)
    gpu.touch(0, 256, True)


@ranks(1, sanitize=())
def queried(rank):
    """The device-neutral classes, which FSDP2 uses. torch's trace leaves their queries out."""
    sys.path.append(str(EMULATOR))
    from accelerator import device

    gpu, event, stream = ScriptedGpu(), torch.Event(device), torch.Stream(device)
    event.record()
    gpu.touch(0, 256, True)
    gpu.tell("event_record", event.event_id, 0)
    while not event.query():
        pass
    with gpu.on(7):
        gpu.touch(128, 192, False)
    while not stream.query():
        pass
    gpu.touch(0, 256, True)
    rankscope.sessions.current.stop_sources(["scripted_race"])
    return [type(vars(owner)["query"]).__name__ for owner in (torch.Event, torch.Stream)]


@ranks(1, sanitize=())
def reuse(rank):
    gpu = ScriptedGpu()
    gpu.tell("memory_allocation", 4096)
    with gpu.on(7):
        gpu.touch(0, 512, False)
    gpu.tell("memory_deallocation", 4096)
    gpu.tell("memory_allocation", 4096)
    gpu.touch(0, 512, True)
