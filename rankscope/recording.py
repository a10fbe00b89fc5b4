"""`rankscope.profile` and `rankscope.span`."""

import contextlib
import dataclasses
import numbers
import operator
import os
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rankscope import sessions
from rankscope.core.capture.identity import MOST_LINKS, Standing
from rankscope.core.capture.interruptions import contained
from rankscope.core.capture.settings import Settings, split_names
from rankscope.core.capture.source import shield
from rankscope.core.capture.stalls import unless_stalled
from rankscope.core.errors import UsageError
from rankscope.core.model.span_kind import SpanKind

if TYPE_CHECKING:
    from rankscope.core.capture.session import Session

_LAST_STEP = 2**31 - 1


def settings_for_profile(
    output: str | os.PathLike[str] | None,
    detail: str | None,
    sanitize: str | Iterable[str] | None,
    hang_after: float | None,
) -> Settings:
    """What is not given comes from the environment, and so from `rankscope run`."""
    base = Settings.from_environment()
    if not isinstance(sanitize, Iterable | None):
        raise UsageError(f"sanitize must be a name or a list of names, not {sanitize!r}")
    if not isinstance(hang_after, numbers.Real | None):
        raise UsageError(f"hang_after must be a number of seconds, not {hang_after!r}")
    asked_for = split_names(sanitize) if isinstance(sanitize, str) else tuple(sanitize or ())
    settings = dataclasses.replace(
        base,
        output=os.path.abspath(base.output if output is None else output),
        detail=base.detail if detail is None else detail,
        traces_kernels=True,
        sanitize=(*base.sanitize, *asked_for),
        hang_after=base.hang_after if hang_after is None else hang_after,
    )
    sessions.check_names(settings)
    return settings


class Recording:
    """What `rankscope.profile` returns."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._session: Session | None = None
        self._outer: tuple[Settings, list[str]] | None = None

    def __enter__(self) -> "Recording":
        outer = sessions.current
        settings = self._settings
        self._outer = (outer.settings, list(outer.sources)) if outer else None
        if outer:
            # A process has one dump. It is linked from here, where the caller will look for it.
            _link_into(Path(settings.output), outer)
            settings = dataclasses.replace(settings, output=outer.settings.output)
        self._session = sessions.begin(settings)
        if self._session:
            self._session.raise_standing(Standing.TRAINING)
            self._finish_step = shield(self._session.finish_step)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, _: types.TracebackType | None
    ) -> None:
        session, self._session = self._session, None
        if not session or not session.active:
            return
        if error is not None and not isinstance(error, GeneratorExit):
            session.raised.emit(error)
        if self._outer:
            settings, sources = self._outer
            session.stop_sources([name for name in session.sources if name not in sources])
            sessions.begin(settings)
        else:
            sessions.end()
        if session.place.is_mirrored:
            _update_mirror(session)

    def step(self, number: int | None = None) -> None:
        """Says that a step has finished. `number` sets how many have, as for a resumed job."""
        if number is not None:
            number = _step_number(number)
        if self._session and self._session.active:
            self._finish_step(number, by_job=True)


def _step_number(number: int) -> int:
    with contextlib.suppress(TypeError):
        if 0 <= (whole := operator.index(number)) <= _LAST_STEP:
            return whole
    raise UsageError(f"a step number lies between 0 and {_LAST_STEP}, not {number!r}")


class Span(contextlib.ContextDecorator):
    """What `rankscope.span` returns."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._open: tuple[tuple[Session, int], ...] = ()

    def _recreate_cm(self) -> "Span":
        return Span(self._name)  # a decorated function may run on several threads at once

    def __enter__(self) -> None:
        # Dynamo traces this as a constant, so a span in compiled code is no graph break.
        torch = sys.modules.get("torch")
        if not (torch and torch.compiler.is_compiling()):
            _begin_span(self)

    def __exit__(self, *_: object) -> None:
        if self._open:
            _end_span(self)


def _begin(span: Span) -> None:
    if session := sessions.current:
        number = session.recorder.begin_span(SpanKind.USER, session.intern(str(span._name)))
        span._open += ((session, number),)


def _end(span: Span) -> None:
    (session, number), span._open = span._open[-1], span._open[:-1]
    session.recorder.end_span(number)


_begin_span, _end_span = (
    (shield(_begin), shield(_end)) if sys.platform == "linux" else (_begin, _end)
)


def _link_into(folder: Path, session: "Session") -> None:
    dump = Path(session.settings.output, session.path.name)
    link = folder / dump.name

    def make_link() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        link.symlink_to(dump)

    if folder == dump.parent:
        return
    with contextlib.suppress(OSError, RuntimeError):  # the latter if no thread can start
        unless_stalled(folder, make_link)
        links = session.process.get("links", [])
        if len(links) < MOST_LINKS:
            session.describe(links=[*links, str(link)])  # so that `--keep` spares the dump


def _update_mirror(session: "Session") -> None:
    """The caller may read the folder in its very next line, before the watcher's next copy."""
    if sys.is_finalizing():  # no thread would run
        return
    output = session.place.real_output
    source, target = session.path, output / session.path.name
    heads = session.kept(_mirrored_heads)
    with contained():  # if the folder is full or gone, the watcher tries again and says so
        from rankscope.core.dump.snapshots import update_copy, write_snapshot

        if session.active:  # an outer recording goes on
            unless_stalled(output, lambda: write_snapshot(source, target, is_live=True))
        else:
            heads |= unless_stalled(output, lambda: update_copy(source, target, dict(heads)))


def _mirrored_heads(_: "Session") -> dict[str, int]:
    return {}
