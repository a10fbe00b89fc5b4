"""Finds where this torch keeps an operator's arguments and a tensor's fields.

They move between versions, so each is found by planting a value and looking for it, with reads
that cannot crash. The fields are those of `TorchLayout` in native/values/operand.h.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable
from typing import Any

import torch

from rankscope._native import values
from rankscope.core.capture.source import Unavailable

_CALL_WORDS, _TENSOR_WORDS, _STORAGE_WORDS = 64, 24, 8
_TYPE_IN_BODY, _DEVICE_IN_BODY, _FLAGS_IN_BODY = 104, 106, 109
_BACKEND_KEY_BITS = 0xFFFF
_HARMLESS_KEYS = ("Conjugate", "Negative", "AutocastCUDA", "AutocastXPU", "AutocastPrivateUse1")

_WITHOUT_NAN = ("float4_e2m1fn_x2",)
# The bytes of one float, and the bits, less the sign, of its infinity and of its lowest NaN.
_FLOATS = {
    "float8_e4m3fn": (1, 0x7F, 0x7F),
    "float8_e5m2": (1, 0x7C, 0x7D),
    "float16": (2, 0x7C00, 0x7C01),
    "complex32": (2, 0x7C00, 0x7C01),
    "bfloat16": (2, 0x7F80, 0x7F81),
    "float32": (4, 0xFF << 23, (0xFF << 23) + 1),
    "complex64": (4, 0xFF << 23, (0xFF << 23) + 1),
    "float64": (8, 0x7FF << 52, (0x7FF << 52) + 1),
    "complex128": (8, 0x7FF << 52, (0x7FF << 52) + 1),
}

Boxed = tuple[int, int]
"""The payload and the tag of a c10::IValue."""


@functools.cache
def learn_layout() -> None:
    if not values.can_peek():
        raise Unavailable("this sandbox lets a process read neither /proc/self/mem nor its memory")
    _in_plain_mode(_learn)


@functools.cache
def learn_scalar_layout() -> None:
    """The fields of `ScalarLayout`."""
    learn_layout()
    _in_plain_mode(_learn_scalars)


def _in_plain_mode(learn: Callable[[], None]) -> None:
    # The job may have set any default device or mode before it began to record.
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch.inference_mode(False),
    ):
        values.unobserved(learn)


def _learn() -> None:
    whole = torch.zeros(977, dtype=torch.float32, device="cpu")
    view = whole.as_strided((3, 5), (41, 2), 7)
    storage = whole.untyped_storage()
    keys = _bits_of(torch._C._dispatch_keys(view))
    tensor_words = _words(view._cdata, _TENSOR_WORDS)
    storage_words = _words(storage._cdata, _STORAGE_WORDS)
    body = _offset(tensor_words, "shape", {0: 2, 1: 3, 2: 5, 6: 41, 7: 2, 11: 7, 12: 15})
    inputs, outputs, list_items, *tags = _learn_calls(view, view.clone())
    values.set_layout(
        inputs,
        outputs,
        _offset(tensor_words, "storage", {0: storage._cdata}),
        body,
        _offset(tensor_words, "dispatch keys", {0: keys}),
        _offset(storage_words, "data pointer", {0: whole.data_ptr()}),
        _offset(storage_words, "storage size", {0: storage.nbytes()}),
        list_items,
        *tags,
        keys | _harmless_keys(),
        _field(torch.empty(0, device="meta"), body + _DEVICE_IN_BODY, "b"),
    )
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        _add_type(dtype, body)
    found = values.extent(view._cdata)
    if not found or found[3:] != (
        view.data_ptr(),
        view.data_ptr() + 364,
        4,
        ((5, 8), (3, 164)),
        None,
    ):
        raise _unknown("element type and device")


def _learn_scalars() -> None:
    tensor = torch.zeros(2, dtype=torch.float32, device="cpu")

    def arguments_of(call: Callable[[], Any], count: int, inspect: Any = len) -> list[Boxed]:
        return _watch(call, lambda boxed: boxed[0][0] == tensor._cdata and inspect(boxed), count)[2]

    _, integer, boolean = arguments_of(lambda: torch.argmax(tensor, 0, True), 3)
    *_, generator = arguments_of(lambda: tensor.normal_(generator=torch.Generator()), 4)
    texts: list[int] = []

    def find_text(boxed: list[Boxed]) -> bool:
        words = enumerate(_words(boxed[1][0], 4))
        texts.extend(8 * at for at, word in words if values.peek(word, 5) == b"tanh\0")
        return True

    gelu = functools.partial(torch.nn.functional.gelu, tensor, approximate="tanh")
    _, string = arguments_of(gelu, 2, find_text)
    # Among the flags that follow its device, one tells a wrapped number from a tensor like it.
    like = torch.zeros((), dtype=torch.float64, device="cpu")
    flags_at = _offset(_words(tensor._cdata, _TENSOR_WORDS), "shape", {0: 1, 1: 2, 6: 1, 12: 2})
    flags_at += _FLAGS_IN_BODY
    bits: list[int] = []

    def find_flag(boxed: list[Boxed]) -> bool:
        wrapped = int.from_bytes(values.peek(boxed[1][0] + flags_at, 2), "little")
        extra = wrapped & ~_field(like, flags_at, "H")
        bits.extend(bit for bit in range(16) if extra >> bit & 1)
        return True

    arguments_of(lambda: torch.mul(tensor, 2.5), 2, find_flag)
    byte, bit = divmod(_only(bits, "numbers"), 8)
    tags = integer[1], boolean[1], string[1], generator[1]
    values.set_scalar_layout(*tags, _only(texts, "strings"), flags_at + byte, bit)


def _add_type(dtype: Any, body: int) -> None:
    """An operator with one operand of a type that is left out would go unseen as a whole."""
    name = str(dtype).removeprefix("torch.")
    if name.startswith("q"):  # a quantized tensor counts as wrapped anyway
        return
    is_float = (dtype.is_floating_point or dtype.is_complex) and name not in _WITHOUT_NAN
    # As a view, because making some types warns that they are experimental.
    sample = torch.empty(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)
    patterns = _FLOATS.get(name, (dtype.itemsize if is_float else 0, 0, 0))
    values.add_type(_field(sample, body + _TYPE_IN_BODY, "H"), dtype.itemsize, *patterns)


def _learn_calls(one: Any, other: Any) -> tuple[int, ...]:
    inputs, outputs, (first, _, scalar) = _watch(
        lambda: torch.add(one, other, alpha=2.5),
        lambda found: [payload for payload, _ in found[:2]] == [one._cdata, other._cdata],
        3,
    )
    lists: list[int] = []

    def holds_the_list(found: list[Boxed]) -> bool:
        words = _words(found[0][0], 5)
        for at, (begin, end) in enumerate(itertools.pairwise(words)):
            if end - begin == 32 and _words(begin, 3)[::2] == (one._cdata, other._cdata):
                lists.append(8 * at)
                return True
        return False

    *again, (listed, _) = _watch(lambda: torch.cat([one, other]), holds_the_list, 2)
    if again != [inputs, outputs] or scalar[0] != struct.unpack("Q", struct.pack("d", 2.5))[0]:
        raise _unknown("arguments")
    return inputs, outputs, lists[0], first[1], scalar[1], listed[1]


def _watch(
    call: Callable[[], Any], are_arguments: Callable[[list[Boxed]], bool], count: int
) -> tuple[int, int, list[Boxed]]:
    """The offsets of a call's arguments and results in its RecordFunction, and the arguments."""
    arguments: list[tuple[int, list[Boxed]]] = []
    vectors: list[tuple[int, int]] = []
    results: list[Any] = []
    seen: list[int] = []

    def inspect(address: int) -> None:
        words = _words(address, _CALL_WORDS)
        pairs = [(8 * at, *pair) for at, pair in enumerate(itertools.pairwise(words))]
        if not seen:
            candidates = [(at, _boxed(start, size)) for at, start, size in pairs if size == count]
            arguments.extend(one for one in candidates if one[1] and are_arguments(one[1]))
        elif address == seen[0]:
            singles = [(at, _boxed(start, 1)) for at, start, end in pairs if end - start == 16]
            vectors.extend((at, found[0][0]) for at, found in singles if found)
        seen.append(address)

    values.probe(lambda: results.append(call()), inspect)
    inputs, found = _only(arguments, "arguments")
    return (
        inputs,
        _only([at for at, held in vectors if held == results[0]._cdata], "results"),
        found,
    )


