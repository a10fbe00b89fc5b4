"""A host that reads a result only now and then ends most of its steps at once."""

import random

import pytest
from support.paced_runs import MS, PacedRun
from support.slowdown_findings import pauses

import rankscope
from rankscope.core.errors import UsageError
from rankscope.core.model.collectives import Op
from rankscope.core.model.phase import Phase
from rankscope.core.model.tables import DEVICE_MARKS
from rankscope.watch.monitoring.pace import pace_in
from rankscope_profiler.summary.overview import summarize
from rankscope_tui.models.pulse import pulse
from rankscope_tui.models.step_curves import step_time_curve


def job(kernel_ms=lambda rank, step: 50, host_ms=lambda step: 0, evaluation_ms=None):
    def program(rank, step):
        if evaluation_ms and step % 25 == 24:
            yield Phase.EVALUATION, 1, 2
            yield "kernel", evaluation_ms, 3
            yield "sync", 3
        if step % 10 == 0 and not evaluation_ms:
            yield "sync", 4
        yield "work", host_ms(step), 5
        yield "work", 2, 6
        yield "kernel", kernel_ms(rank, step), 6
        yield Op.ALL_REDUCE, 8

    return PacedRun(2, 100, program, on_device=True).run


def ms(time):
    return pytest.approx(time * MS, rel=0.1)


def test_a_step_takes_as_long_as_on_the_device():
    run = job()
    summary = summarize(run)
    steps = summary.ranks[0].steps
    assert (steps.median_ns, steps.p95_ns, steps.outliers) == (ms(51), ms(51), [])
    assert steps.device_wait_ns == ms(49)
    assert sum(filter(None, vars(steps.breakdown).values())) == steps.mean_ns
    assert pulse(run, 0).step_ns == ms(51)


def test_a_slower_device_shows_in_the_trend_in_a_step_and_in_a_diff():
    slower = job(lambda rank, step: 90 if step >= 50 else 50)
    change = summarize(slower).ranks[0].steps.change
    assert (change.step, change.before_ns, change.after_ns) == (50, ms(51), ms(91))
    assert change.parts[0].name == "device"
    for step in (70, 71):
        view = summarize(slower, steps=[step]).ranks[0].step
        assert view.time_ns == sum(part.time_ns for part in view.parts) == ms(91)
        assert min(part.time_ns for part in view.parts) >= 0
    assert rankscope.diff(job(), job(lambda rank, step: 70), threshold=0.05)["regressions"]


def test_a_devices_wait_for_another_rank_is_waiting():
    summary = summarize(job(lambda rank, step: 50 + 40 * rank))
    assert summary.waited_for.rank == 1
    assert [rank.steps.breakdown.waiting_ns for rank in summary.ranks] == [ms(40), 0]


def test_a_wait_that_is_small_beside_the_devices_step_names_nobody():
    assert summarize(job(lambda rank, step: 500 + 10 * rank, evaluation_ms=10)).waited_for is None


def test_a_stall_of_the_host_is_not_billed_to_the_device():
    run = job(host_ms=lambda step: 3000 * (step == 45))
    (outlier,) = summarize(run).ranks[0].steps.outliers
    assert (outlier.step, outlier.line) == (45, "train.py:5 in main")
    assert outlier.cause != "device"


@pytest.mark.parametrize("evaluation_ms", [20, 1000])
def test_an_evaluation_is_not_billed_for_the_training_that_was_queued(evaluation_ms):
    run = job(evaluation_ms=evaluation_ms)
    *_, evaluations = summarize(run).ranks[0].steps.phases
    assert (evaluations.count, evaluations.total_ns) == (4, ms(4 * evaluation_ms))
    assert bool(pauses(run)) == (evaluation_ms == 1000)


@pytest.mark.parametrize("seed", range(10))
def test_the_parts_of_any_step_add_up_and_none_is_negative(seed):
    def pick(choices, *key):
        return random.Random(str((seed, key))).choice(choices)

    run = job(
        lambda rank, step: pick((1, 50, 50, 200), rank, step),
        lambda step: pick((0,) * 9 + (400,), step),
        evaluation_ms=pick((None, 300)),
    )
    for step in range(1, 100, 7):
        view = summarize(run, steps=[step]).ranks[0].step
        assert view.time_ns == sum(part.time_ns for part in view.parts)
        assert min(part.time_ns for part in view.parts) >= 0


def with_marks(run, kept):
    for rank in run:
        rank.provide(DEVICE_MARKS.name, rank.table(DEVICE_MARKS)[kept])
    return run


def test_a_slowdown_is_found_after_the_ring_has_dropped_its_marks():
    run = with_marks(job(lambda rank, step: 100 if step >= 40 else 50), slice(70, None))
    change = summarize(run).ranks[0].steps.change
    assert (change.before_ns, change.after_ns) == (ms(51), ms(101))
    assert change.step == pytest.approx(40, abs=2)


def test_a_step_that_the_device_never_finished_has_no_time():
    run = with_marks(job(), slice(35))
    curve = step_time_curve(run, run.ranks[0]).series
    assert curve.places[-1] == 34
    assert curve.values[1:].min() == ms(51)
    with pytest.raises(UsageError, match="it has finished 0-34"):
        summarize(run, steps=[45])


def test_the_wait_of_a_sync_is_no_line_of_its_step_and_no_slow_python():
    run = job(host_ms=lambda step: 2000 * (step == 45))
    assert summarize(run, steps=[20]).ranks[0].step.lines == []
    assert summarize(run).hints == []


def test_no_critical_path_runs_through_a_host_whose_device_is_busy():
    assert summarize(job()).critical_path is None
    assert summarize(job(lambda rank, step: 1, lambda step: 50)).critical_path is not None


@pytest.mark.parametrize("slower", ["device", "host"])
def test_a_slowdown_is_the_devices_if_that_is_never_idle(slower):
    def program(rank, step):
        extra = 40 * (step >= 50)
        yield "sync", 4
        yield "work", 2 + extra * (slower == "host"), 5
        yield "kernel", 50 + extra * (slower == "device"), 6

    summary = summarize(PacedRun(1, 100, program, on_device=True).run)
    change = summary.ranks[0].steps.change
    assert (change.parts[0].name == "device") == (slower == "device")
    named = [line.name for line in change.lines if line.is_clear]
    assert named == ["train.py:5 in main"] * (slower == "host")


def test_the_pace_of_a_job_without_collectives_is_the_devices():
    run = PacedRun(1, 40, lambda rank, step: [("kernel", 200, 6)], on_device=True).run
    assert pace_in(run).step == pytest.approx(0.2, rel=0.05)
