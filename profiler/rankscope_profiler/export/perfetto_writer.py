"""Perfetto's protobuf format.

The `perfetto` package encodes each distinct message once. An event is such a message with its
time and flow ids appended, which is many times faster than building one message per event.
"""

import functools
import itertools
import zlib
from typing import Any, BinaryIO

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    CounterDescriptor,
    Trace,
    TracePacket,
    TrackDescriptor,
    TrackEvent,
)

from rankscope.core.model.tables import Rows
from rankscope_profiler.export.model import OPEN, FlowRole, Look, Track, valid_text

_BLOCK = 4096
_BATCH_BYTES = 256 << 10  # a packet of compressed packets must stay under 512 KiB
_SEQUENCE = 1  # without one, a packet is dropped in silence
_VARINT, _FIXED64, _MESSAGE = 0, 1, 2
_PADDED = 10  # bytes in a varint of the greatest length


@functools.lru_cache(maxsize=1024)
def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes(encoded) + bytes([number])


def _tag(message: Any, field: str, wire_type: int) -> bytes:
    return _varint(message.DESCRIPTOR.fields_by_name[field].number << 3 | wire_type)


_PACKET = _tag(Trace, "packet", _MESSAGE)
_EVENT = _tag(TracePacket, "track_event", _MESSAGE)
_TIME = _tag(TracePacket, "timestamp", _VARINT)
_VALUE = _tag(TrackEvent, "counter_value", _VARINT)
_REAL_VALUE = _tag(TrackEvent, "double_counter_value", _FIXED64)
_FLOW = _tag(TrackEvent, "flow_ids", _FIXED64)
_BEGIN = TrackEvent(type=TrackEvent.TYPE_SLICE_BEGIN).SerializeToString()
_INSTANT = TrackEvent(type=TrackEvent.TYPE_INSTANT).SerializeToString()
_END = TrackEvent(type=TrackEvent.TYPE_SLICE_END).SerializeToString()
_COMMON = TracePacket(
    trusted_packet_sequence_id=_SEQUENCE, sequence_flags=TracePacket.SEQ_NEEDS_INCREMENTAL_STATE
).SerializeToString()


class PerfettoWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._batch = bytearray()
        self._last_uuid = self._process_uuid = 0
        self._name_ids: dict[str, int] = {}
        self._category_ids: dict[str, int] = {}
        first = TracePacket(
            trusted_packet_sequence_id=_SEQUENCE,
            sequence_flags=TracePacket.SEQ_INCREMENTAL_STATE_CLEARED,
            first_packet_on_sequence=True,
        )
        file.write(Trace(packet=[first]).SerializeToString())
        # Without this, and in viewers that predate it, the busiest process comes first.
        if hasattr(TrackDescriptor, "PROCESS_ORDERING_EXPLICIT"):
            ordering = TrackDescriptor.PROCESS_ORDERING_EXPLICIT
            self._add_packet(track_descriptor={"uuid": 0, "process_ordering": ordering})

    def begin_process(self, pid: int, name: str, label: str) -> None:
        labels = [valid_text(label)] if label else []
        process = {"pid": pid, "process_name": name, "process_labels": labels}
        self._process_uuid = self._describe_track(
            process=process, sibling_order_rank=pid, child_ordering=TrackDescriptor.EXPLICIT
        )

    def add_track(self, track: Track) -> None:
        slices = track.slices
        used, looks = np.unique(slices["look"], return_inverse=True)
        events = self._events(track.name, [track.looks[look] for look in used.tolist()])
        heads = np.array([_head(event, 0) for event in events], object)
        is_instant = slices["end"] == slices["start"]
        ends = slices["end"][(slices["end"] != OPEN) & ~is_instant]
        # At one moment, what ends must come before what begins.
        times = np.concatenate([ends, slices["start"]])
        which = np.concatenate([np.full(len(ends), len(events) - 1), 2 * looks + is_instant])
        roles = np.concatenate([np.zeros(len(ends), np.uint8), slices["role"]])
        order = np.argsort(times, kind="stable")
        for first in range(0, len(order), _BLOCK):
            block = order[first : first + _BLOCK]
            pieces, chosen = heads[which[block]].tolist(), which[block].tolist()
            linked = np.flatnonzero(roles[block])
            flows = _flow_fields(slices[block[linked] - len(ends)])
            for at, flow in zip(linked.tolist(), flows, strict=True):
                pieces[at] = _head(events[chosen[at]], len(flow)) + flow
            self._add_events(pieces, _fields(_TIME, times[block]))

    def add_counter(self, name: str, series: str, times: Rows, values: Rows) -> None:
        is_real = values.dtype.kind == "f"
        unit = {
            "unit": CounterDescriptor.UNIT_UNSPECIFIED
            if is_real
            else CounterDescriptor.UNIT_SIZE_BYTES
        }
        uuid = self._describe_child(f"{name} {series}", counter=unit)
        event = TrackEvent(type=TrackEvent.TYPE_COUNTER, track_uuid=uuid).SerializeToString()
        encoded = _real_fields(values) if is_real else _fields(_VALUE, values)
        head = _head(event, encoded.shape[1])
        for first in range(0, len(times), _BLOCK):
            block = slice(first, first + _BLOCK)
            tails = np.hstack([encoded[block], _fields(_TIME, times[block])])
            self._add_events([head] * len(tails), tails)

    def finish(self) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._batch:
            packet = TracePacket(compressed_packets=zlib.compress(self._batch, 1))
            self._file.write(Trace(packet=[packet]).SerializeToString())
            self._batch.clear()

    def _events(self, track_name: str, looks: list[Look]) -> list[bytes]:
        """On a new track: a beginning and an instant for each look, and last the one ending."""
        on_track = TrackEvent(track_uuid=self._describe_child(track_name)).SerializeToString()
        bodies = [self._encode(look) + on_track for look in looks]
        return [kind + body for body in bodies for kind in (_BEGIN, _INSTANT)] + [_END + on_track]

    def _describe_child(self, name: str, **more: Any) -> int:
        place = {"parent_uuid": self._process_uuid, "sibling_order_rank": self._last_uuid}
        return self._describe_track(name=valid_text(name), **place, **more)

    def _describe_track(self, **descriptor: Any) -> int:
        self._last_uuid += 1
        self._add_packet(track_descriptor={"uuid": self._last_uuid, **descriptor})
        return self._last_uuid

    def _encode(self, look: Look) -> bytes:
        name = self._intern(self._name_ids, "event_names", look.name)
        category = self._intern(self._category_ids, "event_categories", look.category)
        return b"".join([_named(name, category), *map(_annotation, look.details)])

    def _intern(self, ids: dict[str, int], kind: str, text: str) -> int:
        if text not in ids:
            ids[text] = len(ids) + 1
            self._add_packet(interned_data={kind: [{"iid": ids[text], "name": valid_text(text)}]})
        return ids[text]

    def _add_packet(self, **fields: Any) -> None:
        packet = TracePacket(trusted_packet_sequence_id=_SEQUENCE, **fields)
        self._add(Trace(packet=[packet]).SerializeToString())

    def _add_events(self, heads: list[bytes], tails: Rows) -> None:
        pieces = [b""] * (2 * len(heads))
        pieces[::2], pieces[1::2] = heads, tails.view(f"V{tails.shape[1]}").ravel().tolist()
        self._add(b"".join(pieces))

    def _add(self, packets: bytes) -> None:
        self._batch += packets
        if len(self._batch) >= _BATCH_BYTES:
            self._flush()


