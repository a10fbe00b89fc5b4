"""Records how the process ends: its exception, its fatal signal or its exit status."""

import sys
import time
from types import CodeType, FrameType
from typing import Any, NamedTuple

from rankscope.core.capture.source import Source
from rankscope.core.model.ending_notes import ExecRequested, ExitRequested, Raised
from rankscope.core.model.frames import Frame
from rankscope_flight_recorder.capture.error_chains import ErrorChain, chain_of, text_of

_SHOWN_ERROR_COUNTS_FOR_S = 60


class _ShownError(NamedTuple):
    chain: ErrorChain
    catchers: tuple[CodeType, ...]
    """The code that caught it, and that code's caller."""
    progress: object
    time: float


class Endings(Source):
    name = "endings"
    description = "the exception, signal or exit that ended the rank"
    needs_torch = False

    def start(self) -> None:
        from rankscope._native import capture, exits

        self._capture = capture
        self._shown: _ShownError | None = None
        capture.watch_endings()
        self.on_stop(capture.unwatch_signals)
        self.subscribe(self.session.raised, self._raised)
        exits.observe(self.guard(self._observe))
        self.on_stop(lambda: exits.observe(None))

    def _observe(self, event: str, subject: Any) -> None:
        """The events are those of native/exits/bindings.cpp."""
        if event == "error_shown":
            self._error_shown(subject)
        elif event == "uncaught":
            if not hasattr(sys, "ps1"):  # a prompt goes on after an error
                self.session.raised.emit(subject)
        elif event == "exec":
            self.session.record(ExecRequested())
        elif event == "exit":
            self._exit_requested(subject)
        elif event == "exit_at_once":
            self._exit_requested(subject)
            self._capture.note_exit(subject & 255)

    def _raised(self, error: BaseException) -> None:
        if not isinstance(error, SystemExit):
            self._record(chain_of(error), before_exit=False)

    def _error_shown(self, error: BaseException) -> None:
        if error.__traceback__ is None or isinstance(error, SystemExit):
            return
        catcher = error.__traceback__.tb_frame
        if catcher.f_globals.get("__name__") == "multiprocessing.process":
            self.session.raised.emit(error)  # it is to its children what the interpreter is to us
        elif not Frame(catcher.f_code.co_filename, 0, "").is_framework:
            catchers = tuple(frame.f_code for frame in (catcher, catcher.f_back) if frame)
            self._shown = _ShownError(chain_of(error), catchers, self._progress(), time.monotonic())

    def _exit_requested(self, code: object) -> None:
        if self.session.has_finished:  # this is only the machinery that carries an exit out
            return
        is_text = code is not None and not isinstance(code, int)
        status = code & 255 if isinstance(code, int) else int(is_text)
        handled = sys.exc_info()[1]
        if isinstance(handled, SystemExit) and handled.code == code:
            return  # it is passed on, and the first line is the one that asked
        self._capture.note_exit_request()
        self.session.record(ExitRequested(status=status, message=text_of(code) if is_text else ""))
        if not status:
            return
        # mp.spawn and Hydra, like many a script, answer an exception with `sys.exit(1)`.
        if handled is not None and not isinstance(handled, SystemExit):
            self._record(chain_of(handled), before_exit=True)
        elif self._shown and not is_text and self._led_to_this_exit(self._shown):
            self._record(self._shown.chain, before_exit=True)

    def _led_to_this_exit(self, shown: _ShownError) -> bool:
        """As in `sys.exit(main())`, where `main` has printed an error and returned 1."""
        if shown.progress != self._progress():
            return False
        if time.monotonic() - shown.time > _SHOWN_ERROR_COUNTS_FOR_S:
            return False
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code not in shown.catchers:
            frame = frame.f_back
        return frame is not None

    def _progress(self) -> object:
        return self.recorder.step, self.session.process["standing"]

    def _record(self, chain: ErrorChain, *, before_exit: bool) -> None:
        outer, inner = chain.outer, chain.inner
        self.session.record(
            Raised(
                type=outer.type,
                message=outer.message,
                stack=self.session.intern_frames(outer.frames),
                before_exit=before_exit,
                inner_type=inner.type if inner else "",
                inner_message=inner.message if inner else "",
                inner_stack=self.session.intern_frames(inner.frames) if inner else 0,
                inner_is_stated=chain.inner_is_stated,
                inner_ranks=chain.inner_ranks,
            )
        )
