"""Our reading of the interpreter's frames, against its own. It needs no torch."""

import json
import signal

import pytest
from support.jobs import run_script

JOB = """
import asyncio, ctypes, json, sys, threading, time, traceback
import rankscope

expected = {}

def own_view(frame):
    return [(one.f_code.co_filename, line, one.f_code.co_name)
            for one, line in traceback.walk_stack(frame)]

def mark(name):
    with rankscope.span(name):
        expected[name] = own_view(sys._getframe(1))

class Thing:
    def __init__(self, name):
        name and mark(name)
    @property
    def size(self):
        self.name and mark(self.name)
    def __getitem__(self, name):
        name and mark(name)

def constructor(name):
    Thing(name)

def attribute(name):
    thing = Thing(None)
    thing.name = name
    thing.size

def subscript(name):
    Thing(None)[name]

def generator(name):
    def inner():
        yield
        yield name and mark(name)
    def outer():
        yield from inner()
    for _ in outer():
        pass

def coroutine(name):
    async def inner():
        await asyncio.sleep(0)
        name and mark(name)
    async def outer():
        await inner()
    running = outer()
    running.send(None)
    try:
        running.send(None)
    except StopIteration:
        pass

def comprehension(name):
    [mark(one)
     for one in [name] if one]

def through_c(name):
    sorted(
        [name],
        key=lambda one: one and mark(one),
    )

def handler(name):
    try:
        raise KeyError
    except KeyError:
        name and mark(name)

with rankscope.profile("dumps"):
    for scene in SCENES:
        for _ in range(300):  # until the interpreter has specialised its instructions
            globals()[scene](None)
        globals()[scene](scene)
    sys.settrace(lambda *_: sys.gettrace())  # which rewrites them once more
    generator("traced")
    sys.settrace(None)

    def parked():
        number = threading.get_native_id()
        expected["worker"] = number, own_view(sys._getframe()); never.acquire()  # on one line

    never = threading.Lock()
    never.acquire()
    threading.Thread(target=parked, daemon=True).start()
    def is_sampled():
        threads = rankscope.load("dumps").ranks[0].threads
        place = expected["worker"][1][0]
        # The main thread can be the later one: a read that its moving frames tore is dropped.
        return len(threads) > 1 and any(one.stack and one.stack[0][:3] == place for one in threads)
    while "worker" not in expected or not is_sampled():
        time.sleep(0.05)
    print(json.dumps(expected), flush=True)
    ctypes.string_at(0)  # fault
"""
SCENES = (
    "constructor",
    "attribute",
    "subscript",
    "generator",
    "coroutine",
    "comprehension",
    "through_c",
    "handler",
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    source = f"SCENES = {SCENES}{JOB}"
    job = run_script(
        tmp_path_factory.mktemp("stacks"), source, env={"RANKSCOPE_DISABLE": "watcher"}
    )
    assert job.status == -signal.SIGSEGV, job.stderr
    return job


@pytest.fixture(scope="module")
def run(job):
    return job.load()


def as_lists(stack):
    return [list(frame[:3]) for frame in stack]


@pytest.mark.parametrize("scene", [*SCENES, "traced"])
def test_a_threads_own_stack_is_what_python_says(job, run, scene):
    spans = run.ranks[0].spans
    (stack,) = spans["stack"][spans["name"] == run.strings.find(scene)]
    innermost, *callers = run.stacks[stack]
    assert innermost.line == job.line("with rankscope.span")
    assert as_lists(callers) == json.loads(job.stdout)[scene]


def test_a_sampled_thread_has_the_kernels_id_and_pythons_stack(job, run):
    number, stack = json.loads(job.stdout)["worker"]
    threads = {one.id: one for one in run.ranks[0].threads}
    assert threads.keys() == {run.ranks[0].process.pid, number}
    assert as_lists(threads[number].stack) == stack


def test_a_fatal_signal_has_its_line(job, run):
    assert run.ranks[0].ending.stack[-1].line == job.line("# fault")