# Messages merge when they are joined, and most looks differ from others in one detail only.
@functools.lru_cache(maxsize=1024)
def _named(name: int, category: int) -> bytes:
    return bytes(TrackEvent(name_iid=name, category_iids=[category]).SerializeToString())


@functools.lru_cache(maxsize=1 << 14)
def _annotation(detail: tuple[str, str | int]) -> bytes:
    key, value = detail
    typed = {"string_value": valid_text(value)} if isinstance(value, str) else {"int_value": value}
    return bytes(TrackEvent(debug_annotations=[{"name": key, **typed}]).SerializeToString())


@functools.lru_cache(maxsize=1024)
def _head(event: bytes, more: int) -> bytes:
    """A packet that lacks only the last `more` bytes of its event, and then its time."""
    body: bytes = _COMMON + _EVENT + _varint(len(event) + more) + event
    return _PACKET + _varint(len(body) + more + len(_TIME) + _PADDED) + body


def _flow_fields(slices: Rows) -> list[bytes]:
    """A source names each of its branches, and any other slice the one that it lies on."""
    is_source = slices["role"] == FlowRole.SOURCE
    counts = np.where(is_source, slices["branch"], 1)
    stops = np.cumsum(counts)
    fields = np.empty(counts.sum(), [("tag", f"S{len(_FLOW)}"), ("id", "<u8")])
    first_ids = slices["flow"] + np.where(is_source, 0, slices["branch"])
    fields["tag"] = _FLOW
    fields["id"] = np.repeat(first_ids - (stops - counts), counts) + np.arange(len(fields))
    whole, borders = fields.tobytes(), [0, *(stops * fields.itemsize).tolist()]
    return [whole[first:stop] for first, stop in itertools.pairwise(borders)]


def _real_fields(values: Rows) -> Rows:
    fields = np.empty(len(values), [("tag", f"S{len(_REAL_VALUE)}"), ("value", "<f8")])
    fields["tag"], fields["value"] = _REAL_VALUE, values
    return fields.view(np.uint8).reshape(len(values), -1)


def _fields(tag: bytes, numbers: Rows) -> Rows:
    """A row of bytes for each number. The padding, which protobuf allows, compresses to nothing."""
    shifts = np.arange(_PADDED, dtype=np.uint64) * np.uint64(7)
    fields = np.empty((len(numbers), len(tag) + _PADDED), np.uint8)
    fields[:, : len(tag)] = np.frombuffer(tag, np.uint8)
    fields[:, len(tag) :] = (numbers.astype(np.uint64)[:, None] >> shifts).astype(np.uint8) | 0x80
    fields[:, -1] &= 0x7F
    return fields
