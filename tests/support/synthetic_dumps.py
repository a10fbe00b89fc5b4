"""Writes dumps from plain Python, by docs/dump-format.md, for jobs too large or odd to run."""

import json
import struct
from dataclasses import dataclass, field

import numpy as np

SECOND = 10**9
EPOCH = 1_800_000_000 * SECOND

COLLECTIVE_COLUMNS = (
    "issued:tick,start:tick,end:tick,seq:i8,group:u4,call:u4,stack:stack,step:i4,thread:u4,"
    "peer:i4,tag:i4,op:u1,state:u1,flags:u2"
)
_DIGEST_COLUMNS = "seq:i8,coverage:u8,sum:u8,weighted:u8,group:u4,step:i4,is_itemized:u8"
_TYPES = {"tick": "u8", "stack": "u4", "string": "u4"}


def record_type(columns):
    pairs = (column.split(":") for column in columns.split(","))
    return np.dtype([(name, "<" + _TYPES.get(kind, kind)) for name, kind in pairs])


@dataclass
class SyntheticDump:
    """Times are true nanoseconds from 1 on, which `offset` and `drift` turn into its host's."""

    rank: int
    world_size: int
    host: str = "node0"
    offset: int = 0
    drift: float = 0.0
    started: int = 1
    last_seen: int = SECOND
    step: int = 0
    ring_capacity: int = 1 << 14
    identity: dict = field(default_factory=dict)
    collectives: object = field(default_factory=list)
    steps: list = field(default_factory=list)
    digests: list = field(default_factory=list)
    issued: dict = field(default_factory=dict)
    main_stack: tuple = (0, 1)
    """Its id, and since when."""
    exit: tuple | None = None
    signal: tuple | None = None

    def __post_init__(self):
        self.pid = 1000 + self.rank
        self._strings, self._string_ids = bytearray(8), {}
        self._nodes, self._calls, self._call_ids, self._groups = {}, [], {}, {}
        self._facts, self._notes, self._observations = [], [], []

    def stack(self, *outermost_first):
        """From (file, line, function) frames."""
        caller = 0
        for file, line, function in outermost_first:
            node = (caller, self._string(file), self._string(function), line)
            caller = self._nodes.setdefault(node, len(self._nodes) + 1)
        return caller

    def call(self, dtype, shape, reduce_op=""):
        key = (dtype, shape, reduce_op)
        if key not in self._call_ids:
            tensors = [[dtype, list(shape), 1]]
            self._call_ids[key] = len(self._calls) + 1
            self._calls += _chunks([tensors, tensors, reduce_op, [], []])
        return self._call_ids[key]

    def group(self, name, members):
        if name not in self._groups:
            self._groups[name] = number = len(self._groups) + 1
            listed = {"range": [members.start, members.stop, members.step]}
            described = {"name": name, "members": listed, "generation": 0, "description": ""}
            self._facts.append({"kind": "group", "id": number, **described})
        return self._groups[name]

    def note(self, kind, time, *, by_watcher=False, **data):
        note = {"kind": kind, "tick": int(self._ticks(time)), "step": self.step, **data}
        (self._observations if by_watcher else self._notes).append(note)

    def write(self, path):
        identity = {
            "kind": "process",
            "token": f"{self.host}-{self.rank}-{self.started}",
            "rank": self.rank,
            "world_size": self.world_size,
            "standing": 2,
            "host": self.host,
            "clock": self.host,
            "pid": self.pid,
            "parent_pid": 1,
            "master": "node0:29500",
            "hang_after": 10,
            "versions": {"torch": "2.13.0"},
            **self.identity,
        }
        counters = [(self.issued.get(number, 0), -1, -1, 0, 0) for number in self._groups.values()]
        sections = [
            ("strings", 0, 8, bytes(self._strings), len(self._strings) // 8, ""),
            self._ring("stacks", "caller:u4,file:u4,function:u4,line:i4", list(self._nodes)),
            self._ring(
                "groups", "issued:i8,started:i8,completed:i8,origin:i8,origins:u8", counters
            ),
            self._ring("steps", "start:tick,end:tick,step:i4,detailed:u4", self.steps),
            self._ring(
                "threads",
                "since:tick,thread:u4,stack:stack",
                [(self.main_stack[1], self.pid, self.main_stack[0])],
            ),
            _texts("calls", self._calls),
            _texts("facts", [one for fact in (identity, *self._facts) for one in _chunks(fact)]),
            _texts("notes", [one for note in self._notes for one in _chunks(note)]),
            _texts("observations", [one for note in self._observations for one in _chunks(note)]),
            self._ring("collectives", COLLECTIVE_COLUMNS, self.collectives, self.ring_capacity),
        ]
        if self.digests:
            sections.append(self._ring("digests", _DIGEST_COLUMNS, self.digests))
        described, body = b"", b""
        for name, kind, slot_bytes, data, head, columns in sections:
            data = data or bytes(slot_bytes)
            offset = (32 << 10) + len(body)
            fields = (name.encode(), kind, slot_bytes, offset, len(data), head, 0, columns.encode())
            described += struct.pack("<24sIIQQQQ448s", *fields)
            body += data
        header = self._header(len(sections), (32 << 10) + len(body)).ljust(512, b"\0")
        path.write_bytes((header + described).ljust(32 << 10, b"\0") + body)
        return path

    def _header(self, sections, size):
        first = int(self._ticks(self.started))
        exited_at, code, exit_stack = (*(self.exit or (0, -1)), 0)[:3]
        signalled_at, signal, sender, stack = self.signal or (0, 0, 0, 0)
        ticks = self._ticks([self.last_seen, exited_at, signalled_at]).tolist()
        return struct.pack(
            "<8sIIQQqqQqQQQiIiiIIQ",
            *(b"\x89RSCOPE\n", 1, sections, size, first, first, first + EPOCH - 100 * SECOND),
            *(ticks[0], self.step, 0, *ticks[1:], code, exit_stack, signal, sender, stack),
            *(self.pid, 0),
        )

    def _ticks(self, times):
        times = np.asarray(times, np.int64)
        on_host = times + (times * self.drift).astype(np.int64) + self.offset + 100 * SECOND
        return np.where(times > 0, on_host, 0)

    def _ring(self, name, columns, records, capacity=None):
        records = np.array(records, record_type(columns))
        for column in columns.split(","):
            if column.endswith(":tick"):
                records[column[:-5]] = self._ticks(records[column[:-5]])
        size = min(capacity or len(records), len(records))
        slots = np.zeros(size, [("id", "<u8"), ("record", records.dtype)])
        kept = np.arange(len(records) - size, len(records))
        slots["id"][kept % max(size, 1)], slots["record"][kept % max(size, 1)] = (
            kept + 1,
            records[kept],
        )
        return name, 1 if capacity else 2, slots.itemsize, slots.tobytes(), len(records), columns

    def _string(self, text):
        if text not in self._string_ids:
            self._string_ids[text] = len(self._strings) // 8
            entry = struct.pack("<I", len(text.encode())) + text.encode()
            self._strings += entry + bytes(-len(entry) % 8)
        return self._string_ids[text]


def _chunks(value):
    text = json.dumps(value).encode()
    return [
        (len(text), part, text[at : at + 112]) for part, at in enumerate(range(0, len(text), 112))
    ]


def _texts(name, chunks):
    data = b"".join(struct.pack("<QII112s", at, *chunk) for at, chunk in enumerate(chunks, 1))
    return name, 2, 128, data, len(chunks), ""
