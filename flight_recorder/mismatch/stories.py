"""Two common causes of a mismatch, which lie some way from the collective that shows it."""

from typing import Any, NamedTuple

import numpy as np

from rankscope.core.frames import Frame, Stack, user_frame
from rankscope.core.matching import ABSENT, line_up
from rankscope.flight_recorder import wording
from rankscope.flight_recorder.mismatch.sides import Sides


class Slip(NamedTuple):
    text: str
    row: Any


def ran_out_of_batches(sides: Sides) -> str:
    """Says so if one side went on to the code after the loop while the other began another step."""
    if not sides.parting:
        return ""
    pairs = ((sides.one, sides.other, sides.parting[0]), (sides.other, sides.one, sides.parting[1]))
    for leaver, stayer, frame in pairs:
        step = int(sides.rows[leaver]["step"])
        is_training = any(one.function in ("backward", "forward") for one in sides.stacks[stayer])
        if step > 0 and step == sides.rows[stayer]["step"] and is_training:
            rows = sides.run.ranks[leaver].collectives
            last_step = np.unique(rows["stack"][rows["step"] == step - 1]).tolist()
            if last_step and all(_is_above(sides.run.stacks[one], frame) for one in last_step):
                return wording.ran_fewer_steps(sides.like(leaver), step, step)
    return ""


def _is_above(stack: Stack, frame: Frame) -> bool:
    """Whether the stack passes through the frame's function, at an earlier line."""
    return any(one._replace(line=frame.line) == frame and one.line < frame.line for one in stack)


def earlier_slip(sides: Sides) -> Slip | None:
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
    return Slip(text, row)
