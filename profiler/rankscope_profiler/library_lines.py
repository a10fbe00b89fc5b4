"""What ran below a framework's entry point, where the user's line is only `trainer.fit()`."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from rankscope.core.model import tables
from rankscope.core.model.finding import Finding
from rankscope.core.model.frames import Stack, library_frame, user_frame
from rankscope.core.model.run import Rank, Run
from rankscope.core.quoting import quote_frame

_MOST_LINES = 2
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


def explain(run: Run, finding: Finding) -> Iterator[str]:
    """Evidence for any finding that has a location inside a library."""
    described: dict[tuple[str, ...], int] = {}
    for location in finding.locations:
        rank = run.ranks.get(location.ranks[0]) if location.ranks else None
        if rank and (lines := describe(run, rank, location.stack)):
            described.setdefault(lines, rank.number)
        if len(described) == _MOST_LINES:
            break
    for (sentence, *source), number in described.items():
        yield f"Rank {number}: {sentence}" if len(finding.locations) > 1 else sentence
        yield from source


def describe(run: Run, rank: Rank, stack: Stack) -> tuple[str, ...]:
    """A sentence and the source. Nothing if the user's line is the innermost outside torch."""
    caller, frame = user_frame(stack), library_frame(stack)
    if caller is None or frame is None:
        return ()
    quoted = quote_frame(frame, rank)
    sentence = f"Below {caller.place}, the line is {quoted.place}"
    if module := running_module(run, rank, stack):
        sentence += f", in module {module}"
    return (f"{sentence}:", f"  {quoted.source}") if quoted.source else (f"{sentence}.",)


def running_module(run: Run, rank: Rank, stack: Stack) -> str:
    """The module in which operators ran from this stack. Its layers may be `Net.layers.*`."""
    frame = library_frame(stack)
    if frame is None:
        return ""
    callers = stack[stack.index(frame) + 1 :]
    operators = rank.table(tables.OPERATORS, keep=False)
    same_line, same_call = [], []
    for index in np.unique(operators["stack"]).tolist():
        other = run.stacks[index]
        position = len(other) - len(callers) - 1
        if position < 0 or other[position + 1 :] != callers:
            continue
        if other[position] == frame:
            same_line.append(index)
        elif other[position]._replace(line=frame.line) == frame:
            same_call.append(index)
    modules = operators["module"][np.isin(operators["stack"], same_line or same_call)]
    paths = {run.strings[module] for module in np.unique(modules).tolist() if module}
    if len(paths) > 1:
        paths = {without_layer_numbers(path) for path in paths}
    levels = zip(*(path.split(".") for path in paths), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return ".".join(names[0] for names in shared)


def without_layer_numbers(path: str) -> str:
    """`Net.layers.*.mlp`"""
    return _LAYER_NUMBER.sub("*", path)
