"""Reads the dumps of one attempt into a `Run`."""

from collections.abc import Sequence
from dataclasses import replace

from rankscope.core.dump.attempts import Attempt, main_attempt, sort_into_attempts
from rankscope.core.dump.collectives import as_they_were, read_collectives, read_groups
from rankscope.core.dump.derived import DERIVERS
from rankscope.core.dump.device import marks_are_current, marks_as_they_were, with_native_error
from rankscope.core.dump.endings import read_ending
from rankscope.core.dump.interrupts import with_caught_interrupt
from rankscope.core.dump.other_attempt import OtherAttempt
from rankscope.core.dump.recognition import READER
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.threads import read_threads, with_kernel_waits
from rankscope.core.dump.translator import Translator
from rankscope.core.dump.worlds import renumber_peers
from rankscope.core.errors import InputError, NewerFormatError
from rankscope.core.inputs.attempt_choice import choose_attempt
from rankscope.core.inputs.error_messages import with_cause
from rankscope.core.inputs.reading import InputFile, ReadOptions
from rankscope.core.model.collectives import POINT_TO_POINT
from rankscope.core.model.columns import remap
from rankscope.core.model.lasting import DIGESTS, FIRST_CALLS
from rankscope.core.model.notes import RawNote
from rankscope.core.model.process import Capability, Process
from rankscope.core.model.run import Gap, Rank, Run
from rankscope.core.model.tables import COLLECTIVES, DEVICE_MARKS, UNKNOWN, Rows, Table

_LOSSES = {
    "strings": "the table of names filled up, so later names are unknown",
    "stacks": "the table of stacks filled up, so some later stacks are unknown",
    "facts": "the table of groups and settings filled up, so later groups are not lined up",
    "groups": "the table of groups filled up, so later groups are not lined up",
}


