"""How a dump's process ended."""

from dataclasses import replace

from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.translator import Translator
from rankscope.core.model.ending_notes import (
    Aborted,
    Ended,
    ExecRequested,
    ExitRequested,
    Raised,
    Resumed,
)
from rankscope.core.model.frames import Stack
from rankscope.core.model.notes import RawNote
from rankscope.core.model.process import Ending, Fate, InnerError, ThreadState
from rankscope.core.model.run import typed_notes
from rankscope.core.model.signals import FAULTS, SIGTERM

_SURVIVED_AFTER_NS = 2 * 10**9


def read_ending(
    process: RecordedProcess, translator: Translator, notes: list[RawNote], main: ThreadState | None
) -> Ending:
    header = process.dump.header
    last_stack = main.stack if main else ()
    exit_code = header.exit_code if header.exited_at and header.exit_code >= 0 else None
    raised = _uncaught_exception(notes, exit_code, header.step)
    aborts = typed_notes(notes, Aborted)
    if aborts and not raised:
        return Ending(Fate.SIGNAL, aborts[-1].time, last_stack, signal=SIGTERM, stopped_by_us=True)
    ending = _ending(process, translator, notes, raised, last_stack)
    return replace(ending, exit_code=exit_code)


def _ending(
    process: RecordedProcess,
    translator: Translator,
    notes: list[RawNote],
    raised: Raised | None,
    last_stack: Stack,
) -> Ending:
    header, clock = process.dump.header, process.clock
    signalled = clock.time(header.signalled_at)
    # A runtime such as the JVM handles faults of its own and goes on.
    was_signalled = signalled >= 0 and process.last_seen - signalled <= _SURVIVED_AFTER_NS
    if raised and (not was_signalled or raised.time <= signalled):
        return _by_exception(raised, translator)
    # A launcher stops the ranks that are left, also one that is already shutting down.
    was_exiting = header.signal not in FAULTS and 0 < header.exited_at < header.signalled_at
    if was_signalled and not was_exiting:
        fault_stack = translator.stack(header.signal_stack) if header.signal in FAULTS else ()
        return Ending(
            Fate.SIGNAL,
            signalled,
            fault_stack or last_stack,
            signal=header.signal,
            sent_by_parent=header.signal_sender == process.get("parent_pid", int),
        )
    alive = process.is_alive()
    if header.exited_at and (header.exit_code >= 0 or was_exiting or not alive):
        return _by_exit(process, translator, notes)
    if header.detached_at:
        return Ending(Fate.DETACHED, clock.time(header.detached_at))
    if alive:
        return Ending(Fate.RUNNING)
    for request in typed_notes(notes, ExecRequested)[-1:]:
        if process.last_seen - request.time <= _SURVIVED_AFTER_NS:
            return Ending(Fate.DETACHED, request.time)
    endings = typed_notes(notes, Ended)
    if alive is False or endings:
        killed = any(ended.out_of_memory for ended in endings)
        return Ending(Fate.VANISHED, process.last_seen, last_stack, out_of_memory_kill=killed)
    return Ending()


def _by_exception(raised: Raised, translator: Translator) -> Ending:
    stacks = translator.run.stacks
    inner_error = None
    if raised.inner_type:
        inner_error = InnerError(
            raised.inner_type,
            raised.inner_message,
            stacks[raised.inner_stack],
            raised.inner_is_stated,
            raised.inner_ranks,
        )
    return Ending(
        Fate.EXCEPTION,
        raised.time,
        stacks[raised.stack],
        error_type=raised.type,
        message=raised.message,
        inner_error=inner_error,
    )


def _by_exit(process: RecordedProcess, translator: Translator, notes: list[RawNote]) -> Ending:
    header = process.dump.header
    time = process.clock.time(header.exited_at)
    message = ""
    for request in typed_notes(notes, ExitRequested)[-1:]:
        if request.step != header.step or header.exit_code not in (-1, request.status):
            return Ending(Fate.EXITED, time)  # the job caught that request, and went on
        message = request.message
    return Ending(Fate.EXITED, time, translator.stack(header.exit_stack), message=message)


def _uncaught_exception(notes: list[RawNote], exit_code: int | None, step: int) -> Raised | None:
    exceptions = typed_notes(notes, Raised)
    if exit_code == 0 or not exceptions:
        return None
    last = exceptions[-1]
    # An exception that left `profile` may have been caught, and so may a request to exit.
    if any(resumed.time >= last.time for resumed in typed_notes(notes, Resumed)):
        return None
    if last.before_exit and last.step != step:
        return None
    # It is noted several times on its way out: first when it struck, last with most frames.
    first = next(raised for raised in exceptions[-3:] if raised.message == last.message)
    return replace(last, time=first.time)
