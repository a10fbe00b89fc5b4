import numpy as np
import pytest

from rankscope_sanitizer.training.analysis.jumps import Rises
from rankscope_sanitizer.training.analysis.spikes import LEAST_RISE

STEPS = np.arange(2000)
TREND = 0.05 + np.exp(-STEPS / 150)


def jumps(values, sizes=None):
    rises = Rises(STEPS, values, np.ones(len(STEPS)) if sizes is None else sizes)
    least = LEAST_RISE["loss"]
    return [position for position in rises.candidates(least) if rises.is_jump(position, least)]


@pytest.mark.parametrize(
    "noise",
    [
        *(lambda random, n=n: TREND * random.chisquare(n, len(STEPS)) / n for n in (1, 2, 8, 64)),
        *(lambda random, s=s: TREND * random.lognormal(0, s, len(STEPS)) for s in (0.1, 0.5, 2)),
        lambda random: random.normal(0, 1, len(STEPS)),
        lambda random: np.maximum(random.normal(TREND - 0.5, 0.4), 0),
        lambda random: np.where(STEPS % 10, 1, 6) * random.normal(1, 0.05, len(STEPS)),
    ],
)
def test_noise_is_no_jump(noise):
    assert [jumps(noise(np.random.default_rng(seed))) for seed in range(5)] == [[]] * 5


@pytest.mark.parametrize(("noise", "factor"), [(0.01, 1.7), (0.1, 4), (0.4, 40)])
@pytest.mark.parametrize("length", [1, 5, 2000])
def test_a_jump_is_found_at_its_start_whether_it_lasts_or_not(noise, factor, length):
    values = TREND * np.random.default_rng(1).lognormal(0, noise, len(STEPS))
    values[700 : 700 + length] *= factor
    assert jumps(values)[0] == 700


def test_a_summed_loss_may_grow_with_its_batch():
    sizes = np.where(STEPS < 700, 8, 64)
    values = sizes * np.random.default_rng(1).normal(1, 0.02, len(STEPS))
    assert jumps(values) and not jumps(values, sizes)