def read_dumps(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    processes, problems = [], []
    for done, file in enumerate(files):
        options.progress("Reading dumps", done, len(files))
        try:
            processes.append(RecordedProcess(file))
        except NewerFormatError:
            raise
        except InputError as problem:
            problems.append(problem)
    attempts = sort_into_attempts(processes)
    if not attempts:
        raise problems[0] if problems else InputError(files[0].name, "the dump is not a rank's")
    chosen, others = choose_attempt(attempts, options.attempt, main_attempt(attempts))
    for error in problems:
        run.leave_out(error.name, error.cause)
    for number, attempt in others.items():
        run.facts.add(OtherAttempt(number, attempt))
    read_attempt(chosen, run)


def run_of(attempt: Attempt) -> Run:
    run = Run()
    read_attempt(attempt, run)
    run.formats.append(READER.name)
    return run


def read_attempt(attempt: Attempt, run: Run) -> None:
    run.world_size = max(attempt.world_size or 0, max(attempt.ranks) + 1)
    epochs: dict[str | None, int] = {}
    for process in sorted(attempt.ranks.values(), key=lambda process: process.started):
        process.clock.epoch = epochs.setdefault(process.get("clock", str), process.clock.epoch)
        run.hang_after_ns = int(process.hang_after * 1e9)
    group_ids = read_groups(attempt.ranks, run)
    for number, process in attempt.ranks.items():
        _read_rank(
            process,
            run.rank(number),
            Translator(process.dump, process.clock, run),
            group_ids[number],
        )


def _read_rank(
    process: RecordedProcess, rank: Rank, translator: Translator, group_ids: dict[int, int]
) -> None:
    dump = process.dump
    rank.process = Process(
        host=process.get("host", str),
        pid=process.get("pid", int),
        training_thread=process.get("main_thread", int),
        device=process.get("device", int),
        clock=process.get("clock", str),
        started=process.started,
        last_seen=process.last_seen,
        step=dump.header.step,
        versions=process.get("versions", dict) or {},
    )
    rank.capabilities = Capability.HEARTBEAT | Capability.SPLITS
    rank.notes = _read_notes(process, translator)
    if abort := next((note for note in rank.notes if note.kind == "aborted"), None):
        rank.notes = [note for note in rank.notes if note.time <= abort.time]
        rank.process.step = abort.step
    rank.thread_names = _thread_names(rank)
    rank.threads = read_threads(process, translator, rank.notes, rank.thread_names)
    rank.threads = with_kernel_waits(rank, translator.run)
    _name_main_thread(rank, rank.process.training_thread)
    ending = with_native_error(read_ending(process, translator, rank.notes, rank.main_thread), rank)
    rank.ending = with_cause(with_caught_interrupt(ending, rank, translator.run))
    if marks_are_current(process, rank):
        rank.capabilities |= Capability.DEVICE_PROGRESS
    if rank.ending.stopped_by_us:
        _uncount_later_collectives(process, rank, group_ids)

    def load(table: Table) -> Rows:
        if table is COLLECTIVES:
            rows = read_collectives(translator, group_ids, rank)
            renumber_peers(rows, process, group_ids)
            rows = as_they_were(rows, rank.ending.time) if rank.ending.stopped_by_us else rows
        else:
            rows = translator.table(table)
        if table is DEVICE_MARKS and rank.ending.stopped_by_us:
            rows = marks_as_they_were(rows, rank.ending.time)
        if table in (DIGESTS, FIRST_CALLS):
            rows["group"] = remap(rows["group"], lambda local: group_ids.get(local, 0))
        # A writer may be in the middle of a record on each thread, and a copy may catch it moving.
        is_copy = any(note.kind == "copied" for note in rank.notes)
        if dump.torn.get(table.name, 0) > 1 + len(rank.threads) and not is_copy:
            translator.run.gaps.append(
                Gap(f"some {table.name} are damaged or half-written", rank.number)
            )
        return rows

    for name in dump.sections:
        rank.provide(name.partition("/")[0], load)
    for derive in DERIVERS:
        derive(translator, rank)
    translator.run.gaps += _gaps(process, rank)


def _read_notes(process: RecordedProcess, translator: Translator) -> list[RawNote]:
    notes = []
    for raw in [*process.facts, *process.dump.notes("notes"), *process.dump.notes("observations")]:
        if raw["kind"] not in ("process", "group"):
            data = translator.note_data(raw)
            kind, tick, step = data.pop("kind"), data.pop("tick", None), data.pop("step", None)
            notes.append(
                RawNote(
                    kind, process.clock.time(tick), step if type(step) is int else UNKNOWN, data
                )
            )
    return sorted(notes, key=lambda note: note.time)


def _thread_names(rank: Rank) -> dict[int, str]:
    names = {rank.process.pid: "MainThread"} if rank.process.pid else {}
    for note in rank.notes:
        if note.kind == "thread_names":
            try:
                names.update(
                    {int(thread): str(name) for thread, name in note.data["names"] if thread}
                )
            except (KeyError, TypeError, ValueError, OverflowError):
                continue
    return names


def _name_main_thread(rank: Rank, trains: int | None) -> None:
    """Where a framework trains on another thread, the process's first one only serves it."""
    if any(thread.id == trains for thread in rank.threads):
        rank.threads = [
            thread if thread.worker_pid else replace(thread, is_main=thread.id == trains)
            for thread in rank.threads
        ]


def _uncount_later_collectives(
    process: RecordedProcess, rank: Rank, group_ids: dict[int, int]
) -> None:
    """A SIGTERM handler, as Lightning's, may answer our abort with the awaited one."""
    rows = process.dump.records("collectives", issued="tick", seq="i8", group="u4", op="u1")
    rows = rows[process.clock.times(rows["issued"]) > rank.ending.time]
    for group, seq, op in rows[["group", "seq", "op"]].tolist():
        progress = rank.progress.get(group_ids.get(group, 0))
        if progress and 0 < seq <= progress.issued and op not in POINT_TO_POINT:
            rank.progress[group_ids[group]] = replace(progress, issued=seq - 1)


def _gaps(process: RecordedProcess, rank: Rank) -> list[Gap]:
    dump = process.dump
    gaps = [
        Gap(str(note.data.get("text")), rank.number, str(note.data.get("advice", "")))
        for note in rank.notes
        if note.kind == "gap"
    ]
    if dump.is_cut_short:
        gaps.append(
            Gap(f"{dump.file.name} is cut short, so only a part of it was read", rank.number)
        )
    elif len(dump.sections) < dump.header.section_count:
        gaps.append(Gap(f"{dump.file.name} has a damaged header", rank.number))
    for section in dump.sections.values():
        if section.lost:
            text = _LOSSES.get(section.name, f"some records of {section.name} were dropped")
            gaps.append(Gap(text, rank.number, "A larger dump has more room: RANKSCOPE_DUMP_MIB."))
    return gaps
