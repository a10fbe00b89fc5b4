import numpy as np
import pytest
from support.simulation import MILLISECOND, Fault, Simulation
from support.synthetic_dumps import SECOND

import rankscope
from rankscope.core.timing.alignment import alignment, error_at_end


@pytest.mark.parametrize("drift", [50e-6, -50e-6])
@pytest.mark.parametrize("faults", [(), (Fault("slow", 5, 0),)])
def test_the_true_offset_lies_within_the_reported_bound(tmp_path, drift, faults):
    def job(clock_errors):
        sizes = {"data": 6, "steps": 200, "work": 500 * MILLISECOND, "ranks_per_host": 2}
        return Simulation(**sizes, faults=faults, clock_errors=clock_errors)

    truth = rankscope.load(job({}).write(tmp_path / "true"))
    skewed = rankscope.load(
        job({1: (5 * SECOND, drift), 2: (-5 * SECOND, -drift)}).write(tmp_path / "skewed")
    )
    for number in (2, 5):
        clock, own = alignment(skewed)[number], skewed.ranks[number].collectives["issued"]
        true = truth.ranks[number].collectives["issued"]
        assert abs(abs(own[-1] - true[-1]) - 5 * SECOND) > 4 * MILLISECOND, "the drift must matter"
        bounds = np.array([clock.error_at(time) for time in own.tolist()])
        assert (np.abs(clock.to_common(own) - true) <= bounds).all()
        assert np.median(np.abs(clock.to_common(own) - true)) < MILLISECOND / 2
        assert faults or np.median(bounds) < 20 * MILLISECOND


def test_ranks_of_one_host_need_no_alignment(tmp_path):
    run = rankscope.load(Simulation(data=4, ranks_per_host=2).write(tmp_path))
    time = int(run.ranks[2].collectives["end"][3])
    assert error_at_end(run, 2, 3, time) == 0 < error_at_end(run, 1, 2, time)


def test_hosts_that_no_collective_links_are_not_aligned(tmp_path):
    job = Simulation(data=2, ranks_per_host=1, faults=(Fault("stall", 1, 0),))
    clock = alignment(rankscope.load(job.write(tmp_path)))[1]
    assert not clock.aligned and clock.error_at(0) == float("inf")
