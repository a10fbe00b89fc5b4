"""Collectives as a sheet: a row for each call, and a column for each set of equal ranks."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rankscope.core.model.collectives import OPEN_STATES, POINT_TO_POINT, Op, State
from rankscope.core.model.run import Rank, Run
from rankscope.core.model.tables import Rows
from rankscope.core.text import rank_ranges
from rankscope.core.timing.matching import ABSENT, LinedUp
from rankscope_flight_recorder.verdict.mismatch.divergence import Divergence
from rankscope_flight_recorder.verdict.mismatch.signatures import ROOTED, signature
from rankscope_tui.models.rank_rows import current_row

NOT_KEPT = -2
"""Beside ABSENT in `Fold.rows`: the rank got that far, but the input does not have the call."""
NO_RECORD = -3
FINISHED = -4
"""As NOT_KEPT, and the rank's counters say that the call ended."""

_CALLS_BEFORE = 200
_CALLS_AFTER = 50
_IS_UNFINISHED = np.isin(np.arange(256), (*OPEN_STATES, State.FAILED))
_HAS_PEER = np.isin(np.arange(256), (*ROOTED, *POINT_TO_POINT))


@dataclass
class Fold:
    """Ranks whose calls agree. Differences that the analyzers allow do not set a rank apart."""

    numbers: list[int]
    rank: Rank | None
    """The one whose calls are shown."""
    rows: Rows
    varies: Rows
    """Where the arguments of its ranks differ in a way that is allowed."""
    role: str = ""
    name: str = ""


@dataclass(frozen=True)
class Sheet:
    group: int | None
    """None for each rank's own order of calls, in all groups."""
    labels: Rows
    """Sequence numbers, or offsets from the call that each rank is at."""
    folds: list[Fold]
    """The blamed come first."""
    divergence: Divergence | None = None
    marked: int | None = None
    """The position of the divergence, or else of the first unfinished call."""
    fold_of: dict[int, int] = field(default_factory=dict)
    is_in_flight: bool = False
    """Unfinished calls are no fault: the job is moving, or was when it was stopped."""


def group_sheet(
    run: Run,
    lined: LinedUp,
    divergence: Divergence | None,
    roles: Mapping[int, str],
    is_in_flight: bool,
) -> Sheet:
    rows_of = {rank.number: rows for rank, rows in zip(lined.ranks, lined.rows, strict=True)}
    for number in {*run.groups[lined.group].members, *rows_of}:
        rows_of[number] = _with_reasons(run, lined, number, rows_of.get(number))
    unfinished = np.flatnonzero(_IS_UNFINISHED[lined.column("state")].any(0))
    absent = [int(np.argmax(rows == ABSENT)) for rows in rows_of.values() if rows[-1] == ABSENT]
    marked = min([*unfinished[:1].tolist(), *absent], default=None)
    # Rings drop their oldest calls at different moments, which must not set ranks apart.
    start = int((lined.rows != ABSENT).argmax(1).max())
    start = start if marked is None else min(start, marked)
    if divergence and (marked := lined.position_of(divergence.seq)) is not None:
        start = min(start, marked)
    is_in_flight = is_in_flight and not divergence
    if is_in_flight:  # ranks are read a moment apart, so they differ in their newest calls
        reached = min(int(np.flatnonzero(rows != ABSENT)[-1:].sum()) + 1 for rows in lined.rows)
        end = reached if marked is None else min(marked, reached)
    else:
        end = len(lined.seqs)
    folds = _fold(run, rows_of, slice(start, end), roles)
    return Sheet(lined.group, lined.seqs, folds, divergence, marked, _index(folds), is_in_flight)


def own_order_sheet(
    run: Run,
    divergence: Divergence | None,
    roles: Mapping[int, str],
    first: Sequence[int],
    is_in_flight: bool,
) -> Sheet:
    """It has sends and receives too, and shows the order in which a rank used its groups."""
    anchors = {rank.number: current_row(run, rank) for rank in run}
    anchors |= divergence.row_of if divergence else {}
    after = max(len(run.ranks[number].outline) - 1 - at for number, at in anchors.items())
    before = min(max(anchors.values()), _CALLS_BEFORE)
    offsets = np.arange(-before, min(after, _CALLS_AFTER) + 1)
    rows_of = {}
    for number, anchor in anchors.items():
        rows = anchor + offsets
        rows_of[number] = np.where(
            (rows >= 0) & (rows < len(run.ranks[number].outline)), rows, NO_RECORD
        )
    folds = _fold(run, rows_of, slice(None), roles)
    folds.sort(key=lambda fold: set(first).isdisjoint(fold.numbers) if first else 0)
    return Sheet(None, offsets, folds, divergence, before, _index(folds), is_in_flight)


