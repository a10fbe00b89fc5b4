"""One file of the Flight Recorder, parsed but not yet related to the others."""

import enum
import json
import pickle
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rankscope._native import pickles
from rankscope.core.errors import InputError
from rankscope.core.inputs.content import decoded
from rankscope.core.inputs.file_names import MOST_RANKS
from rankscope.core.inputs.reading import InputFile
from rankscope.core.inputs.unpickling import is_pickle, read_whole
from rankscope.core.model.tables import UNKNOWN, Rows

_FREE_JSON_VALUES = 2_000_000
_MOST_JSON_VALUES_PER_BYTE = 8

ENTRY = np.dtype(
    [
        *((name, "i8") for name in ("record_id", "created", "collective_seq", "p2p_seq")),
        *((name, "i4") for name in ("group", "signature", "stack", "thread")),
        ("state", "u1"),
        *((name, "?") for name in ("retired", "start_timed", "is_p2p")),
    ],
    align=True,
)
"""Mirrors FlightEntry in native/parsers/pickle/flight_dump.h."""


class EntryState(enum.IntEnum):
    UNKNOWN = 0
    SCHEDULED = 1
    STARTED = 2
    COMPLETED = 3


class LocalGroup(NamedTuple):
    """A group as the entries of one dump name it."""

    pg_id: int
    """Counts the groups of this process, so other ranks may know the group by another."""
    name: str
    """Empty before format 1.5."""
    description: str

    @property
    def is_default(self) -> bool:
        return self.name == "0" or self.description == "default_pg" or self[:2] == (0, "")


class Config(NamedTuple):
    description: str
    members: tuple[int, ...]


class Status(NamedTuple):
    """The number of a group's last work, which may be a send's as well as a collective's."""

    enqueued: int
    started: int
    completed: int


@dataclass(eq=False)
class Dump:
    name: str
    entries: Rows
    groups: list[LocalGroup]
    signatures: list[bytes]
    stacks: list[bytes]
    thread_names: list[str]
    configs: dict[str, Config]
    """By the group's name; before format 1.5, by its pg_id."""
    statuses: dict[int, Status] | None
    """By pg_id. None before format 2.2."""
    timeout_ns: int
    versions: dict[str, str]
    rank: int = UNKNOWN
    series: str = ""
    """The file's name without its rank."""

    @property
    def last_time(self) -> int:
        return int(self.entries["created"][-1]) if len(self.entries) else UNKNOWN

    @property
    def is_contiguous(self) -> bool:
        """A dump of only the unfinished entries is not."""
        ids = self.entries["record_id"]
        return len(ids) > 0 and int(ids[-1]) - int(ids[0]) + 1 == len(ids)

    @property
    def is_complete(self) -> bool:
        """It holds everything that the rank ever recorded."""
        return self.is_contiguous and int(self.entries["record_id"][0]) == 0


def fields_of(record: bytes) -> list[str]:
    return record.decode(errors="replace").split("\0")[:-1]


def whole_number(text: str) -> int:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else UNKNOWN


class DumpParser:
    """Any number of threads may call `parse`. Dumps share the records that they have in common."""

    def __init__(self) -> None:
        self._records: dict[bytes, bytes] = {}
        self._configs: dict[bytes, tuple[str, Config]] = {}

    def parse(self, file: InputFile) -> Dump:
        content = read_whole(file)
        try:
            parsed = pickles.parse_flight_dump(
                content if is_pickle(content) else _repickled(content, file)
            )
        except pickles.Refused as error:
            raise InputError(file.name, str(error)) from error
        statuses = {pg_id: Status(*numbers) for pg_id, *numbers in parsed.statuses}
        versions = zip(("flight_recorder", "nccl"), fields_of(parsed.versions), strict=True)
        return Dump(
            name=file.name,
            entries=np.frombuffer(parsed.entries, ENTRY),
            groups=[
                LocalGroup(whole_number(pg_id), name, description)
                for pg_id, name, description in map(fields_of, parsed.groups)
            ],
            signatures=self._shared(parsed.signatures),
            stacks=self._shared(parsed.stacks),
            thread_names=[fields_of(record)[1] for record in parsed.threads],
            configs=dict(self._config(record, file.name) for record in parsed.configs),
            statuses=statuses if parsed.has_statuses else None,
            timeout_ns=parsed.longest_timeout_ms * 1_000_000,
            versions={what: version for what, version in versions if version},
        )

    def _shared(self, records: list[bytes]) -> list[bytes]:
        return list(map(self._records.setdefault, records, records))

    def _config(self, record: bytes, file_name: str) -> tuple[str, Config]:
        if record not in self._configs:
            name, description, ranks = fields_of(record)
            members = tuple(dict.fromkeys(map(whole_number, re.findall("[0-9]+", ranks))))
            if not all(0 <= member < MOST_RANKS for member in members):
                raise InputError(file_name, f"names a rank past the limit of {MOST_RANKS:,}")
            self._configs.setdefault(record, (name, Config(description, members)))
        return self._configs[record]


def _repickled(content: bytes, file: InputFile) -> bytes:
    """The JSON form holds the same data, so one native reader serves both."""
    name = file.name
    # Each value becomes an object of up to 100 bytes, however well the file packed it.
    values = sum(map(content.count, b",[{"))
    if values > max(_FREE_JSON_VALUES, file.path.stat().st_size * _MOST_JSON_VALUES_PER_BYTE):
        raise InputError(name, f"its JSON expands to {values:,} values; gunzip it first")
    try:
        # Tools such as jq turn large integers into floats.
        return pickle.dumps(json.loads(decoded(content), parse_float=lambda text: int(float(text))))
    except RecursionError:
        raise InputError(name, "its JSON is nested too deeply") from None
    except (ValueError, OverflowError) as error:
        raise InputError(name, f"its JSON is damaged or cut short: {error}") from error
