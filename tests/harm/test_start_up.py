"""What `run` does to each Python that a job starts, before that Python's first line."""

import shlex
import subprocess
import sys

import pytest
from support.jobs import finish, write_script
from support.live_jobs import AS_RANK

import rankscope
from rankscope.core.capture.settings import Settings
from rankscope.launch.job import recording_environment

OWN_MODULES = ("platform", "json", "signal", "hashlib", "token", "inspect", "random", "socket")


def recording(folder, **extra):
    """The variables that `run` adds, without the second that it takes."""
    settings = Settings(str(folder / "dumps"), disable=("watcher",), dump_mib=2)
    return {**recording_environment([], settings, "run"), **AS_RANK, **extra}


@pytest.mark.parametrize("how", ["beside the script", "on PYTHONPATH", "added later", "spawned"])
def test_a_script_gets_its_own_modules_and_is_still_recorded(tmp_path, how):
    folder = tmp_path if how in ("beside the script", "spawned") else tmp_path / "library"
    folder.mkdir(exist_ok=True)
    # multiprocessing needs the real ones of the others.
    names = ("platform", "inspect", "json") if how == "spawned" else OWN_MODULES
    for name in names:
        write_script(folder, "MINE = True", f"{name}.py")
    source = f"""
    import sys
    {"sys.path.insert(0, 'library')" if how == "added later" else ""}
    def main():
        print(all(__import__(name).MINE for name in {names}))
    if __name__ == "__main__" and {how == "spawned"}:
        import multiprocessing
        multiprocessing.get_context("spawn").Process(target=main).start()
    elif __name__ == "__main__":
        main()
    """
    script = write_script(tmp_path, source)
    env = recording(tmp_path)
    if how == "on PYTHONPATH":
        env["PYTHONPATH"] += f":{folder}"
    job = finish([sys.executable, script], script, env)
    assert (job.status, job.stdout, job.stderr) == (0, "True\n", "")
    run = job.load()
    assert run.ranks[0].ending.exit_code == 0 and not run.gaps


def test_the_job_and_we_share_one_copy_of_the_standard_library(tmp_path):
    source = """
    import enum, json.decoder, sys, threading, typing
    ours = sys.modules["rankscope.core.capture.session"]
    assert ours.json is json and issubclass(ours.identity.Standing, enum.Enum)
    assert json.__spec__.origin == json.__file__ and json.decoder is sys.modules["json.decoder"]
    threading.Timer(0, print, ["joined"]).start()
    """
    script = write_script(tmp_path, source)
    job = finish([sys.executable, script], script, recording(tmp_path))
    assert (job.status, job.stdout, job.stderr) == (0, "joined\n", "")
    module = finish([sys.executable, "-m", "platform", "--terse"], script, recording(tmp_path))
    assert module.status == 0 and module.stdout.startswith("Linux")


def test_a_python_without_rankscope_prints_nothing_of_ours(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    script = write_script(tmp_path, "print(42)")
    job = finish([tmp_path / "bare/bin/python", script], script, recording(tmp_path))
    assert (job.status, job.stdout, job.stderr) == (0, "42\n", "") and not job.dumps.exists()


@pytest.mark.parametrize("name", ["train_multiprocessing.py", "compile_worker.py"])
def test_a_script_is_no_helper_for_its_name(tmp_path, name):
    script = write_script(tmp_path, "", name)
    job = finish([sys.executable, "-W", "ignore", script, name], script, recording(tmp_path))
    assert list(job.load().ranks) == [0]


def test_recording_reaches_a_host_through_a_launcher_that_drops_our_variables(tmp_path):
    """DeepSpeed's exports those that begin with PYTHON, in a shell command."""
    kept = {name: value for name, value in recording(tmp_path).items() if name.startswith("PYTHON")}
    exports = "".join(f"export {name}={value}; " for name, value in (kept | AS_RANK).items())
    script = write_script(tmp_path, "")
    finish(["sh", "-c", exports + shlex.join([sys.executable, str(script)])], script)
    assert list(rankscope.load(tmp_path / "dumps").ranks) == [0]


def test_a_module_that_we_wait_for_keeps_its_own_spec(tmp_path):
    """The empty torch.py stands in for torch, whose import takes seconds."""
    write_script(tmp_path, "SEEN = type(__spec__.loader).__name__", "torch.py")
    source = """
    import importlib.util, pickle
    pickle.loads(pickle.dumps(importlib.util.find_spec("torch")))
    import torch
    spec = pickle.loads(pickle.dumps(torch.__spec__))
    print(torch.SEEN, type(spec.loader).__name__, sorted(vars(torch.__loader__)))
    """
    script = write_script(tmp_path, source)
    job = finish([sys.executable, script], script, recording(tmp_path))
    assert job.stdout == "SourceFileLoader SourceFileLoader ['name', 'path']\n", job.stderr
