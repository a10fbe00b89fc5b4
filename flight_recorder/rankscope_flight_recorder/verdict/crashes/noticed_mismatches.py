"""Errors that say that the ranks' calls or models differ, raised by whichever rank noticed."""

import re
from collections import Counter
from collections.abc import Sequence

from rankscope.core.model.finding import Finding, Kind, known_step, locate, ranks_of
from rankscope.core.model.process import Ending
from rankscope.core.model.run import Rank, Run
from rankscope.core.text import capitalized, columns, counted, name_ranks
from rankscope_flight_recorder.verdict import wording
from rankscope_flight_recorder.verdict.crashes.symptoms import has_failed

_NOTICES = {
    "op.preamble.length <= op.nbytes": "passed tensors of different sizes to a collective",
    "Detected mismatch between collectives on ranks": "called different collectives",
}
# A count of 0 is what a timeout leaves behind.
_OTHER_COUNT = re.compile(
    r"Rank (\d{1,7}) has (\d{1,9}) params, while rank (\d{1,7}) has inconsistent ([1-9]\d{0,8}) "
)
_OTHER_SHAPE = re.compile(
    r"params\[\d+\].* appears not to match \w+ of the same param in process 0"
)


def noticed_mismatch(run: Run) -> Finding | None:
    return _other_count(run) or _other_shape(run) or _other_calls(run)


def _other_calls(run: Run) -> Finding | None:
    """For an input that does not hold the calls themselves, and so cannot say who is wrong."""
    ranks = [rank for rank in run if _notice(rank.ending)]
    endings = [*(rank.ending for rank in ranks), *filter(_notice, run.unplaced_endings)]
    if not endings:
        return None
    who = name_ranks(rank.number for rank in ranks) if ranks else "one of them"
    return Finding(
        Kind.MISMATCH,
        f"The ranks {_notice(endings[0])}, as {who} noticed",
        victims=ranks_of(rank.number for rank in run if has_failed(rank.ending)),
        locations=locate({rank.number: rank.ending.stack for rank in run}),
        evidence=tuple(map(str, endings[0].quotes[:1])) or (endings[0].message[:300],),
        advice="Whoever notices need not be wrong. `rankscope run` names the rank that is.",
    )


def _notice(ending: Ending) -> str:
    return next((what for text, what in _NOTICES.items() if text in ending.message), "")


def _other_count(run: Run) -> Finding | None:
    found = {rank: match for rank in run if (match := _OTHER_COUNT.search(rank.ending.message))}
    if not found:
        return None
    count_of: dict[int, int] = {}
    for rank, match in found.items():
        own, count, other, its_count = map(int, match.groups())
        count_of[rank.number] = count
        # DDP counts ranks within its group, and names the first that differs.
        if own == rank.number and other < _size(run):
            count_of = dict.fromkeys(range(other), count) | {other: its_count} | count_of
    (usual, most), *rest = Counter(count_of.values()).most_common()
    odd = [number for number, count in count_of.items() if count != usual]
    is_proven = bool(rest) and most > rest[0][1] + _size(run) - len(count_of)
    summary = "the ranks gave DDP models with different numbers of parameters"
    if odd:
        summary = (
            f"the model of {name_ranks(odd)} has {counted(count_of[odd[0]], 'parameter')} where "
            f"that of {name_ranks(count_of.keys() - odd)} has {usual:,}"
        )
    return _other_model(run, list(found), odd if is_proven else list(count_of), is_proven, summary)


def _other_shape(run: Run) -> Finding | None:
    """Each rank compares its parameters with rank 0's: if all complain, that is the odd one."""
    ranks = [rank for rank in run if _OTHER_SHAPE.search(rank.ending.message)]
    if not ranks:
        return None
    numbers = [rank.number for rank in ranks]
    summary = f"a parameter of the model has another shape on {name_ranks(numbers)} than on rank 0"
    if len(ranks) == _size(run) - 1 > 1:
        return _other_model(run, ranks, [0], True, summary)
    is_proven = len(ranks) * 2 < _size(run)
    return _other_model(run, ranks, numbers if is_proven else [0, *numbers], is_proven, summary)


def _size(run: Run) -> int:
    return run.world_size or max(run.ranks) + 1


def _other_model(
    run: Run, noticers: Sequence[Rank], blamed: list[int], is_proven: bool, summary: str
) -> Finding:
    first = min(noticers, key=lambda rank: rank.number not in blamed)
    cells = {one.number: ("raised at", *wording.place(one, one.ending.stack)) for one in noticers}
    return Finding(
        Kind.MISMATCH,
        capitalized(summary),
        known_step(first.process.step),
        ranks_of(blamed if is_proven else ()),
        ranks_of(() if is_proven else blamed),
        ranks_of({rank.number for rank in run if has_failed(rank.ending)} - set(blamed)),
        locate({rank.number: rank.ending.stack for rank in noticers}),
        (
            *columns(wording.fold(cells)),
            "",
            *(
                map(str, first.ending.quotes[:1])
                if first.ending.quotes
                else [first.ending.message[:300]]
            ),
        ),
        "Build the same model on every rank. Look for a size that comes from a rank's own data.",
    )
