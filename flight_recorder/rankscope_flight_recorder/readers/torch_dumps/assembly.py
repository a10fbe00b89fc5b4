"""Reads all dumps at once, and adds those of one run to the `Run`."""

from collections.abc import Sequence

from rankscope.core.errors import InputError
from rankscope.core.inputs.attempt_choice import choose_attempt
from rankscope.core.inputs.each_file import in_threads
from rankscope.core.inputs.reading import InputFile, ReadOptions
from rankscope.core.model.process import Capability
from rankscope.core.model.run import Gap, Run
from rankscope.core.model.tables import COLLECTIVES, UNKNOWN
from rankscope.core.text import counted, name_ranks
from rankscope_flight_recorder.readers.torch_dumps.attempts import Attempt, split_attempts
from rankscope_flight_recorder.readers.torch_dumps.dump import Dump, DumpParser
from rankscope_flight_recorder.readers.torch_dumps.groups import Groups
from rankscope_flight_recorder.readers.torch_dumps.naming import assign_ranks
from rankscope_flight_recorder.readers.torch_dumps.progress import find_progress
from rankscope_flight_recorder.readers.torch_dumps.rows import Draft, draft_rows, place_rows
from rankscope_flight_recorder.readers.torch_dumps.vocabulary import Vocabulary


def read_dumps(files: Sequence[InputFile], run: Run, options: ReadOptions) -> None:
    if any(rank.has(COLLECTIVES) for rank in run):
        raise InputError(
            counted(len(files), "Flight Recorder dump"), "rankscope's own dumps hold more"
        )
    parser = DumpParser()
    dumps, problems = in_threads(
        lambda file, _: parser.parse(file), files, "Reading Flight Recorder dumps", options
    )
    assign_ranks(dumps)
    problems += [
        InputError(dump.name, "its name does not tell its rank; end the name with the global rank")
        for dump in dumps
        if dump.rank == UNKNOWN
    ]
    attempts = split_attempts(dump for dump in dumps if dump.rank != UNKNOWN)
    if not attempts:
        raise problems[0]
    chosen = _choose(attempts, options.attempt, run)
    for problem in problems:
        run.leave_out(problem.name, problem.cause)
    _add([chosen.dumps[rank] for rank in sorted(chosen.dumps)], run)


def _choose(attempts: list[Attempt], wanted: str | None, run: Run) -> Attempt:
    chosen, others = choose_attempt(attempts, wanted)
    for number, attempt in others.items():
        text = f"left out the dumps of another run: {attempt.newest.series}"
        advice = f"Read them with --attempt {number}."
        run.gaps.append(Gap(f"{text} ({name_ranks(attempt.dumps)})", advice=advice, attempt=number))
    return chosen


def _add(dumps: list[Dump], run: Run) -> None:
    vocabulary, groups = Vocabulary(run), Groups(dumps)
    drafts: dict[Dump, Draft] = {}
    for dump in dumps:
        _describe_rank(dump, run)
        drafts[dump] = draft_rows(dump, vocabulary)
    miscounted = {groups.keys[dump][local] for dump in dumps for local in drafts[dump].miscounted}
    ids = groups.intern(run, miscounted)
    described = {key: run.groups[group_id] for key, group_id in ids.items()}
    for rank, key, progress in find_progress(drafts, groups, described):
        run.ranks[rank].progress[ids[key]] = progress
    ordered = {
        key: () if group.members_inferred and group.description != "default_pg" else group.members
        for key, group in described.items()
    }
    for dump, draft in drafts.items():
        keys = groups.keys[dump]
        place_rows(draft.rows, [ids[key] for key in keys], [ordered[key] for key in keys])
        # What a rank sends to itself has no other side to be compared with.
        draft.rows["seq"][draft.rows["peer"] == dump.rank] = UNKNOWN
        run.ranks[dump.rank].provide(COLLECTIVES.name, draft.rows)
    run.world_size = max(run.world_size or 0, groups.world_size) or None


def _describe_rank(dump: Dump, run: Run) -> None:
    rank = run.rank(dump.rank)
    rank.capabilities |= Capability.AFTER_FAILURE
    rank.process.last_seen = max(dump.last_time, UNKNOWN)
    rank.process.versions.update(dump.versions)
    rank.thread_names.update(enumerate(dump.thread_names, 1))
    if not len(dump.entries) and not dump.statuses:
        advice = "If it ran collectives, its buffer was off: set TORCH_NCCL_TRACE_BUFFER_SIZE=2000."
        run.gaps.append(Gap("the Flight Recorder dump is empty", dump.rank, advice))
