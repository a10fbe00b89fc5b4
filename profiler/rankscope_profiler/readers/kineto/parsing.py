"""Runs the native parser over one file."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankscope._native import kineto
from rankscope.core.errors import InputError
from rankscope.core.inputs.content import decoded_pieces
from rankscope.core.inputs.inflating import DamagedContentError
from rankscope.core.inputs.reading import InputFile
from rankscope.core.model.tables import DeviceKind, SpanKind
from rankscope.core.text import counted


def _layout(wide: str, narrow: str) -> np.dtype[Any]:
    columns = [(name, "i8") for name in wide.split()] + [(name, "i4") for name in narrow.split()]
    return np.dtype(columns)


# As in native/parsers/kineto/trace_rows.h.
HOST_ROW = _layout("start end number", "label thread context arguments")
DEVICE_ROW = _layout("start end correlation bytes stream number", "label device graph arguments")
MEMORY_ROW = _layout("time change allocated reserved", "device_type device")
CONTEXT_ROW = _layout("", "parent label used")
STILL_OPEN = np.iinfo(np.int64).max

DEVICE_KINDS = {
    **dict.fromkeys(("kernel", "Kernel", "CUDA functions"), DeviceKind.KERNEL),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), DeviceKind.COPY),
    **dict.fromkeys(("gpu_memset", "Memset"), DeviceKind.MEMSET),
    "cuda_sync": DeviceKind.SYNC,
    "gpu_user_annotation": DeviceKind.ANNOTATION,
}
HOST_KINDS = {
    **dict.fromkeys(("cpu_op", "Operator", "CPU functions"), SpanKind.OPERATOR),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), SpanKind.RUNTIME),
    **dict.fromkeys(("xpu_runtime", "xpu_driver", "mtia_runtime"), SpanKind.RUNTIME),
    **dict.fromkeys(("privateuse1_runtime", "privateuse1_driver"), SpanKind.RUNTIME),
    "user_annotation": SpanKind.USER,
    "python_function": SpanKind.PYTHON,
}
VERSION_KEYS = ("cupti_version", "cuda_runtime_version", "hip_runtime_version")
_METADATA_KEYS = ["baseTimeNanoseconds", "distributedInfo", "host_name", *VERSION_KEYS]


@dataclass
class ParsedTrace:
    file: InputFile
    parser: kineto.TraceParser
    labels: list[tuple[str, str]]
    """Category and name."""
    metadata: dict[str, Any]
    caveats: list[str]


def parse(file: InputFile, advance: Callable[[int], None]) -> ParsedTrace:
    parser = kineto.TraceParser(list(DEVICE_KINDS), _METADATA_KEYS)
    damage = []
    try:
        try:
            for piece in _read_ahead(map(str.encode, decoded_pieces(file.pieces(advance)))):
                parser.feed(piece)
        except DamagedContentError as error:
            damage.append(f"has {error.cause}")
        parser.finish()
    except ValueError as error:
        raise InputError(file.name, f"holds {error}, which is over the limit") from error
    except MemoryError as error:
        raise InputError(file.name, "does not fit into memory") from error
    labels = [split_pair(label) for label in parser.labels()]
    if not any(category in HOST_KINDS or category in DEVICE_KINDS for category, _ in labels):
        raise InputError(file.name, _why_empty(parser, labels))
    metadata = {key: json_value(text) for key, text in parser.metadata().items()}
    return ParsedTrace(file, parser, labels, metadata, damage + _describe(parser.damage))


def _read_ahead(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Inflates the next piece on another core while this one is parsed."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, pieces, None)
        while (piece := coming.result()) is not None:
            coming = pool.submit(next, pieces, None)
            yield piece


def as_text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def split_pair(raw: bytes) -> tuple[str, str]:
    first, _, second = as_text(raw).partition("\0")
    return first, second


def json_value(raw: bytes) -> Any:
    try:
        return json.loads(as_text(raw), strict=False)
    except (ValueError, RecursionError):
        return None


def _why_empty(parser: kineto.TraceParser, labels: list[tuple[str, str]]) -> str:
    if parser.damage.cut_short and len(labels) == 1:
        return "the trace is cut short before its first event"
    if parser.has_events and all(category in ("", "Trace", "overhead") for category, _ in labels):
        return "the trace has no events; the profiler's schedule may not have reached `active`"
    return "a trace, but not one of torch.profiler: it has no operators and no kernels"


def _describe(damage: kineto.Damage) -> list[str]:
    outcomes = [
        f"{verb} {counted(count, noun)}"
        for verb, count, noun in (
            ("repaired", damage.repaired_events, "event"),
            ("skipped", damage.skipped_events, "event"),
            ("skipped", damage.skipped_metadata, "metadata value"),
        )
        if count
    ]
    texts = []
    if outcomes:
        texts.append(f"is not valid, first at byte {damage.first_offset:,}: {', '.join(outcomes)}")
    if damage.cut_short:
        texts.append("is cut short; torch writes GPU events last, so they are the first to be lost")
    if damage.trailing_text:
        texts.append("goes on after the end of the trace; skipped the rest")
    return texts
