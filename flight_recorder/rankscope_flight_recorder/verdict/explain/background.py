"""Common causes of a mismatch, which lie some way from the collective that shows it."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rankscope.core.model.caught_errors import CaughtError
from rankscope.core.model.frames import Frame, Stack, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import shortened
from rankscope.core.timing.matching import ABSENT, line_up
from rankscope_flight_recorder.notes import CallWhileHandling
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.explain.sides import Sides
from rankscope_flight_recorder.verdict.history import History

_NOTED_WITHIN_NS = 10**8


class Background(NamedTuple):
    summary: str = ""
    """To be appended to the finding's own."""
    evidence: tuple[str, ...] = ()
    advice: str = ""
    stack: Stack = ()
    step: int | None = None


def background_of(sides: Sides) -> Background:
    is_convicted = bool(sides.divergence.blame.culprits)
    until = int(sides.rows[sides.blamed]["issued"])
    return (
        _error_being_handled(sides)
        or (is_convicted and swallowed_error(sides.run, sides.blamed, [sides.peer], until))
        or _earlier_slip(sides)
        or _ran_out_of_batches(sides)
        or _earlier_departure(sides)
        or Background()
    )


def swallowed_error(
    run: Run, number: int, peers: Iterable[int], until: float = float("inf")
) -> Background | None:
    """An error that the rank caught more often than a peer, in a function that makes its calls."""
    rank = run.ranks[number]
    caught = [note for note in rank.notes_of(CaughtError) if note.time < until]
    if not caught:
        return None
    surplus = Counter(user_frame(run.stacks[note.stack]) for note in caught)
    for peer in sorted(peers)[:1]:
        notes = run.ranks[peer].notes_of(CaughtError)
        surplus -= Counter(user_frame(run.stacks[note.stack]) for note in notes)
    for note in reversed(caught):
        stack = run.stacks[note.stack]
        if stack and user_frame(stack) in surplus and _guards_calls(run, rank, stack[-1]):
            message = shortened(note.message.partition("\n")[0], 160)
            return Background(
                f", after rank {number} caught {note.error_type} and went on",
                (f"In step {note.step} it caught {note.error_type}: {message}",),
                "When one rank skips a batch, all must. Agree on that with an all_reduce, or let "
                "the error end the job.",
                stack,
                note.step,
            )
    return None


def _guards_calls(run: Run, rank: Rank, catcher: Frame) -> bool:
    """Whether the rank's collectives come from that function, at or below the line that raised."""
    stacks = (run.stacks[stack] for stack in np.unique(rank.outline.kinds["stack"]).tolist())
    return any(
        frame._replace(line=catcher.line) == catcher and frame.line >= catcher.line
        for stack in stacks
        for frame in stack
    )


def _error_being_handled(sides: Sides) -> Background | None:
    """The call came from an `except` or a `finally`."""
    issued = sides.rows[sides.blamed]["issued"]
    for note in sides.run.ranks[sides.blamed].notes_of(CallWhileHandling):
        if 0 <= note.time - issued < _NOTED_WITHIN_NS:
            stack = sides.run.stacks[note.stack]
            return Background(
                f", while handling {note.error}",
                (f"That exception was raised at {user_frame(stack)}.",),
                "Fix the exception, and make no collective call on a path that only one rank "
                "takes.",
                stack,
            )
    return None


def _ran_out_of_batches(sides: Sides) -> Background | None:
    """One side went on to the code below the training step while the other began another."""
    if not sides.parting:
        return None
    pair = (sides.blamed, sides.peer)
    for (leaver, stayer), frame in zip((pair, pair[::-1]), sides.parting, strict=True):
        step = int(sides.rows[leaver]["step"])
        if step <= 0 or step != sides.rows[stayer]["step"]:
            continue
        rows = sides.run.ranks[leaver].collectives
        last_step = np.unique(rows["stack"][rows["step"] == step - 1]).tolist()
        is_below = all(_is_above(sides.run.stacks[stack], frame) for stack in last_step)
        if (
            is_below
            and _is_in_model(sides.stacks[stayer])
            and sides.rows[stayer]["stack"] in last_step
        ):
            return Background(
                ": " + wording.ran_fewer_steps(sides.like(leaver), step, step),
                advice="Give every rank the same number of batches, or use DDP's join().",
            )
    return None


def _is_in_model(stack: Stack) -> bool:
    return any(frame.is_framework and frame.function in ("backward", "forward") for frame in stack)


def _is_above(stack: Stack, frame: Frame) -> bool:
    """Whether the stack passes through the frame's function, at an earlier line."""
    return any(
        other._replace(line=frame.line) == frame and other.line < frame.line for other in stack
    )


def _earlier_departure(sides: Sides) -> Background | None:
    """Calls that look alike, as FSDP's do, hide a skipped layer until they run out."""
    run, row_of = sides.run, sides.divergence.row_of
    if not sides.divergence.blame.culprits or sides.is_message:
        return None
    rank = run.ranks[sides.blamed]
    departure = History(rank, row_of[sides.blamed]).departure()
    if departure is None or departure.row == row_of[sides.blamed]:
        return None
    if History(run.ranks[sides.peer], row_of[sides.peer]).departure():
        return None
    did, used_to = (wording.call_at(run, rank, row) for row in departure)
    text = (
        f"Earlier in this step, rank {rank.number} called {did}, where it used to call {used_to}."
    )
    return Background(
        evidence=(text,), stack=run.stacks[rank.collectives["stack"][departure.usual]]
    )


def _earlier_slip(sides: Sides) -> Background | None:
    """A skipped or extra call that looks like its neighbours shows late, but shifts the steps."""
    divergence, run = sides.divergence, sides.run
    if not divergence.blame.culprits or not sides.parting:
        return None
    lined = line_up(run)[divergence.group]
    numbers = [rank.number for rank in lined.ranks]
    pair = lined.rows[[numbers.index(sides.blamed), numbers.index(sides.peer)]]
    pair = pair[:, (pair != ABSENT).all(0) & (lined.seqs <= divergence.seq)]
    mine = run.ranks[sides.blamed].collectives[pair[0]]
    theirs = run.ranks[sides.peer].collectives[pair[1]]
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
        f"The ranks' steps slipped at collective {row['seq']}, as if rank {sides.blamed} had "
        f"{what} at {user_frame(run.stacks[row['stack']])}."
    )
    return Background(evidence=(text,), stack=run.stacks[row["stack"]], step=int(row["step"]))
