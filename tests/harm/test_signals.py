"""A signal does to a recorded job what it does to the same job unrecorded."""

import os
import shlex
import signal
import sys

import pytest
from support.jobs import JOB_LIMIT_S, started, under_run, write_script
from support.live_jobs import AS_RANK, ask, live_job
from support.scenes import play

import rankscope
from rankscope.core.capture.stalls import unless_stalled
from rankscope.core.model.process import Fate

SCENE = """
import contextlib, ctypes, faulthandler, gc, os, signal, sys, threading
from signal import SIGALRM, SIGINT, SIGTERM, SIGUSR1, raise_signal
import rankscope
signal.signal(SIGINT, signal.default_int_handler)  # a shell's background job ignores it
os.environ.update(RANKSCOPE_DISABLE="watcher", RANKSCOPE_DUMP_MIB="2")
recording = {recording}
say = lambda *_: print("handled", flush=True)
"""

# The source, the exit status, and how the dump says that the process ended.
SCENES = {
    "ctrl-c": ("with recording: raise_signal(SIGINT)", -signal.SIGINT, Fate.EXCEPTION),
    "sigterm": ("with recording: raise_signal(SIGTERM)", -signal.SIGTERM, Fate.SIGNAL),
    "sigterm while the gil is stuck": (
        """
with recording:
    ctypes.PyDLL(None).system(b"kill -TERM $PPID; exec sleep 1 >&- 2>&-")
    say()
""",
        -signal.SIGTERM,
        Fate.SIGNAL,
    ),
    "own handlers before, inside and after": (
        """
signal.signal(SIGUSR1, say)
with recording:
    print(signal.signal(SIGTERM, say), signal.getsignal(SIGUSR1) is say)
    raise_signal(SIGUSR1), raise_signal(SIGTERM)
raise_signal(SIGUSR1), raise_signal(SIGTERM)
signal.signal(SIGTERM, signal.SIG_DFL)
with recording:
    raise_signal(SIGTERM)
""",
        -signal.SIGTERM,
        Fate.SIGNAL,
    ),
    "an ignored sigterm": (
        "signal.signal(SIGTERM, signal.SIG_IGN)\nwith recording: raise_signal(SIGTERM)",
        0,
        Fate.EXITED,
    ),
    "a signal that the job waits for": (
        """
with recording:
    signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])
    os.kill(os.getpid(), SIGTERM)
    print(signal.sigwait([SIGTERM]))
""",
        0,
        Fate.EXITED,
    ),
    "faulthandler enabled inside": (
        """
with recording:
    faulthandler.enable()
    faulthandler.register(SIGUSR1, all_threads=False)
    raise_signal(SIGUSR1)
    say()
with recording:
    ctypes.string_at(0)
""",
        -signal.SIGSEGV,
        Fate.SIGNAL,
    ),
    "faulthandler that chains": (
        "with recording:\n  faulthandler.register(SIGTERM, chain=True)\n  raise_signal(SIGTERM)",
        -signal.SIGTERM,
        Fate.SIGNAL,
    ),
    "the job's own bus error": (
        """
import mmap
with recording, open("own", "w+b") as file:
    file.truncate(4096)
    view = mmap.mmap(file.fileno(), 4096)
    file.truncate(0)
    view[0]
""",
        -signal.SIGBUS,
        Fate.SIGNAL,
    ),
    "ctrl-c during a garbage collection": (
        """
import functools, weakref
class Cycle: pass
cycle = Cycle()
cycle.itself = cycle
interrupt = ctypes.CDLL(None).kill  # native, so that no handler runs inside the callback
interrupt.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.py_object]
with recording:
    reference = weakref.ref(cycle, functools.partial(interrupt, os.getpid(), SIGINT))
    del cycle
    gc.collect()
    say()
""",
        -signal.SIGINT,
        Fate.EXCEPTION,
    ),
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    scripts = {
        (name, is_recorded): SCENE.format(recording=recording) + source
        for name, (source, _, _) in SCENES.items()
        for is_recorded, recording in enumerate(
            ["contextlib.nullcontext()", "rankscope.profile('dumps')"]
        )
    }
    return play(tmp_path_factory.mktemp("signals"), scripts, recorded=False)


def seen(job):
    lines = job.stderr.replace(str(job.script), "").split("\n")
    return job.status, job.stdout, [line for line in lines if " 0x" not in line]


@pytest.mark.parametrize("scene", SCENES)
def test_it_ends_as_it_would_without_us(scenes, scene):
    _, status, fate = SCENES[scene]
    plain, recorded = scenes[scene, False], scenes[scene, True]
    assert seen(recorded) == seen(plain) and plain.status == status
    assert recorded.load().ranks[0].ending.fate is fate


COUNTING = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
for line in sys.stdin:
    print("ready", flush=True)
sys.exit(3)
"""


def test_under_run_each_signal_arrives_once_however_it_was_addressed(tmp_path):
    # Run as a shell's background job, the tests would hand on an ignored SIGINT.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with live_job(tmp_path, COUNTING, run=(), env=AS_RANK) as job:
        signal.signal(signal.SIGINT, earlier)
        assert ask(job) == "ready"
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            for send in (os.killpg, os.kill):
                send(job.pid, number)
                assert job.stdout.readline() == f"{number}\n"
                os.kill(job.pid, signal.SIGUSR2)  # a second one would come before this
                assert job.stdout.readline() == f"{signal.SIGUSR2}\n"
        assert job.communicate()[0] == "" and job.returncode == 3
    assert rankscope.load(tmp_path / "dumps").ranks[0].ending.exit_code == 3


def test_run_reports_the_status_that_the_jobs_handler_chose(tmp_path):
    source = """
    import signal, sys
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print(flush=True)
    input()
    """
    with live_job(tmp_path, source, run=(), env=AS_RANK) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait() == 0 and "No problem found" in job.stderr.read()


def test_a_rank_on_a_stalled_mount_dies_of_sigterm(tmp_path, faults):
    source = """
    import ctypes, rankscope
    with rankscope.profile("dumps"):
        ctypes.PyDLL(None).wait_killably()
    """
    with live_job(tmp_path, source, env={**faults, "RANKSCOPE_DISABLE": "watcher"}) as job:
        assert job.stdout.readline() == "stalled\n"
        job.terminate()
        assert job.wait(JOB_LIMIT_S) == -signal.SIGTERM
    assert rankscope.load(tmp_path / "dumps").ranks[0].ending.signal == signal.SIGTERM


def test_ctrl_c_stops_a_shells_loop(tmp_path):
    script = write_script(tmp_path, "import signal; print(flush=True); signal.pause()")
    loop = f"for _ in 1 2; do {shlex.join(under_run([sys.executable, str(script)]))}; done"
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with started(["bash", "-c", loop], tmp_path, AS_RANK) as shell:
        signal.signal(signal.SIGINT, earlier)
        shell.stdout.readline()
        os.killpg(shell.pid, signal.SIGINT)
        assert (shell.stdout.readline(), shell.wait()) == ("", -signal.SIGINT)


def test_work_on_a_folder_takes_no_signal(tmp_path):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    blocked = unless_stalled(tmp_path, lambda: signal.pthread_sigmask(signal.SIG_BLOCK, ()))
    assert blocked == signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == before
