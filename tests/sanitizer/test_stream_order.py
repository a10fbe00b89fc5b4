"""The vector clocks against a graph of every launch and wait, on seeded random programs."""

import itertools
import random
from typing import NamedTuple

import pytest

from rankscope_sanitizer.race.capture.access import Actor
from rankscope_sanitizer.race.capture.device_memory import DeviceMemory
from rankscope_sanitizer.race.capture.stream_order import StreamOrder
from rankscope_sanitizer.tap.extent import Extent, Overlap

STREAMS, EVENTS, MEMORY = range(3), range(3), 96


def bytes_of(extent):
    steps = itertools.product(*(range(0, count * stride, stride) for count, stride in extent.axes))
    return {extent.start + sum(step) + byte for step in steps for byte in range(extent.run)}


def random_view(chance, base, size):
    while True:
        start, run = base + chance.randrange(size), chance.randint(1, size)
        axes = ()
        for _ in range(chance.choice([0, 0, 1, 2])):
            run = min(run, chance.randint(1, 3))
            axes += ((chance.randint(2, 4), chance.randint(run + 1, 12)),)
        end = start + run + sum((count - 1) * stride for count, stride in axes)
        if end <= base + size:
            return Extent(0, base, size, start, end, run, axes, 0)


class Launch(NamedTuple):
    actor: Actor
    touched: list
    after: frozenset
    """The numbers of all launches that happen before it."""


class BruteForce:
    """Forgets nothing, and knows no clocks or ranges: only sets of launches and of bytes."""

    def __init__(self):
        self.launches, self.host = [], frozenset()
        self.streams = dict.fromkeys(STREAMS, frozenset())
        self.events = dict.fromkeys(EVENTS, frozenset())

    def launch(self, actor, touched):
        after = self.streams[actor.stream] | self.host
        touched = [(bytes_of(extent), writes) for extent, writes in touched]
        racing = {
            earlier.actor
            for number, earlier in enumerate(self.launches)
            for (theirs, wrote), (mine, writes) in itertools.product(earlier.touched, touched)
            if number not in after and (wrote or writes) and theirs & mine
        }
        self.streams[actor.stream] = after | {len(self.launches)}
        self.launches.append(Launch(actor, touched, after))
        return racing


class Program:
    """Does each random thing to both. Its allocator has one pool, which it cuts anew each time."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.order, self.truth = StreamOrder(), BruteForce()
        self.memory = DeviceMemory(self.order)
        self.tensors, self.held = {}, []
        self.outcomes = []

    def run(self):
        waits = [self.record, self.wait, self.wait_stream] * self.chance.randint(1, 6)
        actions = [self.launch] * 6 + [self.allocate, self.free, self.record_stream, self.sync]
        for _ in range(120):
            self.chance.choice(actions + waits)(self.chance.choice(STREAMS))
        return self.outcomes

    def allocate(self, _):
        base, size = self.chance.randrange(0, MEMORY, 16), self.chance.choice([16, 32, 48])
        wanted = set(range(base, base + size))
        if not any(
            wanted & set(range(at, at + length)) for at, (length, _) in self.tensors.items()
        ):
            for freed, pending in self.held:
                self.truth.host |= pending if freed & wanted else set()
            self.tensors[base] = size, set()
            self.memory.allocate(base, 0)
            self.launch(0, [(Extent(0, base, size, base, base + size, size, (), 0), True)])

    def free(self, _):
        if self.tensors:
            base = self.chance.choice(list(self.tensors))
            size, recorded = self.tensors.pop(base)
            pending = frozenset().union(*(self.truth.streams[stream] for stream in recorded))
            self.held.append((set(range(base, base + size)), pending))
            self.memory.free(base)

    def record_stream(self, stream):
        if self.tensors:
            base = self.chance.choice(list(self.tensors))
            self.tensors[base][1].add(stream)
            self.memory.record_stream(base, stream)

    def launch(self, stream, touched=None):
        if self.tensors:
            touched = touched or [
                (random_view(self.chance, base, self.tensors[base][0]), self.chance.random() < 0.4)
                for base in self.chance.choices(list(self.tensors), k=self.chance.randint(1, 2))
            ]
            actor = Actor("launch", 0, 0, stream=stream)
            races = self.memory.launch(actor, touched)
            self.outcomes.append((races, self.truth.launch(actor, touched)))

    def record(self, stream, event=None):
        event = self.chance.choice(EVENTS) if event is None else event
        self.order.record_event(event, stream)
        self.truth.events[event] = self.truth.streams[stream]

    def wait(self, stream, event=None):
        event = self.chance.choice(EVENTS) if event is None else event
        self.order.wait_event(event, stream)
        self.truth.streams[stream] |= self.truth.events[event]

    def wait_stream(self, stream):
        self.record(self.chance.choice(STREAMS), 0)
        self.wait(stream, 0)

    def sync(self, which):
        kind = self.chance.randrange(5)
        if kind == 0:
            self.order.synchronize_device()
            self.truth.host = frozenset(range(len(self.truth.launches)))
        elif kind < 3:
            self.order.synchronize_stream(which)
            self.truth.host |= self.truth.streams[which]
        else:
            self.order.synchronize_event(which)
            self.truth.host |= self.truth.events[which]


@pytest.fixture(scope="module")
def outcomes():
    return [(seed, *outcome) for seed in range(500) for outcome in Program(seed).run()]


def test_a_launch_is_reported_exactly_when_it_races(outcomes):
    assert [seed for seed, races, truth in outcomes if bool(races) != bool(truth)] == []


def test_every_partner_that_is_named_really_races(outcomes):
    assert all(race.earlier.actor in truth for _, races, truth in outcomes for race in races)


def test_the_programs_hold_races_reuses_and_correct_launches(outcomes):
    assert sum(not truth for *_, truth in outcomes) > 1000
    assert sum(bool(truth) for *_, truth in outcomes) > 1000
    assert sum(race.earlier.was_freed for _, races, _ in outcomes for race in races) > 100


def test_strided_views_overlap_exactly_when_their_bytes_do():
    chance = random.Random(0)
    for _ in range(5000):
        one, other = random_view(chance, 0, 64), random_view(chance, 0, 64)
        expected = Overlap.CERTAIN if bytes_of(one) & bytes_of(other) else Overlap.NONE
        assert one.overlap(other) is expected, (one, other)


def test_columns_of_a_tall_matrix_are_told_apart_and_other_patterns_are_only_possible():
    def strided(start, stride):
        return Extent(0, 0, 10**9, start, start + 99_999 * stride + 4, 4, ((100_000, stride),))

    assert strided(0, 16).overlap(strided(4, 16)) is Overlap.NONE
    assert strided(0, 16).overlap(strided(4, 12)) is Overlap.POSSIBLE
