"""Snapshots of a simulated caching allocator, whole or damaged."""

import pickle

import rankscope
from rankscope.core.errors import InputError

MIB = 1 << 20


def frames(line, file="/srv/train.py"):
    return [
        {"name": "torch::unwind::unwind()", "filename": "??", "line": 0},
        {"name": "malloc", "filename": "CUDACachingAllocator.cpp", "line": 0},
        {"name": "forward", "filename": "/env/site-packages/torch/nn/linear.py", "line": 125},
        {"name": "train", "filename": file, "line": line},
    ]


class Allocator:
    """Each block has a segment of its own, which is cached once the block is freed."""

    def __init__(self, device=0):
        self.device, self.segments, self.events = device, {}, []
        self.time = 1_700_000_000_000_000

    def _trace(self, action, **fields):
        self.time += 10
        self.events.append({"action": action, "stream": 0, "time_us": self.time, **fields})

    def allocate(self, size, line):
        rounded = -(-size // 512) * 512
        cached = [
            address
            for address, block in self.segments.items()
            if (block["state"], block["size"]) == ("inactive", rounded)
        ]
        address = cached[0] if cached else (len(self.segments) + 1) << 36
        if not cached:
            self._trace("segment_alloc", addr=address, size=rounded, frames=[])
        self._trace("alloc", addr=address, size=size, frames=frames(line))
        block = {"address": address, "size": rounded, "requested_size": size}
        self.segments[address] = {**block, "state": "active_allocated", "frames": frames(line)}
        return address

    def free(self, address):
        block = self.segments[address]
        block.update(state="inactive", frames=[])
        for action in ("free_requested", "free_completed"):
            self._trace(action, addr=address, size=block["requested_size"], frames=frames(999))

    def fail(self, size, line, device_free=0):
        self._trace("oom", size=size, device_free=device_free, frames=frames(line))

    @property
    def allocated(self):
        return sum(one["size"] for one in self.segments.values() if one["state"] != "inactive")

    @property
    def reserved(self):
        return sum(one["size"] for one in self.segments.values())

    def snapshot(self):
        common = {"device": self.device, "segment_type": "large"}
        segments = [
            {**common, "address": address, "total_size": block["size"], "blocks": [dict(block)]}
            for address, block in self.segments.items()
        ]
        return {"segments": segments, "device_traces": [[]] * self.device + [list(self.events)]}

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(self.snapshot()))
        return path


def random_program(random, steps=40):
    """The allocator, and its allocated bytes after each call."""
    allocator, live, levels = Allocator(random.randrange(3)), [], []
    for _ in range(steps):
        if live and random.random() < 0.45:
            allocator.free(live.pop(random.randrange(len(live))))
        else:
            live.append(allocator.allocate(random.choice([1, 700, MIB]), random.randrange(1, 5)))
        levels.append(allocator.allocated)
    return allocator, levels


_ODD_VALUES = (None, -1, 0, 2**47, 2**63, 10**40, 1.5, True, "", "oom", "\x1b[2J", b"x", [], {}, ())


def write_damaged(path, random):
    allocator, _ = random_program(random, 12)
    allocator.fail(MIB, 7)
    snapshot = allocator.snapshot()
    for _ in range(random.randrange(4)):
        _damage(snapshot, random)
    data = bytearray(pickle.dumps(snapshot, random.randrange(2, 6)))
    for _ in range(random.choice([0, 0, 0, 1, 5])):
        data[random.randrange(len(data))] = random.randrange(256)
    path.write_bytes(data[: random.randrange(len(data))] if random.random() < 0.05 else data)


def _damage(node, random):
    key = random.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and random.random() < 0.9:
        _damage(node[key], random)
    elif random.random() < 0.3 and len(node) > 1:
        del node[key]
    else:
        node[key] = random.choice(_ODD_VALUES)


def load_and_check(path):
    """Whether it was read. A refusal must name the file."""
    try:
        run = rankscope.load(path)
    except InputError as error:
        assert path.name in str(error)
        return False
    rankscope.analyze(run)
    assert all((rank.memory["allocated"] >= 0).all() for rank in run)
    return True
