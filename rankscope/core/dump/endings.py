"""How a dump's process ended."""

from typing import Any

from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.translator import Translator
from rankscope.core.model.notes import RawNote
from rankscope.core.model.process import Ending, Fate, ThreadState
from rankscope.core.model.signals import FAULTS, SIGTERM

_SURVIVED_AFTER_NS = 2 * 10**9


def read_ending(
    process: RecordedProcess, translator: Translator, notes: list[RawNote], main: ThreadState | None
) -> Ending:
    header, clock = process.dump.header, process.clock
    observed = {note.kind: note for note in notes if note.kind in ("ended", "aborted")}
    alive = process.is_alive()
    last_stack = main.stack if main else ()
    exit_code = header.exit_code if header.exited_at and header.exit_code >= 0 else None
    common: dict[str, Any] = {"exit_code": exit_code}

    raised = _uncaught_exception(notes, exit_code)
    if "aborted" in observed and not raised:
        time = observed["aborted"].time
        return Ending(Fate.SIGNAL, time, last_stack, signal=SIGTERM, stopped_by_us=True)
    signalled = clock.time(header.signalled_at)
    # A runtime such as the JVM handles faults of its own and goes on.
    survived = process.last_seen - signalled > _SURVIVED_AFTER_NS
    if raised and (signalled < 0 or survived or raised.time <= signalled):
        stack = translator.run.stacks[raised.data.get("stack", 0)]
        names: dict[str, Any] = {
            "error_type": str(raised.data.get("type")),
            "message": str(raised.data.get("message")),
        }
        return Ending(Fate.EXCEPTION, raised.time, stack, **names, **common)
    # A launcher stops the ranks that are left, also one that is already shutting down.
    was_exiting = header.signal not in FAULTS and 0 < header.exited_at < header.signalled_at
    if signalled >= 0 and not survived and not was_exiting:
        own = translator.stack(header.signal_stack) if header.signal in FAULTS else ()
        by_parent = header.signal_sender == process.get("parent_pid", int)
        return Ending(
            Fate.SIGNAL,
            signalled,
            own or last_stack,
            signal=header.signal,
            sent_by_parent=by_parent,
            **common,
        )
    if header.exited_at and (exit_code is not None or was_exiting or not alive):
        stack = translator.stack(header.exit_stack)
        return Ending(Fate.EXITED, clock.time(header.exited_at), stack, **common)
    if header.detached_at:
        return Ending(Fate.DETACHED, clock.time(header.detached_at), **common)
    if alive:
        return Ending(Fate.RUNNING, **common)
    if alive is False or "ended" in observed:
        killed = "ended" in observed and observed["ended"].data.get("out_of_memory") is True
        return Ending(
            Fate.VANISHED, process.last_seen, last_stack, out_of_memory_kill=killed, **common
        )
    return Ending(**common)


def _uncaught_exception(notes: list[RawNote], exit_code: int | None) -> RawNote | None:
    """An exception that left `profile` may have been caught, and the recording resumed."""
    raised = [note for note in notes if note.kind in ("exception", "resumed")]
    if exit_code == 0 or not raised or raised[-1].kind != "exception":
        return None
    # It is noted several times on its way out: first when it struck, last with most frames.
    same = [
        note for note in raised[-3:] if note.data.get("message") == raised[-1].data.get("message")
    ]
    return raised[-1]._replace(time=same[0].time)
