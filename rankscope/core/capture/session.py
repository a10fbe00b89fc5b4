"""The recording of one process: its dump, its sources and the events that they share."""

import contextlib
import json
import os
import re
import sys
import time
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rankscope._native import capture
from rankscope.core.capture import identity, placement
from rankscope.core.capture.events import CollectiveCall, Signal
from rankscope.core.capture.import_hook import when_imported
from rankscope.core.capture.interruptions import contained, is_interruption
from rankscope.core.capture.settings import DETAILS, Settings
from rankscope.core.capture.source import PACKAGES, Source, Unavailable
from rankscope.core.capture.step_signal import StepSignal
from rankscope.core.capture.torch_support import require_native_hooks
from rankscope.core.dump.birth_time import birth_time
from rankscope.core.dump.layout import DUMP_SUFFIX
from rankscope.core.model.ending_notes import Resumed
from rankscope.core.model.notes import Note

T = TypeVar("T")
_DEEPEST_STACK = 256  # as in native/python/frame_walk.h


class Session:
    """It can be started and stopped many times, and keeps writing to the same dump."""

    def __init__(self, settings: Settings) -> None:
        """Raises OSError if the dump cannot be made."""
        self.settings = settings
        self.process = identity.describe_process()
        self.place = placement.place_of(Path(settings.output))
        placement.require_room(self.place.folder, settings.dump_bytes)
        self.path = self.place.folder / _dump_name(self.process)
        self.recorder = capture.Recorder.create(os.fsencode(self.path), settings.dump_bytes)
        self.active = False
        self.counts_own_steps = False
        self.sources: dict[str, Source] = {}
        self.problems: dict[str, Unavailable] = {}

        self.step_finished = StepSignal()
        """With the number of finished steps."""
        self.collective_begins: Signal[CollectiveCall] = Signal()
        self.collective_issued: Signal[CollectiveCall] = Signal()
        """The backend has taken the call, which may still be running.

        A listener of either makes every call take the GIL.
        """
        self.collectives_counted: Signal[int] = Signal()
        """Now and then, with the number so far. Unlike the two above, it slows no usual call."""
        self.group_created: Signal[None] = Signal()
        self.compile_begins: Signal[None] = Signal()
        self.settings_applied: Signal[Settings] = Signal()
        """For the sources that already run, as when `profile` opens or closes under `run`."""
        self.raised: Signal[BaseException] = Signal()
        """An exception is ending the rank, or leaving `profile`."""

        self._kept: dict[object, Any] = {}
        self._gaps: set[str] = set()
        self._step_at_start = 0
        self.has_finished = self._has_raised = False
        self.raised.connect(lambda _: setattr(self, "_has_raised", True))
        self._await_torch: list[type[Source]] = []
        self._cancel_wait: Callable[[], None] = lambda: None
        capture.hide_folders(_own_folders())
        status = self.path.stat()
        inode = [status.st_dev, status.st_ino]
        self.describe(**self.process, inode=inode, born=birth_time(self.path))
        if self.place.is_mirrored:
            self.describe(path=str(self.path), output=str(self.place.real_output))

    def start(self, settings: Settings, sources: Iterable[type[Source]]) -> None:
        """Called again while active, it applies the new settings and adds the new sources."""
        if self._has_raised:
            self.record(Resumed())
        self.settings = settings
        self.active, self._has_raised = True, False
        self._step_at_start = self.recorder.step
        self.recorder.activate()
        self.describe_changes(hang_after=settings.hang_after, detail=settings.detail)
        capture.begin_steps(DETAILS.index(settings.detail))
        try:
            capture.start_heartbeat()
        except RuntimeError as error:
            self.gap(f"there is no heartbeat, because its thread could not start ({error})")
        self.settings_applied.emit(settings)
        wanted = [source for source in sources if _is_wanted(source, settings)]
        self._start_sources([source for source in wanted if not source.needs_torch])
        later = [one for one in wanted if one.needs_torch and one not in self._await_torch]
        self._await_torch += later
        self._cancel_wait()
        self._cancel_wait = when_imported("torch", self._torch_imported)

    def stop(self) -> None:
        self.stop_sources(self.sources)
        self._cancel_wait()
        self._await_torch = []
        if self.active:
            capture.end_steps()
            capture.stop_heartbeat()
            self.recorder.deactivate()
        self.active = self.counts_own_steps = False

    def stop_sources(self, names: Iterable[str]) -> None:
        for name in reversed(list(names)):
            if source := self.sources.pop(name, None):
                try:
                    source.guard(source.finish)()
                finally:
                    with contained():
                        source.stop()

    def finish_at_exit(self, status: int) -> None:
        """A `status` of -1 is filled in later."""
        if not self.has_finished:
            self.has_finished = True
            for source in reversed(list(self.sources.values())):
                source.guard(source.finish)()
            capture.note_exit(status)

    def mute(self) -> None:
        """For a forked child. It unhooks nothing, since a lock may have been held at the fork."""
        self.active = False
        for source in self.sources.values():
            source.running = False

    def finish_step(self, number: int | None = None, *, by_job: bool = False) -> None:
        if by_job and not self.counts_own_steps:
            self.counts_own_steps = True
            # The optimizer has already counted this step, perhaps as several.
            number = self._step_at_start + 1 if number is None else number
        finished = self.recorder.step + 1 if number is None else number
        if not self.step_finished.turn:
            self.raise_standing(identity.Standing.TRAINING)
        if capture.finish_step(finished):
            self.step_finished.wake()
        self.step_finished.emit(finished)

    def kept(self, key: Callable[["Session"], T]) -> T:
        """`key(session)`, made once for this dump. It outlives a source's stop and start."""
        if key not in self._kept:
            self._kept[key] = key(self)
        found: T = self._kept[key]
        return found

    def intern(self, text: str) -> int:
        return self.recorder.intern(_encoded(text))

    def intern_traceback(self, traceback: types.TracebackType | None) -> int:
        frames = []
        while traceback:
            code = traceback.tb_frame.f_code
            frames.append((code.co_filename, traceback.tb_lineno or 0, code.co_name))
            traceback = traceback.tb_next
        return self.intern_frames(frames)

    def intern_frames(self, outermost_first: Sequence[tuple[str, int, str]]) -> int:
        own = _own_folders()
        frames = [frame for frame in outermost_first if not frame[0].startswith(own)]
        if len(frames) > _DEEPEST_STACK:
            frames[:-_DEEPEST_STACK] = [("", 0, "(outer frames left out)")]
        return self.recorder.intern_frames(
            [(_encoded(file), line, _encoded(name)) for file, line, name in frames]
        )

    def record(self, note: Note) -> None:
        """The rank's `notes_of(type(note))` will hold it, with the present time and step."""
        self.note(note.KIND, keep=note.KEEP, **note.content())

    def note(self, kind: str, *, keep: bool = False, **data: object) -> None:
        """Becomes a `Note` of the rank. Only the newest survive, apart from the few to `keep`.

        The reader translates the stack ids under keys that end in "stack".
        """
        note = {"kind": kind, "tick": capture.now(), "step": self.recorder.step, **data}
        ring = self.recorder.facts if keep else self.recorder.notes
        ring.push_text(json.dumps(note, separators=(",", ":")))

    def gap(self, text: str, advice: str = "", **data: object) -> None:
        """Says once what the dump will lack."""
        if text not in self._gaps:
            self._gaps.add(text)
            self.note("gap", keep=True, text=text, advice=advice, **data)

    def describe(self, **facts: object) -> None:
        self.process.update(facts)
        self.note("process", keep=True, **facts)

    def describe_changes(self, **facts: object) -> None:
        if changed := {key: new for key, new in facts.items() if self.process.get(key) != new}:
            self.describe(**changed)

    def raise_standing(self, standing: identity.Standing) -> None:
        if standing > self.process["standing"]:
            self.describe(standing=standing)

    def fail(self, source: Source, error: Exception) -> None:
        """Mutes a source. Its hooks stay until `stop`, since one of them is running right now.

        An error that the job's own signal handler raised is not the source's, and is raised again.
        """
        known = isinstance(error, Unavailable)
        if not known and is_interruption(error):
            raise error
        source.running = False
        problem = error if isinstance(error, Unavailable) else Unavailable(repr(error)[:300])
        # A copy, since the error's traceback would keep the job's frames and their tensors alive.
        self.problems[source.name] = Unavailable(
            str(problem), problem.advice, expected=problem.expected
        )
        if not problem.expected:
            cause = "is off" if known else "turned itself off after an error"
            self.gap(
                f"the {source.name} source {cause}: {problem}", problem.advice, source=source.name
            )

    def _torch_imported(self) -> None:
        sources, self._await_torch = self._await_torch, []
        torch: Any = sys.modules["torch"]
        with contextlib.suppress(AttributeError):
            self.describe_changes(
                versions={**self.process["versions"], "torch": str(torch.__version__)}
            )
            capture.shield_from(torch._C._dynamo.eval_frame.set_eval_frame)
        if self.active:
            self._start_sources(sources)

    def _start_sources(self, kinds: list[type[Source]]) -> None:
        for kind in kinds:
            if kind.name in self.sources:
                continue
            source = self.sources[kind.name] = kind(self)
            try:
                if kind.uses_torch_abi:
                    require_native_hooks()
                source.start()
            except Exception as error:
                self.fail(source, error)
                self.stop_sources([kind.name])


def _is_wanted(source: type[Source], settings: Settings) -> bool:
    asked_for = not source.is_sanitizer or settings.asks_for(source.name)
    return asked_for and source.name not in settings.disable


def _dump_name(process: dict[str, Any]) -> str:
    host = re.sub(r"[^\w.-]", "_", process["host"])[:64]
    rank = "" if process["rank"] is None else f"-rank{process['rank']}"
    name = f"{time.strftime('%Y%m%d-%H%M%S')}{rank}-{host}-{process['pid']}-{process['token'][:4]}"
    return name + DUMP_SUFFIX


def _own_folders() -> tuple[str, ...]:
    modules = map(sys.modules.get, PACKAGES)
    return tuple(os.path.dirname(module.__file__ or "") + os.sep for module in modules if module)


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
