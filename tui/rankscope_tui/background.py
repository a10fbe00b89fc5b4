"""Runs slow work off the event loop."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from textual.dom import DOMNode

T = TypeVar("T")


def start(
    node: DOMNode, work: Callable[[], Coroutine[Any, Any, None]], *, replacing: str = ""
) -> None:
    """Cancels the node's earlier work of the name `replacing`."""
    node.run_worker(work, group=replacing or "default", exclusive=bool(replacing))  # type: ignore[arg-type]


async def in_background(
    work: Callable[[], T], lock: "threading.Lock | None" = None, *, must_finish: bool = False
) -> T:
    """Unlike Textual's thread workers, it does not make quitting wait for a long load.

    Work that is cancelled while it waits for the lock never starts.
    """
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        with lock or contextlib.nullcontext():
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

    threading.Thread(target=run, name="rankscope-tui", daemon=not must_finish).start()
    return await asyncio.wrap_future(future)
