"""A `Run` is everything known about one job, whichever files it came from."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from rankscope.core.model import tables
from rankscope.core.model.collectives import Call, Group, Progress
from rankscope.core.model.frames import Stack
from rankscope.core.model.interning import Interner
from rankscope.core.model.lookalikes import Lookalikes
from rankscope.core.model.notes import Note, RawNote
from rankscope.core.model.outline import Outline
from rankscope.core.model.process import Capability, Ending, Fate, Process, Quote, ThreadState
from rankscope.core.model.saved_times import SavedTimes
from rankscope.core.model.table_cache import TableCache
from rankscope.core.model.tables import Rows, Table
from rankscope.core.model.unseen_ranks import first_unseen, named_members

T = TypeVar("T")
NoteT = TypeVar("NoteT", bound=Note)
TableLoader = Callable[[Table], Rows]

MOST_RANKS_READ_WHOLE = 64

_AT_A_STANDSTILL_NS = 30 * 10**9


@dataclass(frozen=True)
class Gap:
    """Data that is missing. Gaps with the same text become one finding."""

    text: str
    rank: int | None = None
    advice: str = ""
    attempt: int | None = None
    """If the gap is another attempt in the input, its number."""
    has_crashed: bool = False


class Facts:
    """Objects that a reader hands to the analyzers of its own package, found by their type."""

    def __init__(self) -> None:
        self._facts: list[object] = []

    def add(self, fact: object) -> None:
        self._facts.append(fact)

    def of(self, kind: type[T]) -> list[T]:
        return [fact for fact in self._facts if isinstance(fact, kind)]


def typed_notes(raw_notes: list[RawNote], kind: type[NoteT]) -> list[NoteT]:
    """Oldest first. A note whose fields do not have the declared types is damaged: left out."""
    notes = []
    for raw in raw_notes:
        if raw.kind == kind.KIND:
            import msgspec  # logs have no notes, and need not pay for it

            fields = {**raw.data, "time": int(raw.time), "step": raw.step}
            with contextlib.suppress(msgspec.ValidationError):
                notes.append(msgspec.convert(fields, kind))
    return notes


class Rank:
    def __init__(self, number: int, cache: TableCache, saved_times: SavedTimes) -> None:
        self.number = number
        self.process = Process()
        self.capabilities = Capability.NONE
        self.ending = Ending()
        self.progress: dict[int, Progress] = {}
        """By index in `Run.groups`. A group is absent if the input does not tell."""
        self.threads: list[ThreadState] = []
        self.thread_names: dict[int, str] = {}
        self.notes: list[RawNote] = []
        self.quotes: list[Quote] = []
        """The log lines that say where the rank waited."""
        self.facts = Facts()
        self._loaders: dict[str, TableLoader] = {}
        self._held: dict[str, Rows] = {}
        self._cache = cache
        self._saved_times = saved_times
        self._outline: Outline | None = None

    def provide(self, name: str, rows: Rows | TableLoader) -> None:
        """Sets a table, or the function that decodes it on first use."""
        self._held.pop(name, None)
        self._cache.drop((self.number, name))
        self._loaders[name] = rows if callable(rows) else lambda _: rows
        if not callable(rows):
            self._held[name] = rows
        if name == tables.COLLECTIVES.name:
            self._outline = None
            self._saved_times.forget(self.number)

    def notes_of(self, kind: type[NoteT]) -> list[NoteT]:
        return typed_notes(self.notes, kind)

    def has(self, table: Table) -> bool:
        return table.name in self._loaders

    def table(self, table: Table, *, keep: bool = True) -> Rows:
        """No rows if the input lacks it. `keep=False` bounds the memory of a pass over ranks."""
        if table.name in self._held:
            return self._held[table.name]
        if not self.has(table):
            return table.rows()
        rows = self._cache.get((self.number, table.name))
        if rows is None:
            rows = self._decode(table)
            if keep and table is tables.STEPS:  # small, and needed in every pass
                self._held[table.name] = rows
            elif keep:
                self._cache.put((self.number, table.name), rows)
        return rows

    def _decode(self, table: Table) -> Rows:
        load = self._loaders[table.name]
        if table is not tables.COLLECTIVES:
            return load(table)
        if self._outline is None:
            rows = load(table)
            self._outline = Outline(rows)
            if self._is_making_calls(rows):
                with contextlib.suppress(OSError):  # the outline will tell if any are then lost
                    self._saved_times.save(self.number, rows)
            return rows
        if self.number in self._saved_times:
            return self._saved_times.fill_in(self.number, self._outline.without_times())
        return self._outline.restored(load(table))

    def _is_making_calls(self, rows: Rows) -> bool:
        may_live = self.ending.fate in (Fate.RUNNING, Fate.UNKNOWN, Fate.DETACHED)
        if not (may_live and len(rows) and Capability.HEARTBEAT in self.capabilities):
            return False
        return self.process.last_seen - int(rows["issued"][-1]) < _AT_A_STANDSTILL_NS

    @property
    def collectives(self) -> Rows:
        """A large run must decode them again. A pass over all ranks should ask the `outline`."""
        return self.table(tables.COLLECTIVES)

    @property
    def outline(self) -> Outline:
        if self._outline is None:
            rows = self.collectives  # decoding them makes it
            self._outline = Outline(rows) if self._outline is None else self._outline
        return self._outline

    def collective(self, index: int) -> Any:
        """One row of `collectives`."""
        row = self.outline.kept_row(index)
        return self.collectives[index] if row is None else row

    @property
    def spans(self) -> Rows:
        return self.table(tables.SPANS)

    @property
    def operators(self) -> Rows:
        return self.table(tables.OPERATORS)

    @property
    def steps(self) -> Rows:
        return self.table(tables.STEPS)

    @property
    def samples(self) -> Rows:
        return self.table(tables.SAMPLES)

    @property
    def device_events(self) -> Rows:
        return self.table(tables.DEVICE_EVENTS)

    @property
    def memory(self) -> Rows:
        return self.table(tables.MEMORY)

    @property
    def clock_domain(self) -> object:
        """Equal for ranks that are known to read the same clock."""
        return self.process.clock or self.number

    @property
    def main_thread(self) -> ThreadState | None:
        threads = [thread for thread in self.threads if thread.worker_pid is None]
        return next((thread for thread in threads if thread.is_main), None)


class Run:
    """What `rankscope.load` returns. Only `ranks`' keys and `world_size` are public."""

    def __init__(self) -> None:
        self.ranks: dict[int, Rank] = {}
        """The ranks of which there is any evidence, by global rank."""
        self.world_size: int | None = None
        self.strings = Interner("")
        self.stacks: Interner[Stack] = Interner(())
        self.calls = Interner(Call())
        self.groups = Interner(Group("unknown", (), comparable_from=None))
        self.gaps: list[Gap] = []
        self.formats: list[str] = []
        """The names of the readers that contributed."""
        self.hang_after_ns: int | None = None
        """How long a wait must last to be a hang, if the recording set that."""
        self.unplaced_endings: list[Ending] = []
        """Failures in a log that names no rank for them."""
        self.lookalikes = Lookalikes()
        self.facts = Facts()
        self._computed: dict[object, Any] = {}
        self._cache = TableCache()
        self._saved_times = SavedTimes()

    def once(self, compute: Callable[["Run"], T]) -> T:
        """`compute(run)`, kept for all later callers. Only for a run that is fully read."""
        if compute not in self._computed:
            self._computed[compute] = compute(self)
        computed: T = self._computed[compute]
        return computed

    def rank(self, number: int) -> Rank:
        """The rank of that number, added if it is new."""
        if number not in self.ranks:
            self.ranks[number] = Rank(number, self._cache, self._saved_times)
        return self.ranks[number]

    def __iter__(self) -> Iterator[Rank]:
        return (self.ranks[number] for number in sorted(self.ranks))

    def __repr__(self) -> str:
        return f"<Run of {len(self.ranks)} ranks from {', '.join(self.formats)}>"

    @property
    def is_large(self) -> bool:
        """Then a quick look at every rank decides whether all of their tables must be read."""
        return len(self.ranks) > MOST_RANKS_READ_WHOLE

    @property
    def missing_ranks(self) -> list[int]:
        """Of a huge job with few records, only the first ones."""
        return first_unseen(range(self.world_size or 0), self.ranks)

    @property
    def world(self) -> tuple[int, ...]:
        """The ranks that were seen, and the `missing_ranks`."""
        return named_members(range(self.world_size or 0), self.ranks)

    def leave_out(self, name: str, reason: str) -> None:
        """Says that a file was given and not used."""
        self.gaps.append(Gap(f"left out {name}: {reason}"))
