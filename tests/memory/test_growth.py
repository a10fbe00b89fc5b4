"""Series go through the recorder's own pacing and thinning, as those of a real run would."""

import math
import random

import numpy as np
import pytest

from rankscope_sanitizer.memory.capture.thinning import Thinning
from rankscope_sanitizer.memory.growth import steady_growth

LENGTHS = (60, 150, 1000, 200_000)


def kept_turns(length, slots=121):
    """Every early turn, and later ones by a jittery clock."""
    thinning, turns, chooser, turn = Thinning(slots), {}, random.Random(length), 1
    while turn <= length:
        turns[thinning.place(turn)] = turn
        turn += min(1 + turn // 24, chooser.randrange(20, 40))
    return np.array(sorted(turns.values()), float)


def growth_of(level, length):
    turns = kept_turns(length)
    chooser = random.Random(1)
    return steady_growth(turns, np.array([float(level(t, length, chooser)) for t in turns]))


LEAKS = {
    "linear": (lambda t, n, _: t, 0),
    "after a warm-up": (lambda t, n, _: t + 30 * n * min(t, 4), 0),
    "from half way": (lambda t, n, _: max(0, t - n / 2), 0.5),
    "in ten stairs": (lambda t, n, _: t // (n // 10), 0),
    "under noise": (lambda t, n, chooser: t + chooser.random() * n / 8, 0),
    "under a sawtooth": (lambda t, n, _: t + t % (n // 9), 0),
    "quadratic": (lambda t, n, _: t * t, 0),
}

HEALTHY = {
    "flat": lambda t, n, _: 5,
    "warm-up": lambda t, n, _: min(t, 10),
    "a cache that is full at 85%": lambda t, n, _: min(t, 0.85 * n),
    "a cache that saturates": lambda t, n, _: 1 - math.exp(-2 * t / n),
    "logarithmic": lambda t, n, _: math.log(t),
    "one large step": lambda t, n, _: t > 0.9 * n,
    "three large steps": lambda t, n, _: t // (0.3 * n),
    "one and a half epochs": lambda t, n, _: t % (0.65 * n),
    "many epochs": lambda t, n, _: t % (0.0913 * n),
    "noise": lambda t, n, chooser: chooser.random(),
    "the largest batch so far": lambda t, n, _: max(
        random.Random(i).random() for i in range(min(int(t), 200))
    ),
    "given back at the end": lambda t, n, _: t * (t < 0.95 * n),
}


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", LEAKS)
def test_steady_growth_is_found_with_its_onset(name, length):
    level, onset = LEAKS[name]
    assert growth_of(level, length).first_turn / length == pytest.approx(onset, abs=0.2)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", HEALTHY)
def test_other_shapes_are_no_growth(name, length):
    assert growth_of(HEALTHY[name], length) is None


def test_a_leak_that_begins_at_the_very_end_of_a_long_run_is_found():
    growth = growth_of(lambda t, n, _: 65536 * max(0, t - 199_000), 200_000)
    assert growth.first_turn == pytest.approx(199_000, abs=200)
    assert growth.per_turn == pytest.approx(65536, rel=0.15)


def test_thinning_keeps_the_start_and_leaves_no_large_hole():
    turns = kept_turns(200_000)
    assert (len(turns), turns[0]) == (121, 1)
    assert np.diff(turns).max() < 200_000 / 15


def test_a_cache_of_random_keys_is_hardly_ever_taken_for_a_leak():
    turns, alarms = kept_turns(120), 0
    for seed in range(200):
        keys = random.Random(seed).choices(range(40), k=120)
        sizes = np.array([len(set(keys[: int(turn)])) for turn in turns], float)
        alarms += steady_growth(turns, sizes, least=5) is not None
    assert alarms <= 2
