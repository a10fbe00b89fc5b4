"""Device times: conversion through anchors, launches, and what is wrong with them."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rankscope.core.model import tables
from rankscope.core.model.tables import UNKNOWN, DeviceKind, SpanKind, TimeFlag
from rankscope.core.timing.device_time import DeviceClock, find_launches, normalize

NOW = 1_800_000_000_000_000_123
FLUSH = 250_000_000
HOST = NOW + FLUSH * np.arange(12)


def clock_of(device_time):
    return DeviceClock(device_time(HOST), HOST - 200, HOST + 200)


def assert_round_trip(device_time, starts, within=1, length=5000):
    starts = np.array(starts)
    seen = HOST[np.minimum(np.searchsorted(HOST, starts + length), len(HOST) - 1)] + 1000
    raw = device_time(starts), device_time(starts + length)
    start, end = clock_of(device_time).to_rank(*raw, np.maximum(seen, starts + length))
    assert abs(start - starts).max() <= within
    assert abs(end - start - length).max() <= within


def events_of(*rows):
    events = tables.DEVICE_EVENTS.rows(len(rows))
    events["start"], events["end"], events["correlation"] = np.array(rows).T
    return events


def launches_of(*rows):
    launches = tables.OPERATORS.rows(len(rows))
    launches["start"], launches["correlation"] = np.array(rows).T
    launches["end"], launches["kind"], launches["step"] = launches["start"] + 2, SpanKind.RUNTIME, 4
    return launches


def test_an_offset_is_exact_also_outside_the_anchors():
    assert_round_trip(lambda t: t - 10**18, [NOW - 10**10, NOW + 7, NOW + 10**10 + 1], within=0)


def test_one_anchor_is_enough():
    clock = DeviceClock(np.array([500]), np.array([NOW]), np.array([NOW]))
    start, end = clock.to_rank(np.array([400]), np.array([700]))
    assert (start[0], end[0]) == (NOW - 100, NOW + 200)


@given(st.integers(-400, 400), st.lists(st.integers(0, 10 * FLUSH), min_size=1))
def test_drift_is_taken_out(per_million, offsets):
    starts = [NOW + offset for offset in offsets]
    assert_round_trip(lambda t: t + (t - NOW) * per_million // 10**6, starts, within=2)


@given(st.sampled_from([-(10**12), -(10**9), 10**9, 10**12]), st.integers(1, FLUSH - 1))
def test_a_step_of_the_clock_bends_no_time(size, phase):
    moment = HOST[5] + phase
    starts = [*(HOST[:-1] + 1000), moment - 6000, moment + 1]
    starts = [start for start in starts if not start < moment <= start + 5000]
    assert_round_trip(lambda t: t + np.where(t >= moment, size, 0), starts)


def test_a_small_step_keeps_durations():
    clock = clock_of(lambda t: t + np.where(t > HOST[5], 2_000_000, 0))
    raw = HOST[4] + np.arange(0, 3 * FLUSH, 500_000)
    start, end = clock.to_rank(raw, raw + 900_000)
    assert set((end - start).tolist()) == {900_000}


def test_a_change_of_unit():
    def cycles_later(t):
        return np.where(t > HOST[5] + 99, (t - NOW) * 3 + 10**12, t)

    assert_round_trip(cycles_later, [*(HOST + 1000), HOST[2] - 77])


def test_a_reused_id_finds_the_nearest_launch():
    launches = launches_of((100, 7), (200, 8), (10**9, 7), (2 * 10**9, 7))
    events = events_of((150, 160, 7), (10**9 - 3, 10**9, 7), (3 * 10**9, 0, 7), (150, 160, 9))
    assert find_launches(events, launches).tolist() == [0, 2, 3, UNKNOWN]


def test_only_runtime_calls_launch():
    launches = launches_of((100, 7))
    launches["kind"] = SpanKind.OPERATOR
    assert find_launches(events_of((150, 160, 7)), launches).tolist() == [UNKNOWN]


def test_bad_times_are_flagged_and_repaired():
    launches = launches_of(*((100 * number, number) for number in range(1, 7)))
    events = events_of(
        (610, 620, 6), (0, 0, 1), (210, 0, 2), (320, 310, 3), (390, 395, 4), (0, 550, 5), (0, 0, 99)
    )
    result = normalize(events, launches)
    repaired = TimeFlag.REPAIRED
    assert result.events[["start", "end", "flags", "step"]].tolist() == [
        (UNKNOWN, UNKNOWN, TimeFlag.UNTIMED, UNKNOWN),
        (100, 100, TimeFlag.UNTIMED | repaired, 4),
        (210, UNKNOWN, TimeFlag.UNTIMED, 4),
        (320, 320, TimeFlag.ENDS_BEFORE_START | repaired, 4),
        (400, 405, TimeFlag.BEFORE_LAUNCH | repaired, 4),
        (550, 550, TimeFlag.UNTIMED | repaired, 4),
        (610, 620, 0, 4),
    ]
    assert result.source_rows.tolist() == [6, 1, 2, 3, 4, 5, 0]
    assert [gap.text.split(" GPU")[0][-1] for gap in result.gaps(0)] == ["4", "1", "1"]


def test_a_wait_may_begin_before_the_call_that_shares_its_id():
    events = events_of((90, 120, 1))
    events["kind"] = DeviceKind.SYNC
    assert normalize(events, launches_of((100, 1))).events["flags"].tolist() == [0]


def test_leftovers_are_dropped_and_counted():
    events = events_of((5, 9, 1), (-(2**63), -(2**63) + 9, 2), (NOW - 5, NOW + 5, 3), (0, 0, 4))
    result = normalize(events, tables.OPERATORS.rows(), began=NOW, clock=clock_of(lambda t: t))
    assert (result.leftovers, result.events["correlation"].tolist()) == (2, [4, 3])
