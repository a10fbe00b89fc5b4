"""Common causes of a mismatch, which lie some way from the collective that shows it."""

from typing import NamedTuple

import numpy as np

from rankscope.core.model.collectives import Op
from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.timing.matching import ABSENT, line_up
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.control_flow import is_after_the_loop
from rankscope_flight_recorder.verdict.history import History
from rankscope_flight_recorder.verdict.mismatch.sides import Sides

_NOTED_WITHIN_NS = 10**8


class Story(NamedTuple):
    summary: str = ""
    """To be appended to the mismatch's own."""
    evidence: tuple[str, ...] = ()
    advice: str = ""
    stack: Stack = ()
    step: int | None = None


def story_behind(sides: Sides) -> Story:
    return (
        _error_being_handled(sides)
        or _earlier_slip(sides)
        or _ran_out_of_batches(sides)
        or _earlier_departure(sides)
        or Story()
    )


def _error_being_handled(sides: Sides) -> Story | None:
    """The call came from an `except` or a `finally`."""
    issued = sides.rows[sides.one]["issued"]
    for note in sides.run.ranks[sides.one].notes:
        if note.kind == "handling" and 0 <= note.time - issued < _NOTED_WITHIN_NS:
            stack = sides.run.stacks[note.data.get("stack", 0)]
            return Story(
                f", while handling {note.data.get('error')}",
                (f"That exception was raised at {user_frame(stack)}.",),
                "Fix the exception, and make no collective call on a path that only one rank "
                "takes.",
                stack,
            )
    return None


def _ran_out_of_batches(sides: Sides) -> Story | None:
    """One side went on to the code after the loop while the other began another step."""
    if not sides.parting:
        return None
    mine, theirs = sides.parting
    for leaver, stayer, frame, other in (
        (sides.one, sides.other, mine, theirs),
        (sides.other, sides.one, theirs, mine),
    ):
        rank, step = sides.run.ranks[leaver], int(sides.rows[leaver]["step"])
        is_training = any(one.function in ("backward", "forward") for one in sides.stacks[stayer])
        if step <= 0 or step != sides.rows[stayer]["step"] or not is_training:
            continue
        rows = rank.collectives
        last_step = np.unique(rows["stack"][rows["step"] == step - 1]).tolist()
        is_below = last_step and all(_is_above(sides.run.stacks[one], frame) for one in last_step)
        # The end of the loop's body lies below the step's collectives too.
        has_left = is_after_the_loop(rank, frame, other.line)
        if has_left is None:
            has_left = sides.rows[leaver]["op"] == Op.BARRIER
        if is_below and has_left and sides.rows[stayer]["stack"] in last_step:
            return Story(
                ": " + wording.ran_fewer_steps(sides.like(leaver), step, step),
                advice="Give every rank the same number of batches, or use DDP's join().",
            )
    return None


def _earlier_departure(sides: Sides) -> Story | None:
    """Calls that look alike, as FSDP's do, hide a skipped layer until they run out."""
    run, row_of = sides.run, sides.divergence.row_of
    if not sides.divergence.culprits or sides.is_message:
        return None
    rank = run.ranks[sides.one]
    departure = History(rank, row_of[sides.one]).departure()
    if departure is None or departure.row == row_of[sides.one]:
        return None
    if History(run.ranks[sides.other], row_of[sides.other]).departure():
        return None
    text = (
        f"Earlier in this step, rank {sides.one} called {wording.call_at(run, rank, departure.row)}"
        f", where it used to call {wording.call_at(run, rank, departure.usual)}."
    )
    return Story(evidence=(text,), stack=run.stacks[rank.collectives["stack"][departure.usual]])


def _is_above(stack: Stack, frame: Frame) -> bool:
    """Whether the stack passes through the frame's function, at an earlier line."""
    return any(one._replace(line=frame.line) == frame and one.line < frame.line for one in stack)


def _earlier_slip(sides: Sides) -> Story | None:
    """A skipped or extra call that looks like its neighbours shows late, but shifts the steps."""
    divergence, run = sides.divergence, sides.run
    if not divergence.culprits or not sides.parting:
        return None
    lined = line_up(run)[divergence.group]
    numbers = [rank.number for rank in lined.ranks]
    pair = lined.rows[[numbers.index(sides.one), numbers.index(sides.other)]]
    pair = pair[:, (pair != ABSENT).all(0) & (lined.seqs <= divergence.seq)]
    mine = run.ranks[sides.one].collectives[pair[0]]
    theirs = run.ranks[sides.other].collectives[pair[1]]
    lead = mine["step"] - theirs["step"]
    changed = np.flatnonzero(lead[:-1] != lead[0])
    if not len(changed) or lead[-1] == lead[0]:
        return None
    at = int(changed[0])
    if lead[at] > lead[0]:
        row, what = theirs[at], "skipped the call"
    else:
        added = at - 1 if mine["stack"][at - 1] != theirs["stack"][at - 1] else at
        row, what = mine[added], "made an extra call"
    text = (
        f"The ranks' steps slipped at collective {row['seq']}, as if rank {sides.one} had {what} "
        f"at {user_frame(run.stacks[row['stack']])}."
    )
    return Story(evidence=(text,), stack=run.stacks[row["stack"]], step=int(row["step"]))
