"""In random programs, no innocent rank is a culprit, and the guilty one does not get away."""

import random

import pytest
from support.effort import scaled
from support.program_player import Player
from support.random_programs import random_program

from rankscope_flight_recorder.verdict import failures

PROGRAMS_IN_A_BATCH = 100


def verdict_on(seed):
    """Whether the job failed with all dumps present, and whether its culprit was convicted."""
    program, chooser = random_program(seed), random.Random(f"evidence {seed}")
    player = Player(program, seed)
    without = chooser.sample(range(program.world), chooser.choice([0, 0, 0, 1, program.world // 2]))
    run = player.run(
        without=without,
        rows_kept=chooser.choice([None, None, 12, 40]),
        watchdog=chooser.random() < 0.4,
        asks_kernel=chooser.random() < 0.8,
    )
    findings = failures.analyze(run)
    context = (seed, program.fault, without, [finding.summary for finding in findings])
    guilty = {program.fault.rank} if program.fault else set()
    culprits = {rank for finding in findings for rank in finding.culprits}
    suspects = {rank for finding in findings for rank in finding.suspects}
    assert culprits <= guilty, context
    assert len(findings) <= len(guilty), context
    must_be_named = not without and not player.has_finished
    assert not must_be_named or guilty & (culprits | suspects), context
    return must_be_named, must_be_named and bool(culprits)


@pytest.mark.parametrize("batch", range(scaled(3, 100)))
def test_only_the_guilty_rank_is_a_culprit(batch):
    first = batch * PROGRAMS_IN_A_BATCH
    outcomes = [verdict_on(seed) for seed in range(first, first + PROGRAMS_IN_A_BATCH)]
    failed, convicted = map(sum, zip(*outcomes, strict=True))
    assert failed >= PROGRAMS_IN_A_BATCH // 4 and convicted >= 0.7 * failed


def test_a_call_skipped_in_the_step_before_does_not_make_its_waiter_stuck():
    failed, _ = verdict_on(5535)
    assert failed
