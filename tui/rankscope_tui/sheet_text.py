"""The cells of a sheet of collectives, as text."""

from collections.abc import Callable
from typing import Any

import numpy as np
from rich.text import Text

from rankscope.core.model.collectives import Op, State
from rankscope.core.model.frames import user_frame
from rankscope.core.model.run import Run
from rankscope.core.timing.matching import ABSENT
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.mismatch.signatures import ROOTED
from rankscope_flight_recorder.verdict.standing.activity import main_stack
from rankscope_tui.code import last_seen
from rankscope_tui.looks import BAD, MUTED, ROLES, joined, plain
from rankscope_tui.models.sheets import FINISHED, NO_RECORD, NOT_KEPT, Fold, Sheet
from rankscope_tui.side_by_side import Side

_STATES = {
    State.UNFINISHED: ("○", "unfinished", "yellow"),
    State.QUEUED: ("○", "never started", "yellow"),
    State.STARTED: ("○", "unfinished", "yellow"),
    State.FAILED: ("✗", "failed", "red"),
}
_LACKING = {
    ABSENT: ("∅ not issued", "red"),
    NOT_KEPT: ("· issued, not in the input", MUTED),
    FINISHED: ("· finished, not in the input", MUTED),
}
_FOLDS_SEARCHED = 32
_PLACES_END_AT = 52


def call_at(fold: Fold, position: int) -> Any:
    """None where there is none."""
    row = fold.rows[position]
    return fold.rank.collective(row) if fold.rank and row >= 0 else None


def fold_title(fold: Fold) -> Text:
    noun = "ranks" if fold.numbers[1:] else "rank"
    return Text(f"{noun} {fold.name} {fold.role}".rstrip(), ROLES.get(fold.role, "bold"))


def cell(run: Run, sheet: Sheet, fold: Fold, position: int, width: int) -> Text:
    call = call_at(fold, position)
    if call is None:
        if fold.rows[position] == NO_RECORD:
            return Text("" if sheet.group is None else "? no record", MUTED)
        if fold.rows[position] == ABSENT and sheet.is_in_flight:
            return Text("  not yet", MUTED)
        words, style = _LACKING[int(fold.rows[position])]
        # A rank that is held up in an earlier call is not to blame for those after it.
        is_held_up = sheet.marked is not None and fold.rows[sheet.marked] >= 0
        return Text(words, MUTED if is_held_up else style)
    sign, _, style = _STATES.get(call["state"], (" ", "", ""))
    if sheet.is_in_flight and call["state"] != State.FAILED and style:
        sign, style = "→", ""
    diverges = sheet.divergence is not None and position == sheet.marked
    text = plain(f"{sign} {wording.operation(call)}", BAD if diverges and fold.role else style)
    if sheet.group is None:
        group = run.groups[call["group"]]
        named = group.description if group.description not in ("", "undefined") else group.name
        text = Text.assemble(text, plain(f" #{call['seq']} {named}"))
    details = ["sizes vary" if fold.varies[position] else wording.payload(run, call)]
    if (reduce_op := run.calls[call["call"]].reduce_op.upper()) not in ("", "SUM"):
        details.insert(0, reduce_op)
    if call["op"] in ROOTED and call["peer"] >= 0:
        details.insert(0, f"root {call['peer']}")
    if frame := user_frame(run.stacks[call["stack"]]):
        place, used = f" {frame.file_name}:{frame.line}", len(" ".join([text.plain, *details, ""]))
        place = place if used + len(place) <= width else f":{frame.line}"
        details.append(place.rjust(min(width - 1, _PLACES_END_AT) - used))
    return Text.assemble(text, plain(f" {' '.join(details)}", "" if diverges else MUTED))


def side(run: Run, fold: Fold, position: int) -> Side:
    """A rank that never made the call shows where it is instead."""
    call, recorded_at = call_at(fold, position), last_seen(run, fold.numbers[0])
    if call is not None:
        state = _STATES.get(call["state"], ("", "", ""))[1]
        title = joined(fold_title(fold), f"{wording.operation(call)} {state}".rstrip())
        return Side(title, run.stacks[call["stack"]], recorded_at)
    if fold.rank and fold.rows[position] == ABSENT:
        stack = main_stack(fold.rank)
        who = joined(fold_title(fold), f"rank {fold.rank.number}" if fold.numbers[1:] else "")
        return Side(joined(who, "last seen at") if stack else fold_title(fold), stack, recorded_at)
    return Side(fold_title(fold), (), recorded_at)


def matching_positions(run: Run, sheet: Sheet, needle: str) -> list[int]:
    texts: dict[str, Callable[[int], str]] = {
        "op": lambda op: Op(op).label,
        "group": lambda group: run.groups[group].label,
        "call": lambda call: wording.tensors(run.calls[call].inputs),
        "stack": lambda stack: str(user_frame(run.stacks[stack]) or ""),
    }
    is_match = np.zeros(len(sheet.labels), bool)
    for fold in sheet.folds[:_FOLDS_SEARCHED]:
        if fold.rank is None or not len(present := np.flatnonzero(fold.rows >= 0)):
            continue
        calls = fold.rank.outline.without_times(fold.rows[present])
        for column, text_of in texts.items():
            values = np.unique(calls[column]).tolist()
            hits = [value for value in values if needle in text_of(value).lower()]
            is_match[present[np.isin(calls[column], hits)]] = True
    return [int(position) for position in np.flatnonzero(is_match)]
