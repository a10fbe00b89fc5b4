"""Extends a finding on the witnesses to the ranks that they speak for."""

import dataclasses

from rankscope.core.model.finding import Finding, ranks_of
from rankscope.core.model.lookalikes import with_lookalikes
from rankscope.core.model.run import Run
from rankscope.core.text import name_ranks


def for_all_ranks(run: Run, finding: Finding) -> Finding:
    """A digest makes a victim, but only a dump makes a culprit."""
    witness_of = run.lookalikes.in_place
    if not witness_of:
        return finding
    blamed = {*finding.culprits, *finding.suspects}
    like_blamed = with_lookalikes(blamed, witness_of) - blamed
    victims = with_lookalikes(finding.victims, witness_of) - blamed - like_blamed
    lines = [
        f"The dumps of {len(run.ranks):,} ranks were read. {len(witness_of):,} more are known by "
        "their digests."
    ]
    if like_blamed:
        lines.append(f"In the same state as the ranks that are named: {name_ranks(like_blamed)}.")
    return dataclasses.replace(
        finding, victims=ranks_of(victims), evidence=(*finding.evidence, *lines)
    )
