"""Records each time that torch.compile compiles a function, and tells recompiles apart."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from rankscope.core.capture.import_hook import when_imported
from rankscope.core.capture.source import Source, Unavailable
from rankscope.core.model.span_kind import SpanKind
from rankscope_profiler.notes import Recompile

_OTHER_WORK = {"LAZY_BACKWARD": "compile backward", "CUDAGRAPH_RECORDING": "record CUDA graph"}
_CALLERS_SEARCHED = 16
_LONGEST_GUARD = 300


class Compiles(Source):
    name = "compiles"
    description = "compiles and recompiles of torch.compile"

    def start(self) -> None:
        # Importing Dynamo takes seconds, so it is left to the job.
        self.on_stop(when_imported("torch._dynamo.callback", self.guard(self._hook_dynamo)))

    def _hook_dynamo(self) -> None:
        # Registered callbacks would not do: `torch.compiler.reset()` removes them.
        handler = sys.modules["torch._dynamo.callback"].CompilationCallbackHandler
        original = vars(handler).get("install_callbacks")
        if original is None:
            raise Unavailable("this torch does not announce its compiles", expected=True)
        begin, end = self.guard(self._begin), self._end

        @functools.wraps(original)
        @contextlib.contextmanager
        def install_callbacks(*args: Any, **kwargs: Any) -> Iterator[None]:
            span = begin(*args, **kwargs)
            try:
                with original(*args, **kwargs):
                    yield
            finally:
                if span is not None:
                    end(span)

        self.patch(handler, "install_callbacks", install_callbacks)

    def _begin(self, _: object, trigger: object = None, compile_id: object = None) -> int:
        from rankscope._native import operators

        self.session.compile_begins.emit(None)
        name = _OTHER_WORK.get(getattr(trigger, "name", "")) or _describe(compile_id)
        span = self.recorder.begin_span(SpanKind.COMPILE, self.session.intern(name))
        if name.startswith("recompile"):
            self._note_failed_guard()
        operators.mute_this_thread(True)
        return span

    def _note_failed_guard(self) -> None:
        variables = _variables_of("_compile")
        reasons = variables.get("recompile_reason") or variables.get("recompile_reasons")
        reason = reasons[-1] if isinstance(reasons, list) else reasons
        if isinstance(reason, str) and (code := variables.get("code")):
            guard = reason.strip().partition("\n")[0][:_LONGEST_GUARD]
            place = (code.co_filename, code.co_firstlineno, code.co_name)
            self.session.record(Recompile(guard=guard, stack=self.session.intern_frames([place])))

    def _end(self, span: int) -> None:
        from rankscope._native import operators

        operators.mute_this_thread(False)
        self.recorder.end_span(span)


def _describe(compile_id: object) -> str:
    """An id of "3/1" is the second compile of the fourth function."""
    context = sys.modules["torch._guards"].CompileContext
    attempt = str(compile_id or context.current_compile_id()).rpartition("/")[2]
    verb = "recompile" if attempt.isdecimal() and int(attempt) else "compile"
    code = _variables_of("compile_inner").get("code")
    return f"{verb} {getattr(code, 'co_name', '')}".strip()


def _variables_of(function: str) -> dict[str, Any]:
    """Those of the nearest caller of that name, which is one of Dynamo's."""
    frame: Any = sys._getframe()
    for _ in range(_CALLERS_SEARCHED):
        frame = frame.f_back or frame
        if frame.f_code.co_name == function:
            return dict(frame.f_locals)
    return {}
