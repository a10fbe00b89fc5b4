"""What the dump says of each way in which a script can end."""

import signal

import pytest
from support.jobs import record_ranks
from support.scenes import play

from rankscope.core.model.frames import user_frame
from rankscope.core.model.process import Fate

PRELUDE = """
import logging, os, signal, sys, threading, traceback, rankscope
from sys import exit as taken_early
def train():
    {}["label"]  # raises
"""

# The source, and the fate, status and error type or message. Its line is marked "# here".
EXITS = {
    "sys.exit(0)": ("sys.exit(0)  # here", 0, ""),
    "by an earlier name": ("taken_early(3)  # here", 3, ""),
    "raise SystemExit": ("def stop():\n  raise SystemExit(4)  # here\nstop()", 4, ""),
    "the bare class": ("raise SystemExit  # here", 0, ""),
    "exit()": ("exit(5)  # here", 5, ""),
    "os._exit": ("os._exit(6)  # here", 6, ""),
    "with a text": ("sys.exit('no data')  # here", 1, "no data"),
    "through a finally": (
        "def stop():\n  sys.exit(2)  # here\ntry:\n  stop()\nfinally:\n  pass",
        2,
        "",
    ),
    "passed on": (
        "try:\n  sys.exit(2)  # here\nexcept SystemExit as stop:\n  sys.exit(stop.code)",
        2,
        "",
    ),
    "0 while handling": ("try:\n  train()\nexcept KeyError:\n  sys.exit(0)  # here", 0, ""),
    "an error that was never shown": (
        "try:\n  train()\nexcept KeyError:\n  pass\nsys.exit(1)  # here",
        1,
        "",
    ),
    "an error shown steps ago": (
        """
try:
    train()
except KeyError:
    traceback.print_exc()
with rankscope.profile() as recording:
    recording.step()
sys.exit(1)  # here
""",
        1,
        "",
    ),
    "a request that was caught": ("try:\n  sys.exit(2)\nexcept SystemExit:\n  pass", 0, ""),
    "a thread's": ("thread = threading.Thread(target=lambda: sys.exit(0))\nthread.start()", 0, ""),
}
CRASHES = {
    "uncaught": "train()",
    "under another hook": "sys.excepthook = lambda *_: None\ntrain()",
    "handled": "try:\n  train()\nexcept KeyError:\n  sys.exit(1)",
    "handled, then os._exit": "try:\n  train()\nexcept KeyError:\n  os._exit(1)",
    "handled, then raise": "try:\n  train()\nexcept KeyError:\n  raise SystemExit(1) from None",
    "printed": "try:\n  train()\nexcept KeyError:\n  traceback.print_exc()\nsys.exit(1)",
    "logged in main": """
def main():
    try:
        train()
    except KeyError:
        logging.exception("failed")
        return 1
sys.exit(main())
""",
}
OTHERS = {
    "from": "try:\n  train()\nexcept KeyError as error:\n  raise ValueError('outer') from error",
    "during": "try:\n  train()\nfinally:\n  raise ValueError('outer')",
    "from None": "try:\n  train()\nexcept KeyError:\n  raise ValueError('outer') from None",
    "ctrl-c": "try:\n  raise KeyboardInterrupt\nexcept KeyboardInterrupt:\n  exit(1)",
    "SIGUSR2": "os.kill(os.getpid(), signal.SIGUSR2); signal.pause()",
    "SIGALRM": "signal.setitimer(signal.ITIMER_REAL, 0.001); signal.pause()",
    "exec": "os.execv('/bin/true', ['true'])",
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    sources = {name: source for name, (source, _, _) in EXITS.items()} | CRASHES | OTHERS
    scripts = {name: PRELUDE + source for name, source in sources.items()}
    return play(tmp_path_factory.mktemp("endings"), scripts)


def ending_of(job):
    return job.load().ranks[0].ending


@pytest.mark.parametrize("name", EXITS)
def test_an_exit_has_its_status_and_its_line(scenes, name):
    source, status, message = EXITS[name]
    ending = ending_of(scenes[name])
    assert (ending.fate, ending.exit_code, ending.message) == (Fate.EXITED, status, message)
    if "# here" in source:
        assert user_frame(ending.stack).line == scenes[name].line("# here")
    else:
        assert ending.stack == ()


@pytest.mark.parametrize("name", CRASHES)
def test_the_error_behind_a_failure_is_the_ending(scenes, name):
    ending = ending_of(scenes[name])
    assert (ending.fate, ending.error_type, ending.exit_code) == (Fate.EXCEPTION, "KeyError", 1)
    assert user_frame(ending.stack).line == scenes[name].line("# raises")


@pytest.mark.parametrize(("name", "is_stated"), [("from", True), ("during", False)])
def test_a_chain_gives_its_innermost_error(scenes, name, is_stated):
    ending = ending_of(scenes[name])
    inner = ending.inner_error
    assert (ending.message, inner.error_type, inner.is_stated) == ("outer", "KeyError", is_stated)
    assert user_frame(inner.stack).line == scenes[name].line("# raises")
    assert ending_of(scenes["from None"]).inner_error is None


def test_a_ctrl_c_that_is_turned_into_an_exit_is_still_a_ctrl_c(scenes):
    assert ending_of(scenes["ctrl-c"]).error_type == "KeyboardInterrupt"


@pytest.mark.parametrize("name", ["SIGUSR2", "SIGALRM"])
def test_any_fatal_signal_is_recorded_as_itself(scenes, name):
    ending = ending_of(scenes[name])
    assert (ending.fate, ending.signal) == (Fate.SIGNAL, signal.Signals[name])


def test_an_exec_is_no_crash(scenes):
    assert ending_of(scenes["exec"]).fate is Fate.DETACHED and not scenes["exec"].findings()


def test_a_checkpoint_error_that_torch_raises_on_all_ranks_names_its_origin(tmp_path):
    source = """
    import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            if dist.get_rank() == 2:
                raise OSError("No space left")  # culprit
            return super().write_data(plan, planner)

    def main(rank, world_size):
        group = dist.new_group([1, 2])
        if rank:
            dcp.save({"w": torch.ones(4)}, storage_writer=Writer("saved"), process_group=group)
    """
    job = record_ranks(tmp_path, source, ranks=3)
    raised = [rank.ending for rank in job.load() if rank.ending.fate is Fate.EXCEPTION]
    assert raised
    for ending in raised:
        inner = ending.inner_error
        assert (ending.error_type, inner.error_type) == ("CheckpointException", "OSError")
        assert (inner.ranks, user_frame(inner.stack).line) == ((2,), job.line("# culprit"))
