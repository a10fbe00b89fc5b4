"""A Python of its own, which calls functions for us while we hold no GIL.

multiprocessing would fork our threads or run the caller's script again. Its workers, like loky's,
also import from the current folder, which may be the very input that the user was sent.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from rankscope.core.capture.identity import RUN_ID
from rankscope.core.inputs.reading import Advance

T = TypeVar("T")

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as it; it.serve()"


class WorkerProcess:
    """For one thread at a time. Whatever goes wrong with the process is an OSError."""

    def __init__(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("this program has no Python to start")
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, RUN_ID: "", "OPENBLAS_NUM_THREADS": "1"},
        )

    def call(self, function: Callable[[Advance], T], advance: Advance) -> T:
        """The function and its result must be fit for pickle."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            pickle.dump(function, requests)
            requests.flush()
            while isinstance(reply := pickle.load(replies), int):
                advance(reply)
        except (EOFError, ValueError, pickle.UnpicklingError) as error:
            raise OSError("the worker has ended") from error
        result: T = reply[0]
        return result

    def stop(self) -> None:
        """Any thread may call it, also during a `call`."""
        self._process.kill()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._process:
            self.stop()


def serve() -> None:
    def reply(value: Any) -> None:
        pickle.dump(value, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    while True:  # until our pipe closes
        reply((pickle.load(sys.stdin.buffer)(reply),))
