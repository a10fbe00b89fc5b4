"""The verdict on a few witnesses and the digests of the rest is the verdict on all ranks."""

import random

import numpy as np
import pytest
from support.effort import scaled
from support.program_player import Player
from support.random_programs import random_program
from support.simulated_cluster import Cluster

import rankscope
from rankscope.core.model.collectives import State
from rankscope.watch.exchange.call_sums import Conflict
from rankscope_flight_recorder.verdict import failures
from rankscope_flight_recorder.witnesses.choice import Census
from rankscope_flight_recorder.witnesses.findings import for_all_ranks
from rankscope_flight_recorder.witnesses.places import group_key, place_of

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


WORLD, CALLS_BACK = 32, 70


def with_an_odd_shape(folder, *, is_open=False):
    """Long ago rank 0 passed another shape of the same size, which no sum of calls shows."""
    cluster = Cluster(WORLD, store_port=1, steps=100)
    for number in range(WORLD):
        dump = cluster.dump_of(number)
        rows = dump.collectives
        of_all = np.flatnonzero(rows["group"] == rows["group"][-1])
        rows["call"][of_all] = dump.call("float32", (4, 8), "sum")
        if number == 0:
            rows["call"][of_all[-CALLS_BACK]] = dump.call("float32", (8, 4), "sum")
        if is_open:
            rows["state"][of_all[-CALLS_BACK:]] = State.STARTED
            rows["end"][of_all[-CALLS_BACK:]] = 0
        dump.ring_capacity = 1024
        dump.write(folder / f"{number}.rsdump")
    return lambda ranks: rankscope.load(*(folder / f"{number}.rsdump" for number in ranks))


@pytest.mark.parametrize(("is_open", "known"), [(False, "1-7"), (True, "1-31")])
def test_a_witness_speaks_only_for_the_calls_that_its_digest_covers(tmp_path, is_open, known):
    _, (finding,) = from_witnesses(with_an_odd_shape(tmp_path, is_open=is_open), WORLD, 8, 8)
    assert finding.culprits == (0,) and f"ranks {known} passed" in finding.summary


def test_equal_sums_do_not_vouch_for_a_shape_on_which_their_ranks_differ(tmp_path):
    run = with_an_odd_shape(tmp_path)(range(8))
    everyone = next(group for group in run.groups if len(group.members) == WORLD)
    run.lookalikes = Conflict(group_key(everyone), 101, [list(range(WORLD))]).lookalikes(run)
    (finding,) = failures.analyze(run)
    assert finding.culprits == (0,) and "ranks 1-7 passed" in finding.summary
