"""Decides, in each Python process under `rankscope run`, whether and when to record.

A process cannot know at its start whether it is a rank. One that may be gets a dump as a
candidate; the reader later tells ranks from launchers and helpers (core/dump/attempts.py).
"""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from rankscope.core.capture import identity
from rankscope.core.capture.import_hook import when_imported

_CLAIMED = "RANKSCOPE_CLAIMED"
"""The rank of the nearest recorded ancestor. A child with the same one is only its helper."""

_SPAWN_INDEX = "RANKSCOPE_SPAWN_INDEX"

_RAY_TRAIN_THREADS = "ray.train.v2._internal.execution.worker_group.thread_runner"
_RAY_WORKERS = ("workers/default_worker.py", "workers/setup_worker.py")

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


def _is_launcher() -> bool:
    words = [word for word in sys.orig_argv[1:] if not word.startswith("-")]
    return bool(words) and os.path.basename(words[0]) in _LAUNCHERS


def _is_helper() -> bool:
    if "--multiprocessing-fork" in sys.orig_argv:
        return True
    if any("multiprocessing." in word or "compile_worker" in word for word in sys.orig_argv[1:4]):
        return True
    if any(word.endswith(_RAY_WORKERS) for word in sys.orig_argv[1:4]):
        return True  # of Ray's many, only those that go on to train are ranks
    return os.environ.get(_CLAIMED) == _claim()


def _claim() -> str:
    return f"{os.environ.get('RANK')} {os.environ.get('LOCAL_RANK')}"


def _record(**facts: object) -> None:
    from rankscope import sessions
    from rankscope.core.capture.settings import Settings

    if sessions.current:
        return
    try:
        settings = Settings.from_environment()
    except ValueError as error:
        sessions.warn_once(f"{error}. Training goes on without being recorded.")
        return
    output = os.path.abspath(settings.output)  # the job may change its directory
    if session := sessions.begin(dataclasses.replace(settings, output=output)):
        session.describe_changes(**facts)
        os.environ[identity.ANCESTORS] = " ".join(
            [*session.process["ancestors"], session.process["token"]]
        )
        if "RANK" in os.environ or "LOCAL_RANK" in os.environ:
            os.environ[_CLAIMED] = _claim()


def _watch_init_process_group() -> None:
    """Whatever joins a process group is a rank, even if it looked like a helper."""
    from rankscope import sessions
    from rankscope_flight_recorder.capture.group_setup import modules_that_import

    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None:
        return
    original = c10d.init_process_group

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        if not sessions.current:
            _record()
            if sessions.current:  # again from the top, through the hooks that this has added
                return c10d.init_process_group(*args, **kwargs)
        return original(*args, **kwargs)

    for module in modules_that_import("init_process_group", original):
        module.init_process_group = init_process_group


def _watch_multiprocessing() -> None:
    """Its children catch their own exceptions, and forked ones run no exit handlers."""
    process_class = sys.modules["multiprocessing.process"].BaseProcess
    bootstrap, start = process_class._bootstrap, process_class.start

    @functools.wraps(bootstrap)
    def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            os.environ.pop(_SPAWN_INDEX, None)
            if (index := _spawn_index(process)) is not None:
                _record(rank=None, spawn_index=index)
            process.run = _watched(process.run)
        return bootstrap(process, *args, **kwargs)

    @functools.wraps(start)
    def announced_start(process: Any) -> None:
        # A spawned child imports torch and the script before `_bootstrap`, which can take minutes.
        is_spawned = getattr(process, "_start_method", None) == "spawn"
        if is_spawned and (index := _spawn_index(process)) is not None:
            os.environ[_SPAWN_INDEX] = str(index)
        try:
            start(process)
        finally:
            os.environ.pop(_SPAWN_INDEX, None)

    process_class._bootstrap, process_class.start = _bootstrap, announced_start


def _spawn_index(process: Any) -> int | None:
    """Its index among the processes of `torch.multiprocessing.spawn`, if it is one."""
    target, args = getattr(process, "_target", None), list(getattr(process, "_args", ()))
    is_torchs = getattr(target, "__module__", None) == "torch.multiprocessing.spawn"
    return args[1] if is_torchs and len(args) > 1 and type(args[1]) is int else None


def _watched(run: Callable[[], None]) -> Callable[[], None]:
    def watched() -> None:
        try:
            run()
        except BaseException as error:
            if session := _session():
                session.raised.emit(error)
            raise
        finally:
            if _session():
                sys.modules["rankscope.sessions"].finish_at_exit()

    return watched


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
        session.describe(main_thread=threading.get_native_id())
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
