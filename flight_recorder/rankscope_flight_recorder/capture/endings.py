"""Records how the process ends: its exception, its fatal signal or its exit status."""

import _sitebuiltins
import builtins
import os
import sys
import types
from typing import Any, cast

from rankscope.core.capture.source import Source, forwarding

_LONGEST_MESSAGE = 4000


class Endings(Source):
    name = "endings"
    description = "the exception, signal or exit that ended the rank"
    needs_torch = False

    def start(self) -> None:
        from rankscope._native import capture

        self._capture = capture
        capture.watch_endings()
        self.on_stop(capture.unwatch_signals)
        self.subscribe(self.session.raised, self._record)
        self.patch(sys, "excepthook", forwarding(sys.excepthook, self.guard(self._uncaught)))
        requested = self.guard(self._exit_requested)
        self.patch(sys, "exit", forwarding(sys.exit, requested))
        quitter = _sitebuiltins.Quitter  # the class of `exit` and `quit`
        self.patch(quitter, "__call__", forwarding(quitter.__call__, requested))
        self.patch(os, "_exit", forwarding(os._exit, self.guard(self._exiting_at_once)))

    def _uncaught(self, kind: object, error: BaseException, _: types.TracebackType | None) -> None:
        self.session.raised.emit(error)

    def _exit_requested(self, *_: object, **__: object) -> None:
        self._capture.note_exit_request()

    def _exiting_at_once(self, status: int) -> None:
        self._capture.note_exit_request()
        self._capture.note_exit(status & 255)

    def _record(self, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            # mp.spawn, like many a script, answers an exception with `sys.exit(1)`.
            if not error.code or not error.__context__:
                return
            error = error.__context__
        # A task group's own traceback ends in the library. Its first member failed first.
        while isinstance(error, getattr(builtins, "BaseExceptionGroup", ())):
            error = cast(Any, error).exceptions[0]
        try:
            message = str(error)[:_LONGEST_MESSAGE]
        except Exception:
            message = ""
        self.session.note(
            "exception",
            type=type(error).__name__,
            message=message,
            stack=self.session.intern_traceback(error.__traceback__),
        )
