"""The verdict on a few witnesses and the digests of the rest is the verdict on all ranks."""

import random

import pytest
from support.effort import scaled
from support.program_player import Player
from support.random_programs import random_program

from rankscope_flight_recorder.verdict import failures
from rankscope_flight_recorder.witnesses.choice import Census
from rankscope_flight_recorder.witnesses.findings import for_all_ranks
from rankscope_flight_recorder.witnesses.places import place_of

PROGRAMS_IN_A_BATCH = 20
RANKS_ON_A_HOST = 4


def from_witnesses(read, world, most, of_a_class):
    """`read(ranks)` gives a Run of these."""
    places = {}
    for first in range(0, world, RANKS_ON_A_HOST):
        host = read(range(first, first + RANKS_ON_A_HOST))
        places.update({rank.number: place_of(host, rank) for rank in host})
    census = Census(places)
    run = read(census.witnesses(most, of_a_class))
    run.lookalikes = census.lookalikes(run)
    return run, [for_all_ranks(run, finding) for finding in failures.analyze(run)]


def culprits_of(findings):
    return {rank for finding in findings for rank in finding.culprits}


def verdicts_on(seed):
    """Whether all dumps convict the guilty rank, and whether the witnesses' do."""
    program, chooser = random_program(seed, worlds=(16, 24)), random.Random(f"witnesses {seed}")

    def read(ranks):
        return Player(program, seed).run(without=set(range(program.world)) - set(ranks))

    most = chooser.choice([4, 12, 12, 12])
    run, findings = from_witnesses(read, program.world, most, chooser.choice([1, 2]))
    guilty = {program.fault.rank} if program.fault else set()
    assert len(run.ranks) <= most
    assert culprits_of(findings) <= guilty, (seed, program.fault, findings)
    assert len(findings) <= len(guilty), (seed, program.fault, findings)
    convicts = bool(culprits_of(failures.analyze(read(range(program.world)))))
    return convicts and most == 12, bool(culprits_of(findings)) and most == 12


@pytest.mark.parametrize("batch", range(scaled(1, 25)))
def test_witnesses_convict_only_the_guilty_rank(batch):
    first = batch * PROGRAMS_IN_A_BATCH
    outcomes = [verdicts_on(seed) for seed in range(first, first + PROGRAMS_IN_A_BATCH)]
    by_all, by_witnesses = map(sum, zip(*outcomes, strict=True))
    assert by_all >= 4 and by_witnesses >= 0.7 * by_all
