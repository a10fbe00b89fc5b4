"""Decides, in each Python process under `rankscope run`, whether and when to record.

A process cannot know at its start whether it is a rank. One that may be gets a dump as a
candidate; the reader later tells ranks from launchers and helpers (core/dump/roles.py).
"""

import _thread
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from rankscope.core.capture import identity
from rankscope.core.capture.import_hook import hide_this_frame, when_imported
from rankscope.core.capture.shadowing import standard_library_first

_CLAIMED = "RANKSCOPE_CLAIMED"
"""The rank and pid of the nearest recorded ancestor. A child of that rank is only its helper."""

_SPAWN_INDEX = "RANKSCOPE_SPAWN_INDEX"

_RAY_TRAIN_THREADS = "ray.train.v2._internal.execution.worker_group.thread_runner"
_HELPER_SCRIPTS = (
    "/torch/_inductor/compile_worker/__main__.py",
    # Of Ray's many workers, only those that go on to train are ranks.
    "/workers/default_worker.py",
    "/workers/setup_worker.py",
)

_LAUNCHERS = {
    "torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed",
    "deepspeed.launcher.launch", "rankscope",
}  # fmt: skip


@functools.cache
def arm() -> None:
    """Public as Ray's `worker_process_setup_hook`, which may come on top of `rankscope run`."""
    when_imported(_RAY_TRAIN_THREADS, _watch_ray_train)
    when_imported("multiprocessing.process", _watch_multiprocessing)
    when_imported("torch", _watch_init_process_group)
    index = os.environ.pop(_SPAWN_INDEX, None)
    if index and "--multiprocessing-fork" in sys.orig_argv:
        _record(rank=None, spawn_index=int(index))
        return
    if _is_launcher() or _is_helper():
        return
    if "RANK" in os.environ:
        _record()  # at once, so that a rank that hangs in its imports has a dump
    elif (local_rank := os.environ.get("LOCAL_RANK", "")).isdecimal() and int(local_rank):
        _record(rank=None, world_size=None, local_rank=int(local_rank))  # as Lightning starts them
    else:
        when_imported("torch", _record)


def _main_program() -> str:
    """The script, the module after `-m` or the code after `-c`."""
    position = len(sys.orig_argv) - len(sys.argv)
    return sys.orig_argv[position] if 0 < position < len(sys.orig_argv) else ""


def _is_launcher() -> bool:
    return os.path.basename(_main_program()) in _LAUNCHERS


def _is_helper() -> bool:
    program = _main_program()
    if "--multiprocessing-fork" in sys.orig_argv or program.endswith(_HELPER_SCRIPTS):
        return True
    if program.startswith(("from multiprocessing.resource_tracker", "from multiprocessing.fork")):
        return True
    rank, _, pid = os.environ.get(_CLAIMED, "").partition(" in ")
    return rank == _own_rank() and pid != str(os.getpid())  # after `os.execv` it is still the rank


def _own_rank() -> str:
    return f"{os.environ.get('RANK')} {os.environ.get('LOCAL_RANK')}"


def _record(**facts: object) -> None:
    if _session():
        return
    with standard_library_first():
        from rankscope import sessions

        session = sessions.begin_from_environment()
    if session:
        session.describe_changes(**facts)
        ancestors = [*session.process["ancestors"], session.process["token"]]
        os.environ[identity.ANCESTORS] = " ".join(ancestors)
        if "RANK" in os.environ or "LOCAL_RANK" in os.environ:
            os.environ[_CLAIMED] = f"{_own_rank()} in {os.getpid()}"


def _watch_init_process_group() -> None:
    """Whatever joins a process group is a rank, even if it looked like a helper."""
    with standard_library_first():
        from rankscope_flight_recorder.capture.group_setup import modules_that_import

    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None:
        return
    original = c10d.init_process_group

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        try:
            if not _session():
                _record()
                if _session():  # again from the top, through the hooks that this has added
                    return c10d.init_process_group(*args, **kwargs)
            return original(*args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise

    for module in modules_that_import("init_process_group", original):
        module.init_process_group = init_process_group


def _watch_multiprocessing() -> None:
    """Its children may be ranks, and forked ones run no exit handlers.

    Only the class is touched. Whatever is put on a `Process` object is pickled with it.
    """
    process_class = sys.modules["multiprocessing.process"].BaseProcess
    bootstrap, start = process_class._bootstrap, process_class.start

    @functools.wraps(bootstrap)
    def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            os.environ.pop(_SPAWN_INDEX, None)
            if (index := _spawn_index(process)) is not None:
                # Under `forkserver` the launcher, whose signals stop it, is not its parent.
                _record(rank=None, spawn_index=index, parent_pid=process._parent_pid)
        status = bootstrap(process, *args, **kwargs)
        if _session():
            sys.modules["rankscope.sessions"].finish_at_exit(status)
        return status

    @functools.wraps(start)
    def announced_start(process: Any) -> None:
        # A spawned child imports torch and the script before `_bootstrap`, which can take minutes.
        is_spawned = getattr(process, "_start_method", None) == "spawn"
        if is_spawned and (index := _spawn_index(process)) is not None:
            os.environ[_SPAWN_INDEX] = str(index)
        try:
            start(process)
        except BaseException as error:
            hide_this_frame(error)
            raise
        finally:
            os.environ.pop(_SPAWN_INDEX, None)

    process_class._bootstrap, process_class.start = _bootstrap, announced_start


def _spawn_index(process: Any) -> int | None:
    """Its index among the processes of `torch.multiprocessing.spawn`, if it is one."""
    target, args = getattr(process, "_target", None), list(getattr(process, "_args", ()))
    is_torchs = getattr(target, "__module__", None) == "torch.multiprocessing.spawn"
    return args[1] if is_torchs and len(args) > 1 and type(args[1]) is int else None


def _watch_ray_train() -> None:
    """It trains on a thread of its own, catches the exception, and in the end kills the process."""
    with contextlib.suppress(AttributeError):
        runner_class = sys.modules[_RAY_TRAIN_THREADS].ThreadRunner
        run = runner_class.run

        @functools.wraps(run)
        def recorded_run(runner: Any, target: Callable[[], object]) -> None:
            # A worker's first runner trains. Later ones only probe its health.
            runner_class.run = run
            run(runner, functools.wraps(target)(lambda: _as_the_rank(target)))

        runner_class.run = recorded_run


def _as_the_rank(train: Callable[[], object]) -> object:
    from rankscope import sessions

    if "torch" in sys.modules:
        _record()
    if session := sessions.current:
        session.describe(main_thread=_thread.get_native_id())
        session.raise_standing(identity.Standing.TRAINING)
    try:
        return train()
    except BaseException as error:
        if session:
            session.raised.emit(error)
        raise
    finally:
        sessions.end()


def _session() -> Any:
    return getattr(sys.modules.get("rankscope.sessions"), "current", None)
