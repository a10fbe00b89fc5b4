"""Hands each file to the reader of its format, and makes one `Run` of them all."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from rankscope import catalog
from rankscope.core.errors import InputError, NewerFormatError, UsageError
from rankscope.core.inputs.paths import Inputs
from rankscope.core.inputs.reading import InputFile, Reader, ReadOptions
from rankscope.core.model.run import Gap, Run
from rankscope.core.text import counted

_VERDICT_START = b'{\n  "schema": '
_MOST_NAMED = 3


class Recognized(NamedTuple):
    files_of: dict[Reader, list[InputFile]]
    strays: list[InputFile]
    problems: list[InputError]
    inputs: Inputs
    """Files that came from archives or pipes last as long as this does."""


def recognized_files(paths: Sequence[str | os.PathLike[str]]) -> Recognized:
    """Raises InputError if there is none of any known format."""
    if not paths:
        raise UsageError("give at least one file or folder")
    inputs = Inputs()
    for path in paths:
        inputs.add(os.fspath(path))
    problems = list(inputs.problems)
    files_of, strays = _sort_by_format(inputs.files, problems)
    if not files_of:
        raise problems[0] if problems else _nothing_readable(paths[0], strays)
    return Recognized(files_of, strays, problems, inputs)


def load_run(paths: Sequence[str | os.PathLike[str]], options: ReadOptions) -> Run:
    files_of, strays, problems, inputs = recognized_files(paths)
    run = Run()
    run.facts.add(inputs)  # tables are decoded later, from files in its scratch folder
    for reader, files in files_of.items():
        try:
            reader.read(files, run, options)
            run.formats.append(reader.name)
        except NewerFormatError:
            raise
        except InputError as error:
            problems.append(error)
    if not run.formats:
        raise problems[0]
    for problem in problems:
        run.leave_out(problem.name, problem.cause)
    if strays:
        names = ", ".join(file.name for file in strays[:_MOST_NAMED])
        more = ", ..." if len(strays) > _MOST_NAMED else ""
        run.gaps.append(
            Gap(f"left out {counted(len(strays), 'file')} of no known format: {names}{more}")
        )
    return run


def _sort_by_format(
    files: list[InputFile], problems: list[InputError]
) -> tuple[dict[Reader, list[InputFile]], list[InputFile]]:
    files_of: dict[Reader, list[InputFile]] = {reader: [] for reader in catalog.readers()}
    strays: list[InputFile] = []
    for file in files:
        try:
            head = file.head()
            if head.startswith(_VERDICT_START) and not file.named_by_user:
                continue  # `run` saves its verdicts beside the dumps
            reader = next((reader for reader in files_of if reader.recognizes(file, head)), None)
        except InputError as error:
            problems.append(error)
            continue
        (files_of[reader] if reader else strays).append(file)
    return {reader: found for reader, found in files_of.items() if found}, strays


def _nothing_readable(first_path: object, strays: list[InputFile]) -> InputError:
    formats = ", ".join(reader.name for reader in catalog.readers())
    if len(strays) == 1 and strays[0].named_by_user:
        cause = (
            "nothing in it was understood: not a dump or any other known format"
            if strays[0].head()
            else "the file is empty"
        )
        return InputError(strays[0].name, f"{cause} (known: {formats})")
    return InputError(first_path, f"holds no dump and no file of another known format ({formats})")
