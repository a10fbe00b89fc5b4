"""A listener that pauses is left out of steps, but never for longer than it asked."""

import time

from rankscope.core.capture.step_signal import Pause, StepSignal


def listen(signal, pause):
    heard = []
    signal.connect(lambda step: heard.append(step) or pause)
    return heard


def test_each_listener_has_its_own_pause():
    signal = StepSignal()
    always, third, once = (listen(signal, pause) for pause in (None, Pause(steps=3), Pause()))
    for step in range(1, 8):
        signal.emit(step)
    assert (always, third, once) == ([1, 2, 3, 4, 5, 6, 7], [1, 4, 7], [1])


def test_a_step_that_is_confirmed_or_renumbered_is_one_step():
    signal = StepSignal()
    heard = listen(signal, Pause(steps=2))
    for step in (1, 1, 1000, 1000, 1001):
        signal.emit(step)
    assert heard == [1, 1001]


def test_a_pause_ends_with_its_time(monkeypatch):
    signal = StepSignal()
    heard = listen(signal, Pause(steps=100, seconds=25))
    for step in range(1, 6):
        monkeypatch.setattr(time, "monotonic", lambda step=step: 10.0 * step)
        signal.emit(step)
    assert heard == [1, 4]


def test_a_listener_wakes_the_later_ones_at_once_and_the_earlier_ones_at_the_next_step():
    signal = StepSignal()
    earlier = listen(signal, Pause())
    signal.connect(lambda step: signal.wake() if step == 3 else None)
    later = listen(signal, Pause())
    for step in range(1, 7):
        signal.emit(step)
    assert (earlier, later) == ([1, 4], [1, 3])
