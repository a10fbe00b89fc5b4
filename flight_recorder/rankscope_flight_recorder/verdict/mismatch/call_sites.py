"""Collectives that look equal, but pair up from call sites that do not belong together.

Ranks may use different lines on purpose, as in `if rank == 0: ...; barrier() else: barrier()`.
So two sites are a mismatch only if each has paired with itself before, and the next collective is
out of step too: then the ranks have not taken different branches, but lost count.
"""

from collections.abc import Hashable

import numpy as np

from rankscope.core.model.frames import Stack
from rankscope.core.model.interning import Interner
from rankscope.core.model.run import Run
from rankscope.core.model.tables import UNKNOWN, Rows
from rankscope.core.timing.matching import LinedUp
from rankscope_flight_recorder.verdict.mismatch.arguments import differs, divergence_at
from rankscope_flight_recorder.verdict.mismatch.divergence import Aspect, Divergence

_PAIRINGS_OF_A_HABIT = 2


def first_call_site_mismatch(run: Run, lined: LinedUp) -> Divergence | None:
    sites = call_sites(run, lined)
    mixed = differs(sites)
    unanimous = np.where(mixed | ((sites >= 0).sum(0) < 2), UNKNOWN, sites.max(0))
    settled_at = _settled_at(unanimous)
    accepted: set[frozenset[int]] = set()
    for position in np.flatnonzero(mixed).tolist():
        present = frozenset(np.unique(sites[:, position]).tolist()) - {UNKNOWN}
        if present in accepted:
            continue
        all_settled = all(settled_at.get(site, position) < position for site in present)
        if not all_settled or not _next_is_out_of_step(sites, mixed, position):
            accepted.add(present)
            continue
        # An extra call from a new site may have begun it, one collective earlier.
        while position and mixed[position - 1] and _is_new_pairing(sites, position - 1):
            position -= 1
        value_of: dict[int, Hashable] = {
            rank.number: site
            for rank, site in zip(lined.ranks, sites[:, position].tolist(), strict=True)
            if site >= 0
        }
        return divergence_at(run, lined, position, Aspect.CALL_SITE, value_of)
    return None


def call_sites(run: Run, lined: LinedUp) -> Rows:
    """A number for each collective's call site, or UNKNOWN."""
    stacks = lined.column("stack")
    used = np.zeros(len(run.stacks) + 1, bool)
    for row in stacks:
        used[row] = True
    sites: Interner[Hashable] = Interner(())
    site_of = np.full(len(used), UNKNOWN, np.int32)
    for stack in np.flatnonzero(used[:-1]).tolist():
        site_of[stack] = sites.intern(_site(run.stacks[stack])) or UNKNOWN
    for row in stacks:
        row[:] = site_of[row]
    return stacks


def _site(stack: Stack) -> Hashable:
    # A rank that has run out of data in DDP's `join` shadows the others' collectives on purpose.
    if any(frame.file.endswith("algorithms/join.py") for frame in stack):
        return ()
    return tuple((frame.file_name, frame.line) for frame in stack if not frame.is_framework)


def _settled_at(unanimous: Rows) -> dict[int, int]:
    """For each site, the position from which pairing with itself is a habit."""
    order = np.argsort(unanimous, kind="stable")
    sites, first, counts = np.unique(unanimous[order], return_index=True, return_counts=True)
    often = counts >= _PAIRINGS_OF_A_HABIT
    return dict(
        zip(
            sites[often].tolist(),
            order[first[often] + _PAIRINGS_OF_A_HABIT - 1].tolist(),
            strict=True,
        )
    )


def _next_is_out_of_step(sites: Rows, mixed: Rows, position: int) -> bool:
    """Whether one rank next calls from the site that another has just called from."""
    if position + 1 == len(mixed) or not mixed[position + 1]:
        return False
    moves = set(zip(sites[:, position].tolist(), sites[:, position + 1].tolist(), strict=True))
    moves = {move for move in moves if UNKNOWN not in move}
    return any(now != other and then == other for now, then in moves for other, _ in moves)


def _is_new_pairing(sites: Rows, position: int) -> bool:
    return not (sites[:, :position] == sites[:, position : position + 1]).all(0).any()
