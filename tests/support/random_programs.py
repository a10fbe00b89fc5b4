"""Random programs over hosts, devices, streams, groups and messages, with one fault or none.

All ranks go through one list of items in each step, so without a fault none waits for ever.
"""

import random
from typing import NamedTuple

from rankscope.core.model.collectives import Op

FAULTS = (
    "stall", "stuck kernel", "freeze", "raise", "kill", "device error", "exit", "other op",
    "other size", "skip", "swap",
)  # fmt: skip
_ONLY_ON_DEVICES = ("stuck kernel", "device error")


class Call(NamedTuple):
    line: int
    op: Op
    members: tuple
    """Those of its group, or a message's sender and receiver."""
    on_device: bool
    mode: str
    """"blocking", or until its `Join`: "async" on the backend's stream, or "side" on another."""
    size: int = 8


class Join(NamedTuple):
    line: int
    call_line: int


class Instruction(NamedTuple):
    """A "kernel", a "sync", the end of a "step", or a fault."""

    line: int
    name: str


class Fault(NamedTuple):
    kind: str
    rank: int
    step: int


class Program(NamedTuple):
    world: int
    has_devices: bool
    queue_length: int
    code: list
    """For each rank, all that it does."""
    fault: Fault | None


def random_program(seed, worlds=(2, 2, 3, 4, 4, 6, 8)):
    chooser = random.Random(seed)
    world, has_devices = chooser.choice(worlds), chooser.random() < 0.7
    bodies = _loop_bodies(chooser, world, has_devices)
    kinds = [kind for kind in FAULTS if has_devices or kind not in _ONLY_ON_DEVICES]
    fault = None
    if chooser.random() < 0.9:
        fault = Fault(
            chooser.choice(kinds), chooser.randrange(world), chooser.choice([0, 1, 5, 6, 7])
        )
    last = Call(900, Op.BARRIER, tuple(range(world)), has_devices, "blocking")
    code = []
    for rank, body in enumerate(bodies):
        steps = [body] * 9
        if fault and fault.rank == rank:
            steps[fault.step] = _struck(chooser, body, fault.kind)
        looped = [item for step in steps for item in (*step, Instruction(800, "step"))]
        code.append([*looped, last, Instruction(901, "sync")])
    return Program(world, has_devices, chooser.choice([6, 30, 1000]), code, fault)


def _loop_bodies(chooser, world, has_devices):
    everyone = tuple(range(world))
    groups = [everyone]
    groups += [tuple(sorted(chooser.sample(everyone, chooser.randint(2, world)))) for _ in range(2)]
    bodies = [[] for _ in everyone]
    joins = [[] for _ in everyone]
    channels = set()
    for line in range(10, 10 + 10 * chooser.randint(2, 7), 10):
        for rank in everyone:
            bodies[rank].append(Instruction(line, "kernel"))
        on_device = has_devices and chooser.random() < 0.9
        if chooser.random() < 0.35:
            sender, receiver = pair = tuple(chooser.sample(everyone, 2))
            bodies[sender].append(Call(line + 1, Op.SEND, pair, on_device, "blocking"))
            receive = Call(line + 2, Op.RECV, pair, on_device, "blocking")
            if pair not in channels and chooser.random() < 0.4:  # posted at the start of the step
                bodies[receiver].insert(0, receive._replace(line=line // 10, mode="async"))
                receive = Join(line + 2, line // 10)
            bodies[receiver].append(receive)
            channels.add(pair)
        else:
            op = chooser.choice([Op.ALL_REDUCE, Op.ALL_REDUCE, Op.ALL_GATHER])
            mode = chooser.choice(
                ["blocking", "blocking", "async", "side" if on_device else "async"]
            )
            call = Call(
                line + 1, op, chooser.choice(groups), on_device, mode, chooser.choice([8, line])
            )
            for rank in call.members:
                bodies[rank].append(call)
                joins[rank] += [] if mode == "blocking" else [Join(700 + line // 10, call.line)]
        for rank in everyone:
            if chooser.random() < 0.15:
                bodies[rank].append(Instruction(line + 5, "sync"))
    return [body + late for body, late in zip(bodies, joins, strict=True)]


def _struck(chooser, body, kind):
    calls = [at for at, item in enumerate(body) if isinstance(item, Call)]
    collectives = [at for at in calls if body[at].op not in (Op.SEND, Op.RECV)]
    body = list(body)
    if kind == "swap" and len(calls) > 1:
        index = chooser.randrange(len(calls) - 1)
        body.insert(calls[index], body.pop(calls[index + 1]))
    elif kind == "skip" and calls:
        del body[chooser.choice(calls)]
    elif kind in ("other op", "other size") and collectives:
        at = chooser.choice(collectives)
        change = {"op": Op.REDUCE_SCATTER} if kind == "other op" else {"size": 3}
        body[at] = body[at]._replace(**change)
    elif kind not in ("swap", "skip", "other op", "other size"):
        at = chooser.randrange(len(body))
        body.insert(at, Instruction(body[at].line - 1, kind))
    return body
