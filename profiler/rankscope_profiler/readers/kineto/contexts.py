"""The Python stack and the module path of each context that the parser found."""

import re

import numpy as np

from rankscope.core.model.frames import Frame
from rankscope.core.model.run import Run
from rankscope.core.model.tables import Rows
from rankscope_profiler.readers.kineto.parsing import CONTEXT_ROW, ParsedTrace

MODULE_PREFIX = "nn.Module: "
_FRAME = re.compile(r"(.*?)\((\d{1,9})\): (.*)", re.DOTALL | re.ASCII)


def resolve_contexts(trace: ParsedTrace, run: Run) -> tuple[Rows, Rows]:
    """For each context, an index into `Run.stacks` and one into `Run.strings`."""
    contexts = np.frombuffer(trace.parser.contexts(), CONTEXT_ROW)
    parents, labels = contexts["parent"].tolist(), contexts["label"].tolist()
    frames_of = {label: _frames(*trace.labels[label]) for label in set(labels)}
    stacks, modules = np.zeros(len(contexts), np.int32), [0] * len(contexts)
    for context in range(1, len(contexts)):
        name = trace.labels[labels[context]][1]
        modules[context] = outer = modules[parents[context]]
        if name.startswith(MODULE_PREFIX):
            own = name.removeprefix(MODULE_PREFIX)
            modules[context] = run.strings.intern(f"{run.strings[outer]}.{own}" if outer else own)
    for context in np.flatnonzero(contexts["used"]).tolist():
        frames: list[Frame] = []
        link = context
        while link:
            frames += frames_of[labels[link]]
            link = parents[link]
        stacks[context] = run.stacks.intern(tuple(frames))
    return stacks, np.array(modules, np.int32)


def _frames(category: str, name: str) -> list[Frame]:
    # Before 2022 each operator carried its whole stack, innermost frame first.
    texts = name.split(";") if category == "stack" else [name]
    matches = (_FRAME.fullmatch(text) for text in texts)
    return [Frame(match[1], int(match[2]), match[3]) for match in matches if match]
