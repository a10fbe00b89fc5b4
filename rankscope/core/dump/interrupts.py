"""A rank that answers Ctrl-C with a clean exit was still interrupted, and has not finished."""

import dataclasses

from rankscope.core.model.caught_errors import CaughtError
from rankscope.core.model.process import Ending, Fate
from rankscope.core.model.run import Rank, Run

_INTERRUPT = KeyboardInterrupt.__name__


def with_caught_interrupt(ending: Ending, rank: Rank, run: Run) -> Ending:
    """torch's own `spawn` catches it that way, and so does many a script."""
    if ending.fate is not Fate.EXITED:
        return ending
    for note in rank.notes_of(CaughtError):
        if note.error_type == _INTERRUPT and note.step == rank.process.step:
            stack = run.stacks[note.stack]
            return dataclasses.replace(
                ending, fate=Fate.EXCEPTION, time=note.time, stack=stack, error_type=_INTERRUPT
            )
    return ending
