"""Where a dump's threads were last seen, by the sampler and by py-spy."""

import dataclasses

import numpy as np

from rankscope.core.dump.dump_file import DumpFile
from rankscope.core.dump.recorded_process import RecordedProcess
from rankscope.core.dump.translator import Translator
from rankscope.core.model.frames import Frame, user_frame
from rankscope.core.model.kernel_waits import KernelWaits
from rankscope.core.model.notes import RawNote
from rankscope.core.model.process import ThreadState
from rankscope.core.model.run import Rank, Run


def thread_rows(dump: DumpFile) -> list[list[int]]:
    """Each thread's id, its stack's id and the tick since which it has had that stack."""
    rows = dump.records("threads", since="tick", thread="u4", stack="stack")
    columns = (rows[name].tolist() for name in ("thread", "stack", "since"))
    return [list(row) for row in zip(*columns, strict=True) if row[0]]


def read_threads(
    process: RecordedProcess, translator: Translator, notes: list[RawNote], names: dict[int, str]
) -> list[ThreadState]:
    # The watcher saves the rows before it aborts a job, since the threads then move.
    saved = [note.data.get("threads") for note in notes if note.kind == "aborted"]
    try:
        rows = np.array(saved[0] if saved else thread_rows(process.dump), np.uint64).reshape(-1, 3)
    except (TypeError, ValueError, OverflowError):
        rows = np.zeros((0, 3), np.uint64)
    pid = process.get("pid", int)
    stacks, since = translator.stack_ids(rows[:, 1].tolist()), process.clock.times(rows[:, 2])
    threads = {
        thread: ThreadState(
            thread, names.get(thread, ""), translator.run.stacks[stack], thread == pid, time
        )
        for thread, stack, time in zip(rows[:, 0].tolist(), stacks, since.tolist(), strict=True)
    }
    snapshots = [
        note for note in notes if note.kind == "stacks" and note.step == process.dump.header.step
    ]
    if snapshots:
        # Observations bear the time of the last heartbeat, so this one says that none followed.
        last_beat = next((note.time for note in notes if note.kind == "aborted"), process.last_seen)
        is_newest = snapshots[-1].time >= last_beat
        _add_snapshot(threads, _observed(snapshots[-1], pid), pid, is_newest)
    return list(threads.values())


def with_kernel_waits(rank: Rank, run: Run) -> list[ThreadState]:
    """What the kernel said of a thread holds while it stays on that line, in that step."""
    notes = [note for note in rank.notes_of(KernelWaits) if note.step == rank.process.step]
    waits = {wait.thread: wait for note in notes for wait in note.threads}
    threads = []
    for thread in rank.threads:
        wait = waits.get(thread.id)
        is_current = wait and user_frame(run.stacks[wait.stack]) == user_frame(thread.stack)
        threads.append(dataclasses.replace(thread, kernel_wait=wait) if is_current else thread)
    return threads


def _add_snapshot(
    threads: dict[int, ThreadState], observed: list[ThreadState], pid: int | None, is_newest: bool
) -> None:
    """What py-spy saw holds only for threads that are still on the same line, or frozen."""

    def has_moved(seen: ThreadState) -> bool:
        if is_newest or seen.id not in threads:
            return False
        return user_frame(threads[seen.id].stack) != user_frame(seen.stack)

    if any(has_moved(seen) for seen in observed if seen.id == pid):
        return
    for seen in observed:
        if not has_moved(seen):
            threads[seen.id] = dataclasses.replace(seen, since=threads.get(seen.id, seen).since)


def _observed(snapshot: RawNote, pid: int | None) -> list[ThreadState]:
    try:
        return [
            ThreadState(
                int(thread["id"]),
                str(thread["name"]),
                tuple(
                    Frame(str(file), int(line), str(name), bool(native))
                    for file, line, name, native in thread["frames"]
                ),
                is_main=thread["id"] == thread["pid"],
                worker_pid=None if thread["pid"] == pid else int(thread["pid"]),
            )
            for thread in snapshot.data["threads"]
        ]
    except (KeyError, TypeError, ValueError, OverflowError):
        return []
