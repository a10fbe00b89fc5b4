"""Stand-ins for the trainers. tests/adoption runs the real ones."""

import gc
import types

import pytest

from rankscope.core.capture.trainers import calling_trainers_count


class Trainer:
    pass


def count_under(trainer, module):
    names = {"__name__": module, "find": calling_trainers_count}
    exec("def fit(self): return (lambda self: find())('an inner object')", names)
    return names["fit"](trainer)


def test_it_follows_the_outermost_trainer_and_does_not_keep_it_alive():
    trainer = Trainer()
    count = count_under(trainer, "transformers.trainer")
    trainer.state = types.SimpleNamespace(global_step=7000)
    assert count() == 7000
    del trainer
    gc.collect()
    assert count() == 0


@pytest.mark.parametrize(
    ("module", "step", "expected"),
    [
        ("lightning.pytorch.trainer.trainer", 12, 12),
        ("pytorch_lightning.trainer.trainer", "twelve", 0),
        ("transformers.trainer", 12, 0),
        ("my_trainer", 12, 0),
    ],
)
def test_only_a_known_counter_counts(module, step, expected):
    trainer = Trainer()
    trainer.global_step = step
    assert count_under(trainer, module)() == expected