def _harmless_keys() -> int:
    bits = _BACKEND_KEY_BITS
    for name in _HARMLESS_KEYS:
        if key := torch._C._parse_dispatch_key(name):
            bits |= _bits_of(torch._C.DispatchKeySet(key))
    return bits


def _bits_of(keys: Any) -> int:
    if hasattr(keys, "raw_repr"):
        return int(keys.raw_repr())
    # torch 2.4 does not tell. pybind11 keeps the C++ object's address just after Python's header.
    return _words(_words(id(keys) + object.__basicsize__, 1)[0], 1)[0]


def _words(address: int, count: int) -> tuple[int, ...]:
    data = values.peek(address, 8 * count)
    return struct.unpack(f"{len(data) // 8}Q", data)


def _boxed(address: int, count: int) -> list[Boxed]:
    return list(struct.iter_unpack("QI4x", values.peek(address, 16 * count)))


def _field(tensor: Any, offset: int, code: str) -> int:
    value: int = struct.unpack(code, values.peek(tensor._cdata + offset, struct.calcsize(code)))[0]
    return value


def _offset(words: tuple[int, ...], what: str, planted: dict[int, int]) -> int:
    """The first match. A storage holds its pointer twice: as its data, then as what to free."""
    for start in range(len(words) - max(planted)):
        if all(words[start + at] == value for at, value in planted.items()):
            return 8 * start
    raise _unknown(what)


def _only(matches: Iterable[Any], what: str) -> Any:
    found = list(matches)
    if len(found) != 1:
        raise _unknown(what)
    return found[0]


def _unknown(what: str) -> Unavailable:
    return Unavailable(f"torch {torch.__version__} keeps a call's {what} in an unknown place")