def _index(folds: list[Fold]) -> dict[int, int]:
    return {number: at for at, fold in enumerate(folds) for number in fold.numbers}


def _with_reasons(run: Run, lined: LinedUp, number: int, rows: Rows | None) -> Rows:
    """ABSENT stays only where the rank is known never to have issued the call."""
    progress = run.ranks[number].progress.get(lined.group) if number in run.ranks else None
    rows = np.full(len(lined.seqs), ABSENT, np.int32) if rows is None else rows
    issued = max(lined.seqs[rows != ABSENT].max(initial=0), progress.issued if progress else 0)
    reasons = np.where(lined.seqs <= issued, NOT_KEPT, ABSENT if progress else NO_RECORD)
    if progress and progress.completed is not None:
        reasons[lined.seqs <= min(progress.completed, issued)] = FINISHED
    return np.where(rows == ABSENT, reasons.astype(np.int32), rows)


def _fold(
    run: Run, rows_of: Mapping[int, Rows], compared: slice, roles: Mapping[int, str]
) -> list[Fold]:
    fingerprint = _Fingerprints(run)
    folds: dict[tuple[str, bytes], Fold] = {}
    for number, rows in sorted(rows_of.items()):
        rank, role = run.ranks.get(number), roles.get(number, "")
        key = role, fingerprint.of(rank, rows[compared])
        fold = folds.setdefault(key, Fold([], rank, rows, np.zeros(len(rows), bool), role))
        fold.numbers.append(number)
        if rank and fold.rank and rank is not fold.rank:
            both = np.flatnonzero((rows >= 0) & (fold.rows >= 0))
            calls = rank.outline.column("call", rows[both])
            fold.varies[both[calls != fold.rank.outline.column("call", fold.rows[both])]] = True
            if (rows >= 0).sum() > (fold.rows >= 0).sum():
                fold.rank, fold.rows = rank, rows
    for fold in folds.values():
        fold.name = rank_ranges(fold.numbers)
    order = {"culprit": 0, "suspect": 1, "": 2}
    return sorted(folds.values(), key=lambda fold: (order[fold.role], -len(fold.numbers)))


class _Fingerprints:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._ids: dict[Hashable, int] = {}
        self._signature = functools.cache(lambda key: self._id(self._signature_of(key)))
        self._site = functools.cache(lambda stack: self._id(self._site_of(stack)))

    def of(self, rank: Rank | None, rows: Rows) -> bytes:
        digest = hashlib.blake2b(np.minimum(rows, 0).astype(np.int8).tobytes(), digest_size=16)
        if rank and (rows >= 0).any():
            calls = rank.outline.without_times(rows[rows >= 0])
            for column in (
                _mapped(calls["call"].astype(np.int64) << 8 | calls["op"], self._signature),
                _mapped(calls["stack"], self._site),
                np.where(_IS_UNFINISHED[calls["state"]], calls["state"], 0),
                np.where(_HAS_PEER[calls["op"]], calls["peer"], 0),
                calls["group"],
                calls["seq"],
            ):
                digest.update(column.tobytes())
        return digest.digest()

    def _id(self, value: Hashable) -> int:
        return self._ids.setdefault(value, len(self._ids))

    def _signature_of(self, key: int) -> Hashable:
        return signature(Op(key & 0xFF), self._run.calls[key >> 8])

    def _site_of(self, stack: int) -> Hashable:
        frames = self._run.stacks[stack]
        return tuple((frame.file_name, frame.line) for frame in frames if not frame.is_framework)


def _mapped(keys: Rows, convert: Callable[[int], int]) -> Rows:
    distinct, which = np.unique(keys, return_inverse=True)
    converted: Rows = np.array([convert(key) for key in distinct.tolist()], np.int32)[which]
    return converted
