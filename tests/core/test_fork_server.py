"""A forked test job must not be able to tell that it is one."""

import json
import signal

import pytest
from support.forked_process import is_supported
from support.jobs import record_script, run_script
from support.live_jobs import ask, live_job

pytestmark = pytest.mark.skipif(not is_supported(), reason="no job is forked on this system")

# It only mentions torch, so that the new interpreter to compare with is quick.
SELF_PORTRAIT = """
import atexit, json, os, signal, sys, threading, traceback

class Farewell:
    def __del__(self, write=os.write):
        write(2, b"finalized")

farewell = Farewell()
atexit.register(print, "exit handler", file=sys.stderr)
print(json.dumps({
    "was_forked": "torch" in sys.modules,
    "program": [__name__, __file__, sys.argv, sys.orig_argv, sys.path, os.getcwd()],
    "stack": [frame.name for frame in traceback.extract_stack()],
    "variable": os.environ["COLOUR"],
    "thread": threading.main_thread().native_id == os.getpid(),
    "leads": os.getpgrp() == os.getpid(),
    "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
}))
1 / 0
"""


@pytest.mark.parametrize("start", [run_script, record_script])
def test_a_forked_job_starts_and_ends_as_a_new_interpreter_does(tmp_path, start):
    portraits = {}
    for fresh in (True, False):
        job = start(tmp_path, SELF_PORTRAIT, env={"COLOUR": "red"}, fresh=fresh)
        portrait = json.loads(job.stdout)
        assert portrait.pop("was_forked") is not fresh
        last_words, finalized, _ = job.stderr.partition("finalized")
        assert finalized and "ZeroDivisionError" in last_words and "exit handler" in last_words
        portraits[fresh] = portrait, last_words, job.status
    assert portraits[False] == portraits[True]


@pytest.mark.parametrize(("run", "status"), [(None, -signal.SIGTERM), ((), -signal.SIGTERM)])
def test_a_forked_job_reads_its_input_and_gets_signals(tmp_path, run, status):
    with live_job(tmp_path, "import torch; print(input(), flush=True); input()", run=run) as job:
        assert ask(job, "hello") == "hello"
        assert job.poll() is None
        job.terminate()
        assert job.wait() == status


def test_forked_jobs_draw_different_random_numbers(tmp_path):
    source = "import torch; print(torch.rand(4).tolist())"
    assert run_script(tmp_path, source).stdout != run_script(tmp_path, source).stdout
