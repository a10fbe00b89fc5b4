"""Stand-ins for the trainers. tests/adoption runs the real ones."""

import gc
import types
import weakref

import pytest

from rankscope.core.capture.trainers import TrainerCounter

LIGHTNING = "lightning.pytorch.trainer.trainer"


class Trainer:
    global_step = 0


def counter_under(trainer, module, finished=0):
    counter = TrainerCounter()
    names = {"__name__": module, "follow": lambda: counter.follow_calling_trainer(finished)}
    exec("def fit(self): return (lambda self: follow())('an inner object')", names)
    names["fit"](trainer)
    return counter


def numbers(counter, trainer, counts, finished=0):
    given = []
    for trainer.global_step in counts:
        finished = max(finished, counter.after_update(finished))
        given.append(finished)
    return given


def test_it_follows_the_outermost_trainer_and_does_not_keep_it_alive():
    trainer = Trainer()
    trainer.state = types.SimpleNamespace(global_step=7000)
    counter = counter_under(trainer, "transformers.trainer")
    assert counter.after_update(0) == 7001
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None and counter.after_update(7001) == 7002


@pytest.mark.parametrize(
    ("module", "step", "expected"),
    [
        (LIGHTNING, 12, 13),
        ("pytorch_lightning.trainer.trainer", "twelve", 1),
        ("transformers.trainer", 12, 1),
        ("my_trainer", 12, 1),
    ],
)
def test_only_a_known_counter_counts(module, step, expected):
    trainer = Trainer()
    trainer.global_step = step
    assert counter_under(trainer, module).after_update(0) == expected


@pytest.mark.parametrize(
    ("finished", "counts", "expected"),
    [
        (0, [0, 0, 1, 1, 2, 2, 3, 3], [1, 2, 2, 2, 3, 3, 4, 4]),  # two updates in its one step
        (0, [0, 1, 3], [1, 2, 4]),  # a GradScaler skipped one
        (0, [0, 0, 0], [1, 2, 3]),  # it does not see the optimizer
        (50, [0, 1, 2], [51, 52, 53]),  # a second trainer
    ],
)
def test_the_trainers_counter_wins_once_it_has_moved(finished, counts, expected):
    trainer = Trainer()
    counter = counter_under(trainer, LIGHTNING, finished)
    assert numbers(counter, trainer, counts, finished) == expected
