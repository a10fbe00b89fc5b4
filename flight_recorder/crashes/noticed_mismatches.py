"""Errors that say that the ranks' calls differ, raised by whichever rank noticed."""

import re

from rankscope.core.finding import Finding, locate, ranks_of
from rankscope.core.process import Ending
from rankscope.core.run import Run
from rankscope.core.text import name_ranks
from rankscope.flight_recorder.crashes.symptoms import has_failed

_NOTICES = {
    re.escape(
        "op.preamble.length <= op.nbytes"
    ): "passed tensors of different sizes to a collective",
    "Detected mismatch between collectives on ranks": "called different collectives",
}


def noticed_mismatch(run: Run) -> Finding | None:
    """For an input that does not hold the calls themselves, and so cannot say who is wrong."""
    ranks = [rank for rank in run if _notice(rank.ending)]
    endings = [*(rank.ending for rank in ranks), *filter(_notice, run.unplaced_endings)]
    if not endings:
        return None
    who = name_ranks(rank.number for rank in ranks) if ranks else "one of them"
    return Finding(
        "mismatch",
        f"The ranks {_notice(endings[0])}, as {who} noticed",
        victims=ranks_of(rank.number for rank in run if has_failed(rank.ending)),
        locations=locate({rank.number: rank.ending.stack for rank in run}),
        evidence=tuple(map(str, endings[0].quotes[:1])) or (endings[0].message[:300],),
        advice="Whoever notices need not be wrong. `rankscope run` names the rank that is.",
    )


def _notice(ending: Ending) -> str:
    return next((what for text, what in _NOTICES.items() if re.search(text, ending.message)), "")
