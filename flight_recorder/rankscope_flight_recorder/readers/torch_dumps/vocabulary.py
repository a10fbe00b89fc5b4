"""Turns the dumps' records into operations, calls and stacks, each distinct record once."""

import enum
import re

import numpy as np

from rankscope.core.model.collectives import Call, CollectiveFlag, Op, TensorSpec
from rankscope.core.model.frames import Frame
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.model.torch_names import dtype_named, op_named
from rankscope_flight_recorder.readers.torch_dumps.dump import Dump, fields_of, whole_number

_PEER = re.compile("(?:->|<-)([0-9]{1,7})$")
_NATIVE_FILE = re.compile(r"^\?*$|\.(c|cc|cpp|cu|cuh|h|hpp|S|so[.0-9]*)$")
_BATCH_ENDS = ("coalesced", "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced")


class Backend(enum.IntEnum):
    NCCL = 0
    GLOO = 1
    OTHER = 2


SIGNATURE = np.dtype(
    [
        ("call", "i4"),
        ("peer", "i4"),  # within the group
        ("flags", "u2"),
        ("op", "u1"),
        ("backend", "u1"),
        ("ends_batch", "?"),
    ],
    align=True,
)
_Signature = tuple[int, int, int, int, int, bool]


class Vocabulary:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._signatures: dict[bytes, _Signature] = {}
        self._stacks: dict[bytes, int] = {}

    def signatures(self, dump: Dump) -> Rows:
        for record in dump.signatures:
            if record not in self._signatures:
                self._signatures[record] = self._signature(*fields_of(record))
        return np.array([self._signatures[record] for record in dump.signatures], SIGNATURE)

    def stack_ids(self, dump: Dump) -> Rows:
        for record in dump.stacks:
            if record not in self._stacks:
                fields = fields_of(record)
                frames = map(_frame, fields[0::3], fields[1::3], fields[2::3])
                self._stacks[record] = self._run.stacks.intern(tuple(frames))
        return np.array([self._stacks[record] for record in dump.stacks], np.int32)

    def _signature(self, title: str, *tensors: str) -> _Signature:
        library, _, name = title.rpartition(":")
        backend = {"nccl": Backend.NCCL, "gloo": Backend.GLOO}.get(library, Backend.OTHER)
        op = op_named(name)
        call = _call(name, op, backend, _tensors(*tensors[:2]), _tensors(*tensors[2:]))
        flags = 0 if backend is Backend.GLOO else CollectiveFlag.ON_DEVICE
        flags |= CollectiveFlag.COALESCED if name.endswith("coalesced") else 0
        peer = _PEER.search(name)
        return (
            self._run.calls.intern(call),
            int(peer[1]) if peer else UNKNOWN,
            flags,
            op,
            backend,
            name in _BATCH_ENDS,
        )


def _frame(function: str, file: str, line: str) -> Frame:
    return Frame(file, max(whole_number(line), 0), function, _NATIVE_FILE.search(file) is not None)


def _tensors(sizes: str, dtypes: str) -> tuple[TensorSpec, ...]:
    shapes = [tuple(map(whole_number, shape.split(",")[:-1])) for shape in sizes.split(";")[:-1]]
    names = dtypes.split(";")[:-1]
    names = names if len(names) == len(shapes) else [""] * len(shapes)
    return tuple(map(TensorSpec, map(dtype_named, names), shapes))


def _call(
    name: str,
    op: Op,
    backend: Backend,
    inputs: tuple[TensorSpec, ...],
    outputs: tuple[TensorSpec, ...],
) -> Call:
    """Keeps the tensors that are the user's. The backends also record placeholders of their own."""
    if op is Op.BARRIER or name.endswith("_v"):
        return Call()
    if op is Op.SCATTER:
        # NCCL's process group records what a scatter receives as its input.
        return Call(outputs=outputs if backend is Backend.GLOO else inputs)
    if op in (Op.GATHER, Op.SEND):
        return Call(inputs=inputs)
    if op is Op.RECV:
        return Call(outputs=outputs or inputs)
    return Call(inputs, outputs)
