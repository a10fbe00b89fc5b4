"""What hosts put into the store. Whoever reaches the store can write there, so all is checked."""

import zlib
from typing import Annotated, TypeVar

import msgspec

from rankscope.core.inputs.file_names import MOST_RANKS
from rankscope_flight_recorder.witnesses.places import Place

T = TypeVar("T")
RankNumber = Annotated[int, msgspec.Meta(ge=0, le=MOST_RANKS)]

HOSTS_KEY = "hosts"
"""Each watcher appends its name."""
NAME_LENGTH = 12
_MOST_UNPACKED_BYTES = 64 << 20


class RankDigest(msgspec.Struct, array_like=True):
    rank: RankNumber
    idle_s: float = 0.0
    waited_s: float | None = None
    """For other ranks or for its device. None if it is not known to wait."""
    has_ended: bool = False
    has_failed: bool = False
    waiting_share: float | None = None
    """Of its newest steps. It is measured only for `--on-finding` and `--metrics`."""
    place: Place | None = None
    """Only while it stands still, or the leader has announced trouble."""


class CallSum(msgspec.Struct, array_like=True):
    """What these ranks' collectives in a group sum up to, as far as `seq`."""

    group: int
    seq: int
    coverage: int
    total: int
    ranks: list[RankNumber]


class HostDigest(msgspec.Struct, array_like=True):
    attempt: str | None
    """The id that rank 0 published, once the host has read it."""
    ranks: list[RankDigest]
    sums: list[CallSum]
    dumps: list[str]
    """The names of its files in the output folder."""
    beat: int = 0
    answered: int = 0
    """The last request for which its excerpts are in the store."""
    left_behind: list[RankNumber] = []
    """Ranks that have ended, and whose excerpts stay in the store."""


class Evidence(msgspec.Struct, array_like=True):
    is_alive: bool | None
    excerpt: bytes


def digest_key(watcher: str) -> str:
    return f"digest/{watcher}"


def evidence_key(rank: int) -> str:
    return f"evidence/{rank}"


def pack(message: HostDigest | Evidence) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(message), 1)


def unpack(data: bytes, kind: type[T]) -> T | None:
    try:
        unpacked = zlib.decompressobj().decompress(data, _MOST_UNPACKED_BYTES)
        return msgspec.msgpack.decode(unpacked, type=kind)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
